"""A run's metrics by name, and where two sets of them part."""

import json
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ..run.directory.rows import read_rows, streams_in
from ..run.trackers import flat

Curves = dict[str, dict[int, Any]]  # by name, as trackers have it, and then by step


class Parting(NamedTuple):
    """The first step at which a metric has two values."""

    step: int
    metric: str
    a: Any
    b: Any


def read_curves(run: str) -> Curves:
    return curves_of(
        (row.pop("step"), stream, row) for stream in streams_in(run) for row in read_rows(run, stream)
    )


def curves_of(rows: Iterable[tuple[int, str, dict[str, Any]]]) -> Curves:
    """Of steps, streams and values. A later value takes the place of an earlier one."""
    curves: Curves = {}
    for step, stream, values in rows:
        for name, value in flat(values, stream).items():
            curves.setdefault(name, {})[step] = value
    return curves


def shared_steps(a: Curves, b: Curves) -> dict[str, list[int]]:
    """For each metric, the steps at which both have a value, if there are any."""
    shared = {name: sorted(a[name].keys() & b[name].keys()) for name in a if name in b}
    return {name: steps for name, steps in shared.items() if steps}


def partings(a: Curves, b: Curves) -> list[Parting]:
    """Earliest first."""
    found = []
    for name, steps in shared_steps(a, b).items():
        step = next((it for it in steps if not _is_same(a[name][it], b[name][it])), None)
        if step is not None:
            found.append(Parting(step, name, a[name][step], b[name][step]))
    return sorted(found, key=lambda it: it[:2])


def matching(curves: Mapping[str, object], patterns: Iterable[str]) -> list[str]:
    """The names that these are, or that they match with `*`, in the order of the patterns."""
    return list(
        dict.fromkeys(name for it in patterns for name in curves if fnmatchcase(name, it.replace("[", "[[]")))
    )


def _is_same(a: Any, b: Any) -> bool:
    """A NaN equals a NaN, and a tool that rewrites 1.0 as 1 changes nothing."""
    return bool(a == b or json.dumps(a) == json.dumps(b))
