import tracemalloc
from collections import Counter

import numpy as np
import pytest

from reprostate.data.sources.order import Shuffle
from tests.data.runs import registered, saved, take


@pytest.mark.parametrize("size", [0, 1, 2, 1000, 65_536, 65_537, 131_072, 200_001])
def test_a_shuffle_holds_each_index_once(size):
    assert np.array_equal(np.sort(Shuffle(size, "p")[np.arange(size)]), np.arange(size))


def test_all_orders_of_a_small_dataset_are_equally_likely():
    counts = Counter(tuple(Shuffle(4, str(i))[np.arange(4)]) for i in range(4800))
    assert len(counts) == 24
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 50  # chi-squared, p = 0.001


def test_a_large_shuffle_keeps_no_trace_of_places_or_neighbours():
    size = 100_000
    order = Shuffle(size, "p")[np.arange(size)]
    pairs = [(np.arange(size), order), (order[:-1], order[1:]), (order[:-512], order[512:])]
    for one, other in pairs:
        for cell in (lambda x: x * 16 // size, lambda x: x % 16):
            counts = np.bincount(cell(one) * 16 + cell(other), minlength=256)
            assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 310  # chi-squared, p = 0.0002


def test_a_huge_dataset_needs_no_index_array_and_no_larger_state():
    tracemalloc.start()
    loader = registered(range(100_000_000), 64, shuffle=True)
    loader.load_state_dict(saved(loader) | {"position": 1_000_000, "taken": 1_000_000})
    (batch,) = take(loader, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(batch)) == 64
    assert peak < 4 << 20
    assert len(repr(loader.state_dict())) < 400
