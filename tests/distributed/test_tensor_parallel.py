import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, _random, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import reprostate as rs
from reprostate import accelerator
from reprostate.internals.dtensor import local
from tests.processes import on_ranks
from tests.resuming import bits

pytestmark = pytest.mark.filterwarnings("error::reprostate.ReprostateWarning")


def net():
    """The two layers in the middle are divided, and the layers around them are computed on every rank."""
    layers = nn.Linear(8, 9), nn.Dropout(), nn.Linear(9, 14), nn.ReLU(), nn.Linear(14, 6), nn.Dropout()
    return nn.Sequential(*layers, nn.LayerNorm(6), nn.Linear(6, 2))


def divided(mesh, fsdp):
    plan = {
        "2": ColwiseParallel(),
        "4": RowwiseParallel(),
        "6": SequenceParallel(sequence_dim=0),  # whose gradients are sums that are still to be made
        "7": ColwiseParallel(input_layouts=Shard(0), output_layouts=Replicate()),
    }
    model = parallelize_module(net(), mesh["tp"], plan)
    if fsdp:
        fully_shard(model[2], mesh=mesh["dp"])
        fully_shard(model, mesh=mesh["dp"])
    return model


def mesh_of(data):
    return init_device_mesh("cpu", (data, dist.get_world_size() // data), mesh_dim_names=("dp", "tp"))


def train(until, path=None, *, fsdp, data=2, forgets=False, named=True, reshard=False):
    """An update takes two steps, so a dump after an odd step holds gradients that are not reduced."""
    mesh = mesh_of(data)
    state = rs.State(7, data_parallel=mesh["dp"] if named else None)
    model = divided(mesh, fsdp)
    optimizer = optim.SGD(model.parameters(), 0.1, 0.9)
    ema, loader = rs.EMA(model, 0.9), rs.DataLoader(torch.randn(64, 8), 4, shuffle=True)
    dropped = []
    model[5].register_forward_hook(lambda module, x, y: dropped.append(y))
    for name, obj in {"model": model, "optimizer": optimizer, "ema": ema, "train": loader}.items():
        state.register(name, obj)
    if path and rs.is_snapshot(path):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*no longer bit-identical")
            state.load(path, reshard=reshard)
    if forgets:
        optimizer.state.clear()

    def whole():
        moments = [optimizer.state.get(it) for it in model.parameters()]
        return bits([model.state_dict(), ema.module.state_dict(), moments])

    loaded, batches, seen = whole(), loader.forever(), []
    while state.steps_done < until:
        with state.step():
            updates = state.steps_done % 2
            if not updates:
                optimizer.zero_grad()
            if fsdp:
                model.set_requires_gradient_sync(bool(updates))
            x = next(batches)
            model(x).square().mean().backward()
            if updates:
                for parameter in () if fsdp else model.parameters():
                    dist.all_reduce(local(parameter.grad), group=mesh["dp"].get_group())
                optimizer.step()
                ema.update()
            seen.append(bits({"x": x, "dropped": dropped[-1]}))
    if path and not forgets:
        state.dump(path)
    return {"loaded": loaded, "end": whole(), "seen": seen}


@pytest.mark.parametrize("fsdp", [False, True], ids=["alone", "under FSDP"])
def test_a_two_by_two_mesh_shares_draws_along_one_dimension_and_resumes_exactly(tmp_path, fsdp):
    straight = on_ranks(4, train, 6, fsdp=fsdp)
    first, peer, other, _ = (rank["seen"] for rank in straight)
    assert first == peer and other == straight[3]["seen"]
    assert all(a[key] != b[key] for a, b in zip(first, other, strict=True) for key in a)

    def resume():
        control = train(6, tmp_path, fsdp=fsdp, forgets=True)["end"][0]
        rs.State.reset()
        return train(6, tmp_path, fsdp=fsdp) | {"control": control}

    before, after = on_ranks(4, train, 3, tmp_path, fsdp=fsdp), on_ranks(4, resume)
    assert [a["seen"] + b["seen"] for a, b in zip(before, after, strict=True)] == [
        it["seen"] for it in straight
    ]
    assert [rank["end"] for rank in after] == [rank["end"] for rank in straight]

    assert [rank["control"] != rank["end"][0] for rank in after] == [True] * 4


def test_fsdp_over_tensor_parallelism_reshards_and_reads_whole(tmp_path):
    saved = on_ranks(4, train, 2, tmp_path, fsdp=True)[0]["end"]
    snapshot = rs.Snapshot(tmp_path)
    assert bits(dict(snapshot.read("model"))) == saved[0]
    for size, data, until in ((2, 1, 4), (3, 3, 6), (4, 2, 8)):
        ranks = on_ranks(size, train, until, tmp_path, fsdp=True, data=data, reshard=True)
        assert [rank["loaded"] for rank in ranks] == [saved] * size
        assert len({str(rank["seen"]) for rank in ranks}) == data
        saved = ranks[0]["end"]


@pytest.mark.parametrize("fsdp", [False, True], ids=["alone", "under FSDP"])
def test_copies_that_drift_apart_without_data_parallel_get_a_warning(tmp_path, fsdp):
    def forgetful():
        train(0, tmp_path / "equal", fsdp=fsdp, data=1, named=False)
        rs.State.reset()
        with pytest.warns(rs.ReprostateWarning, match=r"model\.0\.weight differs.*data_parallel=mesh"):
            train(2, tmp_path / "drifted", fsdp=fsdp, data=1, named=False)

    on_ranks(2, forgetful)


def test_stages_of_plain_tensors_reshard_along_the_data_alone(tmp_path):
    def stage(data, load):
        mesh = mesh_of(data)
        state = rs.State(7, data_parallel=mesh["dp"].get_group())
        own = state.register("stage", torch.full((3,), -1 if load else mesh["tp"].get_local_rank()))
        if not load:
            return state.dump(tmp_path)
        with pytest.warns(rs.InexactResumeWarning, match="no longer bit-identical"):
            state.load(tmp_path, reshard=True)
        return own[0].item()

    on_ranks(2, stage, 1, False)
    assert on_ranks(4, stage, 2, True) == [0, 1, 0, 1]
    state = rs.State(7)
    state.register("stage", torch.zeros(3, dtype=torch.int64))
    with pytest.raises(rs.MismatchError, match=r"stage +saved in 2 parts that are plain tensors"):
        state.load(tmp_path, reshard=True)


def test_data_parallel_has_to_be_a_dimension_of_a_mesh():
    def create():
        for wrong, message in ((dist.new_group([0, 1]), "no dimension|cannot be"), ("dp", "cannot be 'dp'")):
            with pytest.raises(rs.UsageError, match=message):
                rs.State(7, data_parallel=wrong)
        with pytest.raises(rs.UsageError, match="cannot be combined"):
            rs.State(7, replicas=4, data_parallel=dist.group.WORLD)

    on_ranks(3, create)


def test_the_first_random_operation_on_a_dtensor_does_not_take_rank_0s_stream(monkeypatch):
    """With a stand-in for the GPU, and for the part of DTensor that only a GPU can run."""

    class Gpu(accelerator.Accelerator):
        def owns(self, device):
            return True

    monkeypatch.setattr(
        _random, "OffsetBasedRNGTracker", lambda mesh, run_state_sync: {"sync": run_state_sync}
    )

    def step():
        state, model = rs.State(7), nn.Module()
        model.weight = nn.Parameter(distribute_tensor(torch.ones(2), init_device_mesh("cpu", (1,))))
        state.register("model", model)
        with accelerator.replaced(Gpu()), state.step():
            return _random._rng_tracker

    assert on_ranks(1, step) == [{"sync": False}]
