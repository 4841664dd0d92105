"""A dataset that changes, by being read or by the script, gives the same batches on workers or a warning."""

import importlib
import itertools
import multiprocessing
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler

import reprostate as rs
from reprostate.data import is_epoch_used_up, speaks_for
from tests.data.runs import assert_exact_anywhere, registered, saved, take


class Data:
    def __init__(self, read, size=12, **attributes):
        vars(self).update(attributes, read=read, size=size)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.read(self, index)


def quasi():
    return Data(lambda data, i: data.engine.draw(1).item(), engine=torch.quasirandom.SobolEngine(1))


def counting(data, index):
    data.calls += 1
    return index + data.calls // 5


def drawing_once(data, index):
    data.offset = data.offset or np.random.rand()
    return index + data.offset


def caching(data, index):
    data.calls += 1
    data.table = np.arange(5000) if data.table is None else data.table
    return data.cache.setdefault(index, int(data.table[index])) + np.random.rand()


@pytest.mark.parametrize(
    ("dataset", "path"),
    [
        (quasi(), "dataset.engine"),
        (Data(counting, calls=0), "dataset.calls"),
        (Data(drawing_once, offset=None), "dataset.offset"),
        (Data(lambda data, i: next(data.ids), ids=itertools.count()), "dataset.ids"),
    ],
)
def test_a_batch_that_depends_on_what_its_worker_read_before_gets_a_warning(dataset, path):
    with pytest.warns(rs.InexactResumeWarning, match=f"reading changes {path}.*num_workers=0"):
        take(registered(dataset, 2, num_workers=1), 6)


def test_a_cache_and_a_counter_that_no_sample_depends_on_get_none():
    on_workers, here = (
        take(registered(Data(caching, calls=0, table=None, cache={}), 2, num_workers=n), 8) for n in (1, 0)
    )
    assert on_workers == here


def test_state_in_a_closure_gets_a_warning_without_workers_too():
    seen = []
    with pytest.warns(rs.InexactResumeWarning, match=r"reading changes dataset\.read\.seen"):
        batches = take(registered(Data(lambda data, i: seen.append(i) or len(seen)), 2), 2)
    assert batches == [[1, 2], [3, 4]]


def test_without_workers_looking_ahead_leaves_the_dataset_as_it_is():
    loader = registered(quasi(), 2)
    first = take(loader, 1)
    peeked = loader.peek()
    assert not is_epoch_used_up(loader)
    assert loader.dataset.engine.num_generated == 2
    assert [*first, peeked] == take(registered(quasi(), 2), 2) == first + take(loader, 1)


