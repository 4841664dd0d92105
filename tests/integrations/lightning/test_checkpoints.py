"""The checkpoint as a file: it stays Lightning's, and is whole whenever the process dies."""

import os
import signal
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn

import reprostate as rs
from tests.cli.helpers import cli, cli_json
from tests.integrations.lightning.fitting import QUIET, Rows, Task, assert_exact, checkpoints, fit, loaders
from tests.processes import Died, in_child
from tests.resuming import bits

LAST = {"every_n_train_steps": 2, "save_last": True, "save_top_k": 0}


@pytest.fixture(scope="module")
def expected():
    return in_child(fit)


def test_lightning_alone_and_the_commands_open_a_checkpoint(tmp_path):
    def without_us():
        weights = bits(Task.load_from_checkpoint(file, weights_only=True).state_dict())
        trainer = L.Trainer(**QUIET, max_epochs=2, logger=Rows(), enable_checkpointing=False)
        trainer.fit(Task(), **loaders(kind=torch.utils.data.DataLoader), ckpt_path=file, weights_only=True)
        return weights, trainer.global_step

    in_child(fit, tmp_path, saving={"every_n_train_steps": 7})
    (file,) = checkpoints(tmp_path)
    assert in_child(without_us) == (bits(torch.load(file, weights_only=True)["state_dict"]), 10)
    facts = cli_json("inspect", file)["snapshot"]
    assert facts["steps_done"] == 7
    assert facts["loaders"] == [{"name": "train", "rank": 0, "epoch": 1, "position": 2}]
    assert cli("check", file).startswith("whole")


class Large(Task):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 5000), nn.Linear(5000, 5000), nn.Linear(5000, 1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-6)


def test_the_checkpoint_of_a_100_mb_model_is_under_one_percent_larger_than_its_weights(tmp_path):
    def save():
        fit(tmp_path, task=Large, max_steps=1, limit_val_batches=0)

    in_child(save)
    (file,) = checkpoints(tmp_path)
    weights = sum(it.nbytes for it in torch.load(file, mmap=True)["state_dict"].values())
    assert 100e6 < weights < file.stat().st_size < weights * 1.01
    file.unlink()


class Trimming(Task):
    """Leaves its frozen layer out of the checkpoint, and stores the rest in half precision."""

    def __init__(self):
        super().__init__()
        self.strict_loading = False
        self.net.insert(1, nn.Linear(8, 8).requires_grad_(False))

    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        kept = {name: it for name, it in checkpoint["state_dict"].items() if not name.startswith("net.1.")}
        checkpoint["state_dict"] = {name: it.half() for name, it in kept.items()}


@pytest.mark.filterwarnings("ignore:Found keys that are in the model state dict")
def test_a_module_may_drop_and_cast_what_it_saves(tmp_path):
    assert_exact(tmp_path, 1, task=Trimming, saving={"every_n_train_steps": 7})


class Signal(L.Callback):
    def __init__(self, number, step):
        self.number, self.step = number, step

    def on_before_backward(self, trainer, *args):
        if trainer.global_step == self.step:
            os.kill(os.getpid(), self.number)


def test_a_sigkill_in_a_step_loses_nothing_but_time(tmp_path, expected):
    with pytest.raises(Died):
        in_child(fit, tmp_path, saving=LAST, callbacks=lambda: [Signal(signal.SIGKILL, 7)])
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 6
    assert in_child(fit, tmp_path, "last", saving=LAST, callbacks=lambda: [Signal(0, 7)]) == expected


def test_a_sigkill_in_the_middle_of_a_save_leaves_the_checkpoint_before_it(tmp_path, expected):
    def killed():
        save = torch.save

        def save_half(checkpoint, file):
            save(checkpoint, file)
            if checkpoint["global_step"] == 6:
                file.truncate(file.tell() // 2)
                os.kill(os.getpid(), signal.SIGKILL)

        torch.save = save_half
        fit(tmp_path, saving=LAST)

    with pytest.raises(Died):
        in_child(killed)
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 4
    assert in_child(fit, tmp_path, "last", saving=LAST) == expected
    assert os.listdir(tmp_path) == ["last.ckpt"]


@pytest.mark.parametrize("step", [2, 4, 9], ids=["in mid-epoch", "before a validation", "in the last batch"])
def test_the_checkpoint_that_sigterm_asks_for_resumes_exactly(tmp_path, expected, step):
    saving = {"every_n_train_steps": 99, "save_on_exception": True}
    with pytest.raises(SIGTERMException):
        in_child(fit, tmp_path, saving=saving, callbacks=lambda: [Signal(signal.SIGTERM, step)])
    (file,) = checkpoints(tmp_path)
    assert torch.load(file)["global_step"] == step + 1
    assert in_child(fit, resume=file, callbacks=lambda: [Signal(0, step)]) == expected


@pytest.mark.parametrize("step", [0, 2], ids=["in mid-accumulation", "at an epoch's last batch"])
def test_the_checkpoint_of_a_slurm_requeue_resumes_exactly(tmp_path, monkeypatch, step):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\nkill -KILL $PPID\n')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    expected = in_child(fit, accumulate_grad_batches=2)
    for name, value in {"JOB_ID": "12", "NTASKS": "1", "JOB_NAME": "train"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    job = partial(in_child, fit, accumulate_grad_batches=2, default_root_dir=tmp_path)
    with pytest.raises(Died):
        job(callbacks=lambda: [Signal(signal.SIGUSR1, step)])
    assert (tmp_path / "asked").read_text() == "requeue 12\n"
    assert [file.name for file in checkpoints(tmp_path)] == ["hpc_ckpt_1.ckpt"]
    assert job(callbacks=lambda: [Signal(signal.SIGKILL, step - 1)]) == expected  # which it is past


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"])
def test_a_save_from_the_scripts_own_hook_is_reported_at_once(tmp_path, hook):
    def saver():
        def save(trainer, *args):
            if not trainer.sanity_checking:
                trainer.save_checkpoint(tmp_path / "mine.ckpt")

        return [L.pytorch.callbacks.LambdaCallback(**{hook: save})]

    with pytest.raises(rs.InexactResumeWarning, match="will not resume exactly"):
        in_child(partial(fit, callbacks=saver))
