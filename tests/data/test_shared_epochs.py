"""Datasets that keep their epoch in shared memory, as the streams of Hugging Face do."""

import multiprocessing
import os
import time
from itertools import islice

import datasets
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import reprostate as rs
from tests.data.runs import assert_exact, assert_exact_anywhere, registered, take

pytestmark = pytest.mark.filterwarnings("ignore:.*batches again to reach its place")

PERSISTENT = {"num_workers": 2, "persistent_workers": True}
WORKERS = [{"num_workers": 2}, PERSISTENT]


def loader_of(kind, **options):
    return registered(kind(), None, collate_fn=None, **options)


class Overlapping:
    """Its `set_epoch` adds a difference, and both workers have read the old number before either adds."""

    def __init__(self):
        self._epoch = torch.tensor(0).share_memory_()
        self._barrier = multiprocessing.Barrier(2)

    def set_epoch(self, epoch):
        difference, worker = epoch - int(self._epoch), get_worker_info()
        if worker:
            self._barrier.wait(60)
            time.sleep(0.05 * worker.id)
        self._epoch += difference
        if worker:
            self._barrier.wait(60)


class OverlappingStream(Overlapping, IterableDataset):
    def __iter__(self):
        return iter([int(self._epoch)] * 2)


class OverlappingRows(Overlapping):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return int(self._epoch)


@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("kind", [OverlappingStream, OverlappingRows])
def test_workers_that_set_the_epoch_at_the_same_time_get_the_right_one(kind, options):
    assert take(loader_of(kind, **options), 12) == [0] * 4 + [1] * 4 + [2] * 4


class CountingRows:
    def __init__(self):
        self.calls = torch.tensor(0).share_memory_()

    def set_epoch(self, epoch):
        self.calls += 1

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return int(self.calls)


@pytest.mark.parametrize("options", [{}, *WORKERS])
def test_set_epoch_changes_a_shared_tensor_once_however_many_workers_there_are(options):
    assert assert_exact(lambda: loader_of(CountingRows, **options), [6, 6]) == [1] * 4 + [2] * 4 + [3] * 4


class Wrapper(IterableDataset):
    """The loader cannot tell the stream inside its epoch, so that is left to the script."""

    def __init__(self):
        self.stream = datasets.Dataset.from_dict({"x": range(4)}).to_iterable_dataset(2)

    def __iter__(self):
        return (self.stream.epoch for _ in self.stream)


class Forwarding(Wrapper):
    def set_epoch(self, epoch):
        self.stream.set_epoch(epoch)


class AdvancingFirst(Wrapper):
    def __iter__(self):
        self.stream.set_epoch(self.stream.epoch + 1)
        return (epoch - 1 for epoch in super().__iter__())


class AdvancingLast(Wrapper):
    def __iter__(self):
        yield from super().__iter__()
        self.stream.set_epoch(self.stream.epoch + 1)


class Cycling(AdvancingLast):
    def __iter__(self):
        while True:
            yield from super().__iter__()


class CyclingWithState(Cycling):
    """Loading the stream's state does not bring back its epoch, and it ignores a state of another epoch."""

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


@pytest.mark.parametrize("options", [{}, *WORKERS])
@pytest.mark.parametrize("kind", [Forwarding, AdvancingFirst, AdvancingLast, Cycling, CyclingWithState])
def test_the_epoch_of_an_inner_stream_resumes(kind, options):
    assert assert_exact(lambda: loader_of(kind, **options), [6, 2, 4]) == [0] * 4 + [1] * 4 + [2] * 4


@pytest.mark.parametrize("kind", [AdvancingFirst, AdvancingLast, CyclingWithState])
def test_it_resumes_at_every_place(kind):
    assert_exact_anywhere(lambda: loader_of(kind), 10)


@pytest.mark.parametrize("options", [{}, *WORKERS])
@pytest.mark.parametrize("kind", [Wrapper, AdvancingLast])
@pytest.mark.parametrize("batches", [2, None])
def test_an_epoch_that_the_script_sets_holds(kind, batches, options):
    loader = loader_of(kind, **options)
    for epoch in (3, 7, 5):
        loader.dataset.stream.set_epoch(epoch)
        assert set(islice(loader, batches)) == {epoch}
        if batches:
            loader.end_epoch()


class Unsteady(Wrapper):
    def __iter__(self):
        return (self.stream.epoch for _ in range(8))


def test_it_warns_that_workers_miss_an_epoch_that_is_set_in_the_middle_of_one():
    loader = loader_of(Unsteady, num_workers=1)
    with pytest.warns(rs.InexactResumeWarning, match="_epoch changes in mid-epoch"):
        for number, _ in enumerate(loader):
            loader.dataset.stream.set_epoch(number)


class Processes(Forwarding):
    def __iter__(self):
        return (os.getpid() for _ in self.stream)


def test_persistent_workers_last_although_the_epoch_changes():
    assert len(set(take(loader_of(Processes, **PERSISTENT), 16))) == 2
