"""Where two launches first differ, and which differences count."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

from .launching.traces import Launch, RankTrace
from .protocol import INFO, Record
from .report import on_ranks

LENGTH = "steps_done"

# Whether a difference in this plain value is one in the training.
Counts = Callable[[str], bool]


@dataclass(frozen=True)
class Divergence:
    at: int
    step: int
    objects: list[str]
    text: str  # such as "differs at step 41 in model, opt"
    rank: int


def first_difference(
    reference: Launch, other: Launch, counts: Counts, whole: bool = True
) -> Divergence | None:
    """The earliest of any rank. Without `whole`, `other` was not meant to reach the end."""
    pairs = enumerate(zip(reference.ranks, other.ranks, strict=False))
    found = [it for rank, (ours, theirs) in pairs if (it := _difference(ours, theirs, counts, whole, rank))]
    first = min(found, key=lambda it: (it.at, -len(it.objects)), default=None)
    if first and len(reference.ranks) > 1:
        where = on_ranks([it.rank for it in found if it.at == first.at], len(reference.ranks))
        return replace(first, text=f"{first.text}, {where}")
    return first


def differing_plain(reference: Launch, others: Iterable[Launch]) -> set[str]:
    """The plain values that differ anywhere."""
    return {
        key
        for other in others
        for ours, theirs in zip(reference.ranks, other.ranks, strict=False)
        for place, records in theirs.observations.items()
        for twin in ours.observations.get(place, ())[:1]
        for key in _differing(twin, records[0], "plain")
    }


def moving(reference: Launch, grade: str) -> set[str]:
    """The keys that change in the course of the run."""
    first: dict[tuple[int, str], str] = {}
    return {
        key
        for rank, trace in enumerate(reference.ranks)
        for record in trace.records
        for key, mark in (record.get("marks") or {}).get(grade, {}).items()
        if first.setdefault((rank, key), mark) != mark
    }


def counts_between_fresh_runs(reference: Launch) -> Counts:
    """Plain values may be timers, so they count only where the training consists of nothing else."""
    if moving(reference, "bits"):
        return lambda key: False
    registered = {key for key in moving(reference, "plain") if not _is_info(key)}
    return lambda key: not registered or not _is_info(key)


def counts_after_a_restart(reference: Launch, noise: Collection[str]) -> Counts:
    """Registered values that training moves, and moves alike in fresh runs, count too."""
    fresh, moved = counts_between_fresh_runs(reference), moving(reference, "plain")
    return lambda key: key in moved and key not in noise and (fresh(key) or not _is_info(key))


def label(key: str) -> str:
    name, *parts = key.split("\t")
    return name + "".join(f"[{part!r}]" for part in parts)


def _is_info(key: str) -> bool:
    return _name(key) == INFO


def _name(key: str) -> str:
    return key.partition("\t")[0]


def _difference(
    ours: RankTrace, theirs: RankTrace, counts: Counts, whole: bool, rank: int
) -> Divergence | None:
    equal = theirs.start["at"] if theirs.start else 0
    for record in theirs.records:
        twins = ours.observations.get((record["kind"], record["at"])) if record.get("marks") else None
        if not twins or (record["kind"] == "end" and twins[-1]["why"] != record["why"]):
            continue
        keys = min((_decisive(twin, record, counts) for twin in twins), key=len)
        if keys:
            objects = list(dict.fromkeys(map(_name, keys)))
            first = _first_hint(ours, theirs, record, objects)
            when = "at" if first["at"] - equal <= 1 else "by"  # positions in between were not observed
            when = "after" if first["kind"] == "end" else when
            text = f"differs {when} {first['word']} {first['step']} in {', '.join(objects)}"
            return Divergence(first["at"], first["step"], objects, text, rank)
        equal = record["at"]
    last, end = ours.end, theirs.end
    if not (last and end) or end["why"] == "killed" or end["at"] == last["at"]:
        return None
    if end["why"] == "cut" and (last["why"] == "cut" or (not whole and end["at"] < last["at"])):
        return None
    unit, early = last["word"], min(last, end, key=lambda it: it["at"])
    text = f"goes on past {unit} {last['step']}, where the first run ended"
    if early is end:
        text = f"ends after {unit} {end['step']}, where the first run went on"
    return Divergence(early["at"] + 1, early["step"] + 1, [LENGTH], text, rank)


def _decisive(ours: Record, theirs: Record, counts: Counts) -> list[str]:
    return _differing(ours, theirs, "bits") + list(filter(counts, _differing(ours, theirs, "plain")))


def _differing(ours: Record, theirs: Record, grade: str) -> list[str]:
    one, other = ours["marks"][grade], theirs["marks"][grade]
    if one == other:
        return []
    shared = _observed(ours) & _observed(theirs) if grade != "hints" else set(map(_name, one))
    return [key for key in {**one, **other} if one.get(key) != other.get(key) and _name(key) in shared]


def _observed(record: Record) -> set[str]:
    """A dump that was skipped did not ask any object for its state."""
    return {_name(key) for grade in ("bits", "plain") for key in record["marks"][grade]}


def _first_hint(ours: RankTrace, theirs: RankTrace, found: Record, objects: list[str]) -> Record:
    """An object that describes itself is compared at dumps only. Its attributes date the difference."""
    earliest = found
    keys: set[str] | None = None
    for record in reversed(theirs.all("reached")):
        twins = ours.observations.get(("reached", record["at"]))
        if twins and record["at"] <= found["at"]:
            differing = {key for key in _differing(twins[0], record, "hints") if _name(key) in objects}
            if keys is not None and differing < keys and differing:
                break  # what is left differed before: a timer, perhaps
            if not differing:
                break
            keys, earliest = differing, record
    return earliest
