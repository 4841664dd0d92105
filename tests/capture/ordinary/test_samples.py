"""A change inside a few of a dataset's many samples is saved, and reaches the loader's workers."""

from collections import OrderedDict
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import pytest
import torch

import reprostate as rs
from tests.processes import in_child
from tests.resuming import assert_exact

pytestmark = pytest.mark.filterwarnings("error::reprostate.errors.ReprostateWarning")

ROW = 1001  # none of the rows that are looked at in a dataset too large to skim


@dataclass
class Example:
    label: int = 0


class Record:
    label = 0


def bump(holder, key):
    holder[key] += 1


# How to make a sample, read its label and change it.
KINDS = {
    "dict": (lambda: {"text": "a", "label": 0}, itemgetter("label"), lambda it: bump(it, "label")),
    "ordered": (lambda: OrderedDict(label=0), itemgetter("label"), lambda it: bump(it, "label")),
    "list in a tuple": (lambda: ("a", [0]), lambda it: it[1][0], lambda it: bump(it[1], 0)),
    "array": (lambda: np.zeros(2), itemgetter(1), lambda it: bump(it, 1)),
    "tensor": (lambda: {"y": torch.zeros(())}, itemgetter("y"), lambda it: it["y"].add_(1)),
    "object": (Record, lambda it: it.label, lambda it: setattr(it, "label", it.label + 1)),
    "dataclass": (Example, lambda it: it.label, lambda it: bump(vars(it), "label")),
}


class Data(torch.utils.data.Dataset):
    def __init__(self, samples, label_of, row=ROW):
        self.samples, self.label_of, self.row = samples, label_of, row

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return float(self.label_of(self.samples[self.row]))


def relabelling(samples, label_of, change, row=ROW, **options):
    """A script that changes one sample after each epoch, which is two steps long."""

    def script(register):
        data = Data(samples(), label_of, row)
        batches = register("train", rs.DataLoader(data, 2, **options)).forever()

        def step():
            batch = next(batches)
            if rs.State().steps_done % 2:
                change(data.samples[row])
            return batch

        return step

    return script


@pytest.mark.parametrize("kind", KINDS)
def test_one_changed_sample_of_thousands_is_saved(kind):
    make, label_of, change = KINDS[kind]
    assert_exact(relabelling(lambda: [make() for _ in range(3000)], label_of, change), "train", (2, 4))


def test_the_samples_may_be_in_a_dict():
    make, label_of, change = KINDS["dict"]
    assert_exact(relabelling(lambda: {row: make() for row in range(3000)}, label_of, change), "train")


def test_one_changed_row_of_a_large_array_is_saved():
    def samples():
        return np.zeros((2000, 10_000), np.float32)

    assert_exact(relabelling(samples, *KINDS["array"][1:]), "train", stops=(2, 4))


@pytest.mark.parametrize(("count", "row"), [(500, 101), (3000, ROW)])
def test_persistent_workers_see_it_from_the_next_epoch(count, row):
    make, label_of, change = KINDS["dict"]
    options = {"num_workers": 1, "persistent_workers": True}
    script = relabelling(lambda: [make() for _ in range(count)], label_of, change, row, **options)

    def labels():
        step, seen = script(rs.State(1).register), []
        for _ in range(6):
            with rs.State().step():
                seen.append(step()[0].item())
        return seen

    assert in_child(labels) == [0, 0, 1, 1, 2, 2]
    assert_exact(script, "train")


def test_workers_that_miss_it_in_mid_epoch_get_a_warning():
    make, label_of, change = KINDS["dict"]
    data = Data([make() for _ in range(3000)], label_of)
    batches = iter(rs.State(1).register("train", rs.DataLoader(data, 1, num_workers=1)))
    next(batches)
    change(data.samples[ROW])
    with pytest.warns(rs.InexactResumeWarning, match=r"dataset\.samples changes in mid-epoch"):
        list(batches)


@pytest.mark.parametrize("kind", KINDS)
def test_samples_that_stay_as_they_are_are_not_saved(tmp_path, kind):
    make, label_of, _ = KINDS[kind]
    sizes = []
    for count in (2000, 4000):
        with rs.State(1) as state:
            train = state.register("train", rs.DataLoader(Data([make() for _ in range(count)], label_of), 2))
            for _ in train:
                with state.step():
                    pass
            state.dump(tmp_path / str(count))
        sizes.append(sum(file.stat().st_size for file in (tmp_path / str(count)).iterdir()))
    assert abs(sizes[0] - sizes[1]) < 100


@pytest.mark.parametrize("in_dataset", [True, False])
def test_a_change_inside_a_long_tuple_gets_a_warning(tmp_path, in_dataset):
    make, label_of, change = KINDS["dict"]
    state, samples = rs.State(1), tuple(make() for _ in range(3000))
    holder = Data(samples, label_of) if in_dataset else torch.nn.Identity()
    holder.samples = samples
    state.register("it", rs.DataLoader(holder, 2) if in_dataset else holder)
    with state.step():
        pass
    state.dump(tmp_path)
    change(samples[ROW])
    with pytest.warns(rs.ReprostateWarning, match="samples has changed.*Keep them in a list"):
        state.dump(tmp_path)


@pytest.mark.parametrize("holder", [list, lambda rows: dict(enumerate(rows))], ids=["list", "dict"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_script_changes_a_sample_through_a_list_of_its_own(kind, holder):
    make, label_of, change = KINDS[kind]

    def script(register):
        samples = [make() for _ in range(1200)]
        batches = register("train", rs.DataLoader(Data(holder(samples[:1100]), label_of), 2)).forever()
        return lambda: (next(batches), change(samples[ROW]), float(label_of(samples[ROW])))

    assert_exact(script, "train", stops=(1, 2, 3))
