import os

import pytest
import torch.distributed as dist

import reprostate as rs
from tests.integrations.lightning.fitting import Noisy, assert_exact, fit
from tests.processes import on_ranks


def on_two(function, *args, **options):
    def rank():
        os.environ["LOCAL_RANK"] = str(dist.get_rank())  # so that Lightning starts no process of its own
        return function(*args, strategy="ddp", devices=2, **options)

    return on_ranks(2, rank)


def test_two_ranks_resume_exactly_also_in_mid_accumulation(tmp_path):
    def data():
        return {
            "train_dataloaders": rs.DataLoader(Noisy(), 2, True),
            "val_dataloaders": rs.DataLoader(Noisy(8), 2),
        }

    options = {"saving": {"monitor": "score"}, "val_check_interval": 3, "accumulate_grad_batches": 2}
    first, second = assert_exact(tmp_path, 2, on_two, data=data, **options)
    assert first["counts"] == (6, 2, 10)
    assert first["module"][0] == second["module"][0]
    assert first["draw"] != second["draw"]


def test_a_loader_keeps_its_own_arguments_when_lightning_rebuilds_it_for_two_ranks(tmp_path):
    def data():
        train = rs.DataLoader(
            Noisy(), 2, True, batches_per_epoch=3, batch_transform=lambda it: it[:, 0:6] * 0
        )
        return {"train_dataloaders": train, "val_dataloaders": rs.DataLoader(Noisy(8), 2)}

    def check(trainer):
        assert not trainer.train_dataloader.peek().any()

    first, _ = assert_exact(tmp_path, 2, on_two, data=data, saving={"every_n_epochs": 1}, then=check)
    assert first["counts"] == (6, 2, 6)


def test_a_loader_whose_length_lightning_would_get_wrong_is_refused():
    with pytest.raises(rs.UnsupportedStateError, match=r"use_distributed_sampler=False.*shard=\(trainer"):
        on_two(fit, use_distributed_sampler=False)
