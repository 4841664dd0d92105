"""`tests.resuming` on several ranks."""

import tempfile
from functools import partial

from torch import nn

import reprostate as rs
from tests.processes import on_ranks
from tests.resuming import joined, resumed, straight, stretch


def net():
    """Wide enough that an all-reduce sums different elements in different orders."""
    return nn.Sequential(
        nn.Linear(8, 61), nn.BatchNorm1d(61), nn.Dropout(), nn.Linear(61, 67), nn.Linear(67, 2)
    )


def by_rank(stretches):
    return [[step for steps in own for step in steps] for own in zip(*stretches, strict=True)]


def outcomes(size, script, stops, **options):
    """What each rank saw in a straight run, and in one that was resumed."""
    launch = partial(on_ranks, size)
    return by_rank(straight(script, stops[-1], launch, **options)), by_rank(
        resumed(script, stops, launch, **options)
    )


def assert_exact_on(size, script, forget, stops=(2, 3, 6)):
    """The control follows the straight run in its processes, since a process costs more than its steps."""

    def straight_and_control(path):
        seen = []
        for until, options in ((stops[-1], ()), (stops[0], (path, [forget])), (stops[-1], (path, [forget]))):
            seen.append(stretch(script, until, *options))
            rs.State.reset()
        return seen[0], joined(seen[1:])

    with tempfile.TemporaryDirectory() as folder:
        expected, control = map(list, zip(*on_ranks(size, straight_and_control, f"{folder}/it"), strict=True))
    assert by_rank(resumed(script, stops, partial(on_ranks, size))) == expected
    assert [own[: stops[0]] for own in control] == [own[: stops[0]] for own in expected]
    assert control != expected, f"the run does not depend on {forget}"
    return expected