CHANGES = {
    "array": (lambda: np.zeros(9), lambda it: it[7], lambda it: it.__setitem__(7, 1)),
    "tensor": (lambda: torch.zeros(400_000), lambda it: it[7], lambda it: it[7].add_(1)),
    "nested": (lambda: {"a": {"p": 0}}, lambda it: it["a"]["p"], lambda it: it["a"].update(p=1)),
    "shared": (
        lambda: multiprocessing.Value("i", 0),
        lambda it: it.value,
        lambda it: setattr(it, "value", 1),
    ),
    "list": (lambda: [0] * 500, lambda it: it[7], lambda it: it.__setitem__(7, 1)),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_workers_see_a_write_in_place_from_the_next_batch(kind):
    make, get, change = CHANGES[kind]
    loader = registered(Data(lambda data, i: float(get(data.held)), held=make()), 2, num_workers=1)
    before = take(loader, 2)
    change(loader.dataset.held)
    assert before + take(loader, 2) == [[0, 0], [0, 0], [1, 1], [1, 1]]


@pytest.mark.parametrize("make", [np.zeros, lambda size: [0] * size])
def test_a_write_to_one_of_a_million_labels_holds_from_the_next_epoch_and_warns_in_mid_epoch(make):
    data = Data(lambda data, i: float(data.labels[7]), labels=make(1_000_000))
    loader = registered(data, 2, num_workers=1, persistent_workers=True)
    take(loader, 6)
    data.labels[7] = 1
    saved(loader)
    assert take(loader, 1) == [[1, 1]]
    data.labels[7] = 2
    saved(loader)
    with pytest.warns(rs.InexactResumeWarning, match=r"dataset\.labels changes in mid-epoch"):
        take(loader, 1)


def test_workers_that_read_the_step_get_a_warning():
    with rs.State(1) as state, pytest.warns(rs.InexactResumeWarning, match="steps_done changes in mid-epoch"):
        for _ in registered(Data(lambda data, i: state.steps_done), 2, num_workers=1):
            with state.step():
                pass


def test_a_model_that_the_collator_merely_holds_may_train():
    class Collator:
        def __init__(self):
            self.model = torch.nn.Linear(1, 1)

        def __call__(self, samples):
            return samples

    loader = registered(range(12), 2, num_workers=1, collate_fn=Collator())
    for _ in loader:
        torch.nn.init.normal_(loader.collate_fn.model.weight)
    assert loader.epoch == 1


@pytest.mark.parametrize("name", ["hardest_this_epoch", "epoch"])
def test_an_attribute_named_like_the_epoch_may_have_a_past(name):
    class Harder(Data):
        def set_epoch(self, epoch):
            vars(self)[name] += 3

    def make():
        return registered(Harder(lambda data, i: i + vars(data)[name], 4, **{name: 1}), 2)

    def by_epochs(loader, count):
        return [batch for _ in range(count) for batch in loader]

    assert assert_exact_anywhere(make, 6)[-1] == [12, 13]
    assert assert_exact_anywhere(make, 3, by_epochs)[-1] == [12, 13]


def test_the_loader_speaks_for_what_set_epoch_left_until_that_changes():
    class Rebuilding(Data):
        def set_epoch(self, epoch):
            self.read = lambda data, index: epoch

    loader = registered(data := Rebuilding(None))
    take(loader, 1)
    assert [speaks_for(loader)(data, name) for name in ("read", "size")] == [True, False]
    data.read = counting
    assert not speaks_for(loader)(data, "read")


class Batches:
    batch_size = 2

    def __init__(self, size):
        self.size, self.batch_size = size, 2

    def __iter__(self):
        order = iter(np.random.permutation(self.size).tolist())
        while some := list(itertools.islice(order, self.batch_size)):
            yield some


def ramp(loader, count):
    batches = []
    for _ in range(count):
        if (loader.epoch, loader.position) in ((0, 2), (1, 1)):
            loader.batch_sampler.batch_size += 1
        batches += take(loader, 1)
    return batches


@pytest.mark.parametrize(
    "make", [lambda: BatchSampler(RandomSampler(range(13)), 2, False), lambda: Batches(13)]
)
def test_a_batch_size_may_ramp(make):
    batches = assert_exact_anywhere(lambda: registered(range(13), batch_sampler=make()), 9, ramp)
    assert list(map(len, batches)) == [2, 2, 3, 3, 3, 3, 4, 4, 2]
    assert sorted(itertools.chain(*batches[:5])) == list(range(13))


class Filtered(IterableDataset):
    def __init__(self):
        self.every = 1

    def __iter__(self):
        return (number for number in range(24) if not number % self.every)


class Counted(Filtered):
    at = 0

    def __iter__(self):
        while self.at < 24:
            self.at += 1
            if not (self.at - 1) % self.every:
                yield self.at - 1
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, saved):
        self.at = saved["at"]


@pytest.mark.filterwarnings("ignore:.*will read . batches again")
@pytest.mark.parametrize("kind", [Filtered, Counted])
def test_what_the_script_changes_in_a_stream_changes_at_the_same_batch_after_a_resume(kind):
    def thin(loader, count):
        batches = []
        for _ in range(count):
            loader.dataset.every += (loader.epoch, loader.position) in ((0, 1), (0, 3))
            batches += take(loader, 1)
        return batches

    batches = assert_exact_anywhere(lambda: registered(kind(), 2), 8, thin)
    assert batches[:4] == [[0, 1], [2, 4], [6, 8], [9, 12]]


@pytest.mark.parametrize(
    ("setup", "draw"),
    [
        ("rng = default_rng()", "rng.random()"),
        ("rng = default_rng()\ndef noise(): return rng.random()", "noise()"),
        ("class Noise: pass\nnoise = Noise()\nnoise.rng = default_rng()", "noise.rng.random()"),
        ("rng = None\ndef get():\n global rng\n rng = rng or default_rng()\n return rng", "get().random()"),
    ],
)
def test_a_generator_in_an_installed_package_is_seeded(tmp_path, monkeypatch, setup, draw):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed.py").write_text(
        f"from numpy.random import default_rng\n{setup}\n"
        f"class Data:\n def __len__(self): return 6\n def __getitem__(self, i): return {draw}\n"
    )
    monkeypatch.syspath_prepend(folder)

    def make():
        sys.modules.pop("installed", None)
        return registered(importlib.import_module("installed").Data())

    assert len({draw for batch in assert_exact_anywhere(make, 3) for draw in batch}) == 9
    del sys.modules["installed"]
