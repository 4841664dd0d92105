"""Let the new settings of an optimizer and of its schedulers hold, which they can do only together."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...internals import optim
from .schedules import ScheduleSettings, adopt, rehearse
from .settings import Key, Settings, Values, as_setting, is_equal


def put_family(
    groups: Settings,
    schedules: Sequence[ScheduleSettings],
    differing: Mapping[Settings, Values],
    stored: Values,
    steps: Mapping[str, float],
    is_rebuilt: bool,
) -> list[str]:
    """Returns a line for each rate that is not what the snapshot had.

    `stored` is the record of the groups. `is_rebuilt` tells that a scheduler or the optimizer is new or gone.
    """
    before, new = groups.read(), dict(differing[groups])
    is_rescheduled = is_rebuilt or any(differing[it] for it in schedules)
    if any(it.follows_scores for it in schedules):
        for schedule in schedules:
            schedule.put(differing[schedule])
        new |= _with_cuts(groups, schedules, stored, before) if not is_rebuilt or stored else {}
    elif schedules and (is_rescheduled or new or any(it.has_code for it in schedules)):
        inner = {id(each) for it in schedules for each in optim.inner_schedulers(it.owner)}
        outer = [it for it in schedules if id(it.owner) not in inner]
        copies, rehearsed = rehearse(outer, steps)
        pairs = list(zip((it.owner for it in outer), copies, strict=True))
        fresh = {
            (index, key): as_setting(rehearsed[index][key])
            for index, key in groups.new
            if key in rehearsed[index]
        }
        new = {key: fresh.get(key, value) for key, value in new.items()}
        if is_rescheduled or (
            any(it.has_code for it in schedules) and any(_rates(live) != _rates(copy) for live, copy in pairs)
        ):
            for pair in pairs:
                adopt(*pair)
            new |= {
                key: it for key, it in fresh.items() if key[1] == "lr" or not is_equal(it, groups.new[key])
            }
    elif is_rebuilt:
        new |= {key: it for key, it in groups.new.items() if key[1] == "lr"}
    groups.put(new)
    moved = (key for key in new if key[1] == "lr" and key in before and not is_equal(before[key], new[key]))
    return [f"{groups.name(key)} goes on at {new[key]!r}, not {before[key]!r}" for key in moved]


def _with_cuts(
    groups: Settings, schedules: Sequence[ScheduleSettings], stored: Values, now: Values
) -> dict[Key, Any]:
    """Each new rate, lowered by as much as the schedule has lowered the old one."""
    rates = {}
    for index in {index for index, _ in groups.new}:
        base = (
            (index, "initial_lr")
            if (index, "initial_lr") in stored.keys() & groups.new.keys()
            else (index, "lr")
        )
        if stored.get(base) and not is_equal(stored[base], groups.new[base]):
            floors = [it.owner.min_lrs[index] for it in schedules if hasattr(it.owner, "min_lrs")]
            rates[index, "lr"] = max([groups.new[base] * (now[index, "lr"] / stored[base]), *floors])
    return rates


def _rates(scheduler: Any) -> Any:
    return as_setting(scheduler.get_last_lr())
