"""Work for the simulated GPUs that goes wrong unless the package waits where it must."""

import torch
from torch.utils.data import TensorDataset, default_collate

import reprostate as rs
from tests.data.runs import registered

LARGE = 300_000  # elements: files of this size are read and written by several threads


def prefetch(cuda, folder, workers=1):
    """The loop never waits for the GPU, so the host runs batches ahead of it."""
    rows = torch.arange(24.0).view(12, 2)
    options = {"collate_fn": default_collate, "device": "cuda:1", "num_workers": workers}
    seen = torch.zeros(6, 2, 2, device="cuda:1")
    for index, (batch,) in enumerate(registered(TensorDataset(rows), 2, **options)):
        assert batch.device == seen.device
        seen[index].add_(batch)
    assert seen.view(12, 2).tolist() == rows.tolist(), "wrong values"


def two_tensors(state):
    """On two GPUs. The second is strided."""
    made = torch.zeros(LARGE, device="cuda:1"), torch.zeros(LARGE // 2, 2, device="cuda:2").t()
    return [state.register(name, it) for name, it in zip("ab", made, strict=True)]


def add_on_other_streams(cuda, tensors, value):
    for tensor in tensors:
        with cuda.stream(cuda.Stream(tensor.device)):
            tensor.add_(value)


def saved_values(path):
    snapshot = rs.Snapshot(path)
    return [snapshot.read(name).unique().tolist() for name in "ab"]


def dump(cuda, folder, background=False):
    """It holds what was queued before it, and nothing of what comes after."""
    state = rs.State(7)
    tensors = two_tensors(state)
    add_on_other_streams(cuda, tensors, 1)
    state.dump(folder / "dump", background=background)
    add_on_other_streams(cuda, tensors, 10)
    state.wait()
    assert saved_values(folder / "dump") == [[1], [1]], "wrong values"


def background_dump(cuda, folder):
    dump(cuda, folder, background=True)


def load(cuda, folder):
    """What was queued before it is overwritten, and any stream sees the result."""
    state = rs.State(7)
    tensors = [it.add_(1) for it in two_tensors(state)]
    state.dump(folder / "load")
    add_on_other_streams(cuda, tensors, 10)
    state.load(folder / "load")
    for tensor in tensors:
        with cuda.stream(cuda.Stream(tensor.device)):
            assert tensor.unique().tolist() == [1], "wrong values"
        cuda.synchronize(tensor.device)
        assert tensor.unique().tolist() == [1], "wrong values"


SCENES = [dump, background_dump, load, prefetch]
