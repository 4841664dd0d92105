"""Put the suspects in the order in which they are worth a trial."""

from collections.abc import Collection

from ..launching.traces import RankTrace
from ..protocol import moment
from ..statements import is_only_printed
from .suspects import STATEFUL, Suspect, after_the_load, mark_of, restarted_loops

_PLACES = ("loader", "iterator", "streams")


def ranked(went_on: RankTrace, restored: RankTrace, timers: Collection[str]) -> list[Suspect]:
    if not (restored.start and went_on.inventories):
        return []
    first = next(iter(went_on.inventories.values()))
    step_later = moment("reaching", restored.start["at"] + 1)
    later, later_now = went_on.inventories.get(step_later, {}), restored.inventories.get(step_later, {})
    loops = {it.paths[0]: it for it in restarted_loops(later, later_now)}
    suspects = [*loops.values()]
    for suspect in after_the_load(went_on, restored):
        suspect.paths = [path for path in suspect.paths if path not in loops]
        suspects += [suspect] if suspect.paths else []
    for suspect in suspects:
        was, now, path = suspect.was, suspect.now, suspect.paths[0]
        clues = (
            (2, not suspect.is_temporary),
            (2, now is not None),
            (6, suspect.is_rebound),
            (2, now is not None and mark_of(first, path) == now.mark),  # it is back at its first value
            (1, mark_of(later, path) != mark_of(later_now, path)),  # the next step does not overwrite it
            (3, now is not None and was.kind in (*STATEFUL, *_PLACES)),
            (5, suspect.is_fetched_ahead),
            (2, suspect.loop is not None),
            (1, was.owner is not None),
            (4, suspect.is_registered and was.kind != "container"),
            (-1, was.kind == "container" or was.text.startswith("'")),
            (-2, was.foreign),
            (-5, bool(was.frame and is_only_printed(was.frame[0], suspect.key))),
            (-8, path in timers),
        )
        suspect.score = sum(weight for weight, holds in clues if holds)
    return sorted(suspects, key=lambda suspect: -suspect.score)
