"""`diff`: the state, which decides the verdict, and the circumstances, which may explain it."""

import os
from typing import Any

from ..run import read_config
from ..run.arguments.config import differences
from ..run.directory.layout import LABEL, SNAPSHOTS, read_json
from ..snapshot import Reader, Tree, is_url
from .differences import ABSENT, Comparison, Difference
from .keys import Keys
from .opening import locate, opened
from .text import counted, on_ranks, say, say_json, say_table, shortened
from .values import as_json

_SHOWN = 12  # rows for one object

# By object, with the ranks that each difference is found on.
Found = dict[str, dict[Difference, list[int]]]


def are_identical(given_a: str, given_b: str, keys: Keys, in_json: bool) -> bool:
    path_a, path_b = locate(given_a).snapshot(), locate(given_b).snapshot()
    with opened(path_a, keys, plain_too=True) as a, opened(path_b, keys, plain_too=True) as b:
        found = _compare(a, b)
    configs = _config(path_a), _config(path_b)
    circumstances = {
        "config": list(differences(configs[0], configs[1])) if None not in configs else [],
        "environment": list(
            differences(*(as_json(it.header.get("environment", {}), set()) for it in (a, b)))
        ),
    }
    if in_json:
        state = [
            {"object": name, **difference._asdict(), "ranks": ranks}
            for name, group in found.items()
            for difference, ranks in group.items()
        ]
        others = {
            title: [{"path": path, "text": f"{was} -> {now}"} for path, was, now in rows]
            for title, rows in circumstances.items()
        }
        say_json({"a": path_a, "b": path_b, "identical": not found, "state": state, **others})
        return not found
    say(f"A  {path_a}", f"B  {path_b}")
    _say_state(found, min(a.world_size, b.world_size))
    for title, rows in circumstances.items():
        changes = [(path, f"{shortened(was)} -> {shortened(now)}") for path, was, now in rows]
        say_table(f"{title.capitalize()} (does not count)", changes)
    count = sum(map(len, found.values()))
    say("", f"The state differs in {counted(count, 'place')}." if found else "The state is identical.")
    return not found


def _compare(a: Reader, b: Reader) -> Found:
    comparison, counters = Comparison(a, b), (_counters(a), _counters(b))
    found: Found = {}

    def compare(ours: dict[str, Tree], theirs: dict[str, Tree], ranks: list[int], prefix: str = "") -> None:
        for name in ours | theirs:
            pair = ours.get(name, ABSENT), theirs.get(name, ABSENT)
            for difference in comparison.between(prefix + name, *pair):
                group = found.setdefault(prefix + name, {})
                group[difference] = sorted({*group.get(difference, ()), *ranks})

    compare(*counters, [])
    for rank in range(min(a.world_size, b.world_size)):
        ours, theirs = a.contents(rank), b.contents(rank)
        compare(ours.objects, theirs.objects, [rank])
        compare(ours.own, theirs.own, [rank], "state.")
    return found


def _counters(reader: Reader) -> dict[str, Tree]:
    """What a resume takes from the header. A run's other notes are about time, scores and its log."""
    header = dict(reader.header)
    header.pop("environment", None)
    notes = header.pop("notes", {}) | (read_json(reader.path, LABEL) or {})
    header |= {"seed": str(header.get("seed")), "world_size": reader.world_size}  # 7 and "7" are one seed
    best, waited = notes.get("patience", (None, 0))
    run = {"run.stopped": notes.get("stopped", False), "run.early_stopping": {"best": best, "waited": waited}}
    return {f"state.{name}": value for name, value in header.items()} | run


def _config(snapshot: str) -> Any:
    """Of the run that a snapshot lies in, or None."""
    run, folder = os.path.split(os.path.dirname(snapshot if is_url(snapshot) else os.path.realpath(snapshot)))
    return read_config(run) if folder == SNAPSHOTS else None


def _say_state(found: Found, world_size: int) -> None:
    rows = []
    for name, group in found.items():
        shown = list(group.items())[:_SHOWN]
        rows += [(it.path, f"{it.text} {on_ranks(ranks, world_size)}") for it, ranks in shown]
        if len(group) > _SHOWN:
            rows.append((name, f"and {len(group) - _SHOWN:,} more, which --json lists"))
    say_table("State", rows)
