"""Where two fresh runs first part, from the values that each statement read and wrote in both.

A statement that writes different values from equal ones is an *origin*. Whatever is computed from
its value descends from it. The origin to blame is one from which registered bits descend, which
sets a seed that comes from the clock apart from a timer.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from ..protocol import STREAMS, TracedLine
from ..report import Cause
from . import fixes

_WEIGHT = {"!": 3, "+": 2}  # by a mark's prefix
_BRANCH = 1


@dataclass(eq=False)
class PartingPoint:
    line: TracedLine
    names: list[str] = field(default_factory=list)
    ranks: set[int] = field(default_factory=set)
    weight: int = 0  # of the gravest value that descends from it

    def cause(self) -> Cause:
        line = self.line
        source = line.source or ("hash order" if any(it[0] == "{" for it in line.read.values()) else None)
        names = [name for name in self.names if name not in (STREAMS, "return")]
        what = "seeds the random streams differently" if self.names == [STREAMS] else "gives another value"
        what = f"gives `{names[0]}` another value" if names else what if self.names else "goes another way"
        origin = f"it depends on {source}" if source else "it is not seeded, or depends on timing"
        text = f"{line.site} `{line.text}` {what} in each run; {origin}"
        fix = fixes.BY_SOURCE.get(source, fixes.DERIVE_SEED) if source else fixes.GIVE_SEED
        return Cause([line.site, *names[:1]], text, fix, ranks=sorted(self.ranks))


def origins(one: list[TracedLine], other: list[TracedLine]) -> list[PartingPoint]:
    """`one` is in the order in which statements ended, so a call comes after what it called."""
    ours, theirs = {line.key: line for line in one}, {line.key: line for line in other}
    by_site: dict[str, PartingPoint] = {}
    descent: dict[tuple[str, str | None], set[PartingPoint]] = {}  # by the two runs' marks of one value
    called: dict[str | None, set[PartingPoint]] = defaultdict(set)
    latest: set[PartingPoint] = set()
    # By process, those that gave bits. A queue or a collective passes these on under other marks.
    sent: dict[tuple[int, str], set[PartingPoint]] = defaultdict(set)

    def differing(mine: dict[str, str], twin: dict[str, str]) -> dict[str, tuple[str, str | None]]:
        return {
            name: (mark[1:], twin[name][1:]) for name, mark in mine.items() if twin.get(name, mark) != mark
        }

    def inherited(line: TracedLine) -> set[PartingPoint]:
        found: set[PartingPoint] = set()
        for pair in differing(line.read, theirs[line.key].read).values():
            if pair not in descent:
                # No statement wrote it: an argument did, or a library changed it behind the script's back.
                caller = ours.get(line.caller or "")
                passed = inherited(caller) if caller and caller.key in theirs else set()
                source = caller if caller and caller.source else line
                descent[pair] = passed or (latest if source is line else None) or {origin_at(source)}
            found |= descent[pair]
        return found

    def origin_at(line: TracedLine) -> PartingPoint:
        origin = by_site.setdefault(line.site, PartingPoint(line))
        origin.ranks.add(line.rank)
        return origin

    for line in one:
        if (twin := theirs.get(line.key)) is None:
            continue
        ancestors = inherited(line) | called.pop(line.key, set())
        written = differing({**line.read, **line.wrote}, {**twin.read, **twin.wrote})
        written = {name: pair for name, pair in written.items() if name in line.wrote or name in twin.wrote}
        branches = line.then != twin.then
        if not ancestors and (known := [descent[pair] for pair in written.values() if pair in descent]):
            ancestors = set.union(*known)
        marks = {**line.read, **line.wrote}
        weight = max((_WEIGHT.get(marks[name][0], 0) for name in written), default=0)
        if not ancestors and (written or branches):
            ancestors = {origin := origin_at(line)}
            origin.names = origin.names or list(written)
            if weight and not line.source:
                ancestors.update(*(them for it, them in sent.items() if it != (line.rank, line.process)))
        if weight:
            sent[line.rank, line.process] |= ancestors
        for origin in ancestors:
            origin.weight = max(origin.weight, weight, _BRANCH if branches else 0)
        for pair in written.values():
            descent.setdefault(pair, ancestors)
        if written:
            called[line.caller] |= ancestors
        if weight > _BRANCH or branches:
            latest = ancestors
    found = sorted(by_site.values(), key=lambda it: -it.weight)
    steering = [origin for origin in found if origin.weight]  # and not a timer, say
    return steering or found
