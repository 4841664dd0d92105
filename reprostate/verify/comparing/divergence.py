"""Where two launches first differ."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..launching.traces import Launch, RankTrace
from ..protocol import Record
from ..report import on_ranks
from .keys import Counts, differing, name_of
from .logs import mislogged

LENGTH = "steps_done"


@dataclass(frozen=True)
class Divergence:
    at: int
    step: int
    objects: list[str]
    text: str  # such as "differs at step 41 in model, opt"
    rank: int = 0
    seen_at: int = 0  # where it showed, if only hints date it earlier

    @property
    def shown(self) -> int:
        """How far another launch must come, to show it again."""
        return max(self.at, self.seen_at)


def first_divergence(
    reference: Launch, other: Launch, counts: Counts, whole: bool = True
) -> Divergence | None:
    """The earliest of any rank. Without `whole`, `other` was not meant to reach the end."""
    pairs, found = reference.pairs(other), []
    for rank, (ours, theirs) in enumerate(pairs):
        each = (
            _in_state(ours, theirs, counts),
            _in_logs(ours, theirs, counts),
            _in_length(ours, theirs, whole),
        )
        firsts = [it for divergences in each if (it := next(divergences, None))]
        found += [replace(min(firsts, key=lambda it: it.at), rank=rank)] if firsts else []
    first = min(found, key=lambda it: (it.at, -len(it.objects)), default=None)
    if first and len(pairs) > 1:
        where = on_ranks([it.rank for it in found if it.at == first.at], len(pairs))
        return replace(first, text=f"{first.text}, {where}")
    return first


def _in_state(ours: RankTrace, theirs: RankTrace, counts: Counts) -> Iterator[Divergence]:
    def decisive(twin: Record, record: Record) -> list[str]:
        return differing(twin, record, "bits") + list(filter(counts, differing(twin, record, "plain")))

    equal = theirs.start["at"] if theirs.start else 0
    for record in theirs.records:
        twins = ours.observations.get((record["kind"], record["at"])) if record.get("marks") else None
        if not twins or (record["kind"] == "end" and twins[-1]["why"] != record["why"]):
            continue
        if keys := min((decisive(twin, record) for twin in twins), key=len):
            objects = list(dict.fromkeys(map(name_of, keys)))
            first = _first_hint(ours, theirs, record, objects)
            when = "at" if first["at"] - equal <= 1 else "by"  # positions in between were not observed
            when = "after" if first["kind"] == "end" else when
            text = f"differs {when} {first['word']} {first['step']} in {', '.join(objects)}"
            yield Divergence(first["at"], first["step"], objects, text, seen_at=record["at"])
        equal = record["at"]


def _in_logs(ours: RankTrace, theirs: RankTrace, counts: Counts) -> Iterator[Divergence]:
    for key, record, expected, found in mislogged(ours, theirs):
        if counts(key):
            position, inside = divmod(record["slot"], 2)
            step, name = record["step"] + inside, key.rpartition("\t")[2]
            deed = f"logs `{name}` as {found}" if found else f"does not log `{name}`"
            when = f"{'at' if inside else 'after'} {record['word']} {step}"
            text = f"{deed} {when}, where the first run logged {expected or 'nothing'}"
            yield Divergence(position + 1, step, [name_of(key)], text)


def _in_length(ours: RankTrace, theirs: RankTrace, whole: bool) -> Iterator[Divergence]:
    last, end = ours.end, theirs.end
    if not (last and end) or end["why"] == "killed" or end["at"] == last["at"]:
        return
    if end["why"] == "cut" and (last["why"] == "cut" or (not whole and end["at"] < last["at"])):
        return
    unit, early = last["word"], min(last, end, key=lambda it: it["at"])
    text = f"goes on past {unit} {last['step']}, where the first run ended"
    if early is end:
        text = f"ends after {unit} {end['step']}, where the first run went on"
    yield Divergence(early["at"] + 1, early["step"] + 1, [LENGTH], text)


def _first_hint(ours: RankTrace, theirs: RankTrace, found: Record, objects: list[str]) -> Record:
    """An object that describes itself is compared at dumps only. Its attributes date the difference."""
    earliest = found
    keys: set[str] | None = None
    for record in reversed(theirs.all("reached")):
        twins = ours.observations.get(("reached", record["at"]))
        if twins and record["at"] <= found["at"]:
            others = {key for key in differing(twins[0], record, "hints") if name_of(key) in objects}
            if not others or (keys is not None and others < keys):
                break  # what is left differed before: a timer, perhaps
            keys, earliest = others, record
    return earliest
