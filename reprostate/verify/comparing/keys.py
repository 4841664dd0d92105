"""The keys that observations are compared by, and which of them count.

A key is "object" or "object\\tpart". A difference in *bits* always counts. A *plain* value, which is
any other that is saved, logged or exported, may be a timer: it counts only if it is *steady*, that is, if all
the runs that were never killed agree on it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from ..launching.traces import Launch
from ..protocol import INFO, LOGS, PRODUCT, Record

# Whether a difference in this plain value is one in the training.
Counts = Callable[[str], bool]


def name_of(key: str) -> str:
    return key.partition("\t")[0]


def label(key: str) -> str:
    name, *parts = key.split("\t")
    return name + "".join(f"[{part!r}]" for part in parts)


def differing(ours: Record, theirs: Record, grade: str) -> list[str]:
    one, other = ours["marks"][grade], theirs["marks"][grade]
    if one == other:
        return []
    shared = _observed(ours) & _observed(theirs) if grade != "hints" else set(map(name_of, one))
    return [key for key in {**one, **other} if one.get(key) != other.get(key) and name_of(key) in shared]


def differing_plain(reference: Launch, others: Iterable[Launch]) -> set[str]:
    """The saved plain values that differ anywhere."""
    return {
        key
        for other in others
        for ours, theirs in reference.pairs(other)
        for place, records in theirs.observations.items()
        for twin in ours.observations.get(place, ())[:1]
        for key in differing(twin, records[0], "plain")
    }


def moving(reference: Launch, grade: str) -> set[str]:
    """The keys that change in the course of the run, if only by appearing."""
    moved = set()
    for trace in reference.ranks:
        first: dict[str, str] = {}
        seen: dict[str, set[str]] = defaultdict(set)  # the objects, by the kind of record
        for record in trace.records:
            if not record.get("marks"):
                continue
            known = seen["reached" if record["kind"] == "start" else record["kind"]]
            for key, mark in record["marks"][grade].items():
                is_new = key not in first and name_of(key) in known
                if first.setdefault(key, mark) != mark or is_new:
                    moved.add(key)
            known |= _observed(record)
    return moved


def counts_between_fresh_runs(reference: Launch) -> Counts:
    """Plain values count only where the training consists of nothing else."""
    if moving(reference, "bits"):
        return lambda key: False
    registered = {key for key in moving(reference, "plain") if name_of(key) != INFO and not is_output(key)}
    return lambda key: not is_output(key) and (not registered or name_of(key) != INFO)


def counts_if_steady(reference: Launch, unsteady: Collection[str]) -> Counts:
    """A saved value that training never moves, such as a count of starts, may differ."""
    moved = moving(reference, "plain")
    return lambda key: key not in unsteady and (key in moved or is_output(key))


def is_output(key: str) -> bool:
    """It is logged or written, and no snapshot restores it."""
    return name_of(key) in LOGS or key.startswith(PRODUCT)


def _observed(record: Record) -> set[str]:
    """A dump that was skipped did not ask any object for its state."""
    return set(record["marks"]["objects"])
