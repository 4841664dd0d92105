"""Where the logged metrics and scores of two launches differ.

Values are compared by *slot*: twice the position, plus one inside the step that leads on from it.
"""

from collections.abc import Iterable, Iterator
from math import inf
from typing import NamedTuple

from ..launching.traces import Launch, RankTrace
from ..protocol import Record


class Mislogged(NamedTuple):
    key: str
    record: Record  # of either launch
    expected: str | None
    found: str | None


def mislogged(ours: RankTrace, theirs: RankTrace) -> Iterator[Mislogged]:
    """Earliest first. `theirs` may be a restart, whose snapshot holds what was logged before its dump."""
    resumed = [it["at"] for it in theirs.all("load", "start")[:1] if it["at"]]
    begin, end = 2 * sum(resumed), min(_whole_before(ours), _whole_before(theirs))
    dumped = max((it["time"] for it in ours.all("dump") if it["at"] in resumed), default=inf)
    for slot, key in sorted(it for it in {*ours.logged, *theirs.logged} if it[0]):  # 0 is part of set-up
        one, other = ours.logged.get((slot, key)), theirs.logged.get((slot, key))
        if not (one and other):
            # Before it goes on, a restart logs what every start logs, and owes only what followed the dump.
            is_excused = resumed and slot == begin and not (one and one["time"] > dumped)
            if is_excused or not begin <= slot < end:
                continue
        expected, found = (it and it["values"][key] for it in (one, other))
        if expected != found:
            yield Mislogged(key, one or other or {}, expected or None, found or None)


def differing_logs(reference: Launch, others: Iterable[Launch]) -> set[str]:
    return {it.key for other in others for pair in reference.pairs(other) for it in mislogged(*pair)}


def _whole_before(trace: RankTrace) -> float:
    """The first slot in which the launch may not have logged everything."""
    return inf if trace.end and trace.end["why"] == "exit" else 2 * trace.furthest
