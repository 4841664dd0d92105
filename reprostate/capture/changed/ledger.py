"""The settings of all registered objects: their record in a snapshot, and its comparison after a load."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from ...snapshot.tree import Tagged, Tree
from ..coverage import NewConfig, is_within
from ..ordinary import Baseline
from ..walks import KEPT, Capture, Restore
from .families import put_family
from .schedules import ScheduleSettings, steps_of
from .settings import (
    GroupSettings,
    Key,
    Settings,
    TableSettings,
    Values,
    contrast,
    is_equal,
    settings_of,
    table_of,
)

Record = dict[str, dict[str, Any]]  # by an object's path
_SHOWN = 3  # settings in one warning


class Ledger:
    def __init__(self, info: str) -> None:
        self._info = info
        self._noted: dict[str, tuple[Baseline, list[Settings]]] = {}
        self._keys: dict[str, set[str]] = {}  # of tables, as set-up left them
        self._had: set[str] = set()  # by `info`, in any set-up of this run

    def note(self, capture: Capture, baselines: Mapping[str, Baseline]) -> None:
        """Read the settings of each object whose baseline is new."""
        earlier = {(type(it), id(it.owner)): it for _, noted in self._noted.values() for it in noted}
        self._noted = {name: it for name, it in self._noted.items() if it[0] is baselines.get(name)}
        for name in (it for it in baselines if it not in self._noted and it != self._info):
            self._noted[name] = baselines[name], list(_settings(capture, name, baselines[name]))
            for it in self._noted[name][1]:
                it.succeed(earlier.get((type(it), id(it.owner)), it))
            self._keys[name] = _names(table_of(capture.objects[name])) if self._is_table(name) else set()

    def note_info(self, info: Mapping[Any, Any], is_set_up: bool) -> None:
        """Call it when set-up ends, and at the first dump if that comes earlier."""
        self._had |= _names(info)
        self._keys.setdefault(self._info, _names(info) if is_set_up else set())

    def record(self) -> Record:
        record = {it.path: {"values": it.pack()} for it in self._all()}
        for groups, *schedules in self._families():
            record[groups.path]["schedulers"] = [it.path for it in schedules]
        for it in self._all():
            record[it.path] |= {"steps": steps_of(it.owner)} if isinstance(it, ScheduleSettings) else {}
            record[it.path] |= {"keys": self._keys[it.path]} if isinstance(it, TableSettings) else {}
        return record | {self._info: {"keys": set(self._had)}}

    def with_keys(self, restore: Restore, name: str, saved: Tree, record: Record) -> Tree:
        """The saved table, with the entries that set-up has gained and without those that it has lost."""
        table = saved.value if isinstance(saved, Tagged) else saved
        is_info, had = name == self._info, record.get(name, {}).get("keys")
        if not (isinstance(table, dict) and (is_info or (restore.coverage.names and self._is_table(name)))):
            return saved
        live, keys = table_of(restore.objects[name]), self._keys[name]
        gained = [key for key in live if key in keys and key not in table and key not in (had or ())]
        lost = [] if is_info else [key for key in had or () if key in table and key not in keys]
        # Without a record, a key may be one that training has deleted.
        is_covered = is_info and (had is not None or restore.coverage.new_config is not None)
        gained, lost = (
            [key for key in it if is_covered or restore.coverage.covers(f"{name}.{key}")]
            for it in (gained, lost)
        )
        if not (gained or lost):
            return saved
        restore.changes += (f"{name}.{key}: new, and keeps its set-up" for key in gained if not is_info)
        restore.changes += (f"{name}.{key}: only in the snapshot, and is left out" for key in lost)
        table = table.copy()
        table.update(dict.fromkeys(gained, KEPT))
        for key in lost:
            del table[key]
        return replace(saved, value=table) if isinstance(saved, Tagged) else table

    def reconcile(self, restore: Restore, names: list[str], record: Record, is_whole: bool) -> None:
        """The objects of these names have just been restored."""
        if self._info in names:
            self._had |= record.get(self._info, {}).get("keys", set())
        loaded = {id(it) for name in names if name in self._noted for it in self._noted[name][1]}
        families = self._families()
        alone = [[it] for it in self._all() if not any(it in family for family in families)]
        for family in families + alone:
            if members := [it for it in family if id(it) in loaded]:
                _reconcile(restore, members, record, is_quiet=restore.resharded or not is_whole)

    def _all(self) -> list[Settings]:
        """An optimizer that wraps another has the same groups, and counts once."""
        found: dict[int, Settings] = {}
        for it in (it for name in sorted(self._noted) for it in self._noted[name][1]):
            found.setdefault(_groups_id(it.owner) if isinstance(it, GroupSettings) else id(it.owner), it)
        return list(found.values())

    def _families(self) -> list[list[Settings]]:
        """Each optimizer, followed by its schedulers in the order in which they were registered."""
        known = self._all()
        schedules = [
            it
            for _, noted in self._noted.values()
            for it in noted
            if isinstance(it, ScheduleSettings) and it in known
        ]
        return [
            [groups, *(it for it in schedules if _groups_id(it.owner.optimizer) == _groups_id(groups.owner))]
            for groups in known
            if isinstance(groups, GroupSettings)
        ]

    def _is_table(self, name: str) -> bool:
        return any(isinstance(it, TableSettings) for it in self._noted.get(name, (None, ()))[1])


def _settings(capture: Capture, name: str, baseline: Baseline) -> Iterator[Settings]:
    for label, value in baseline.objects.items():
        if isinstance(value, LRScheduler) and hasattr(getattr(value, "optimizer", None), "param_groups"):
            yield ScheduleSettings(name + label, value)
        elif found := settings_of(
            name + label, value, None if label else getattr(capture.adapter_for(value), "kind", None)
        ):
            yield found


def _names(table: Mapping[Any, Any]) -> set[str]:
    return {key for key in table if type(key) in (str, int)}


def _groups_id(optimizer: Any) -> int:
    return id((optimizer.param_groups or [optimizer])[0])


def _stored(restore: Restore, settings: Settings, record: Record) -> Values:
    if "values" not in record.get(settings.path, {}):
        return {}
    stored, origins = (
        settings.unpack(record[settings.path]["values"]),
        restore.regrouped.get(id(settings.owner)),
    )
    if origins is None:
        return stored
    return {
        (index, key[1]): it
        for key, it in stored.items()
        for index, origin in enumerate(origins)
        if origin == key[0]
    }


def _differing(settings: Settings, stored: Values, now: Values, is_scheduled: bool) -> Values:
    """Under a scheduler, the rate of set-up is only the first that the schedule gives."""
    return {
        key: value
        for key, value in settings.new.items()
        if not (is_scheduled and key[-1] == "lr" and (key[0], "initial_lr") in settings.new)
        and (
            not is_equal(stored[key], value)
            if key in stored
            else not is_equal(now.get(key), value) and settings.is_setting(key)
        )
    }


def _perhaps_trained(
    restore: Restore,
    config: NewConfig,
    differing: Mapping[Settings, Values],
    stored: Mapping[Settings, Values],
    now: Mapping[Settings, Values],
) -> list[tuple[Settings, Key]]:
    """The settings that have no record, and whose values the config's changes do not account for.

    Those that the rest of the config does not account for either get a warning.
    """
    found, coverage = [], restore.coverage
    for it, values in differing.items():
        for key, new in values.items():
            if key in stored[it] or not it.may_be_trained(key) or coverage.covers(it.name(key)):
                continue
            numbers = {each for each in (new if type(new) is tuple else [new]) if type(each) in (int, float)}
            if numbers & (config.changed - config.unchanged):
                continue
            found.append((it, key))
            # A 0 or a 1 is in too many configs to account for anything.
            if not numbers or not numbers <= config.unchanged - config.changed - {0, 1}:
                name, was, given = contrast(it.name(key), now[it].get(key), new)
                restore.remarks.append(
                    f"{name} is {given} in this script and {was} in the snapshot. The run began in format 1, "
                    f"which does not tell whether its loop or your new config made the difference, so {was} "
                    f"goes on. For the new value to hold, {coverage.advice([it.path])}"
                )
    return found


def _told(settings: Settings, held: Values, stored: Values, loaded: Values) -> Iterator[str]:
    """One that has no record, and that a schedule has put back to its loaded value, was no change."""
    now = settings.read() if held else {}
    for key, new in held.items():
        if key in loaded and (key in stored or not is_equal(now.get(key), loaded[key])):
            yield "{}: {} is now {}".format(*contrast(settings.name(key), stored.get(key, loaded[key]), new))


def _reconcile(restore: Restore, members: list[Settings], record: Record, is_quiet: bool) -> None:
    first, coverage = members[0], restore.coverage
    is_family = isinstance(first, GroupSettings)
    stored = {it: _stored(restore, it, record) for it in members}
    now = {it: it.read() for it in members}
    differing = {it: _differing(it, stored[it], now[it], is_family and len(members) > 1) for it in members}
    paths = [*(it.path for it in members), *record.get(first.path, {}).get("schedulers", ())]
    is_rebuilt = is_family and any(is_within(path, waived) for path in paths for waived in restore.waived)
    origins = restore.regrouped.get(id(first.owner), [])
    is_regrouped = origins != list(range(len(origins))) or any(
        key[0] >= len(origins) for key in stored[first] if origins
    )
    is_named = is_rebuilt or is_regrouped or any(map(coverage.covers, paths))
    trained: list[
        tuple[Settings, Key]
    ] = []  # which may differ from set-up only because the loop has been at them
    if coverage.new_config and not is_named:
        trained = _perhaps_trained(restore, coverage.new_config, differing, stored, now)
        for it, key in trained:
            del differing[it][key]
    if is_named or coverage.new_config:
        held = differing
    else:
        held = {
            it: {key: new for key, new in differing[it].items() if coverage.covers(it.name(key))}
            for it in members
        }
        held = differing if is_family and any(held.values()) else held
    rates: list[str] = []
    if is_family and held is differing:
        schedules = [it for it in members if isinstance(it, ScheduleSettings)]
        steps = {it.path: record.get(it.path, {}).get("steps", steps_of(it.owner)) for it in schedules}
        rates = put_family(first, schedules, held, stored[first], steps, is_rebuilt)
    elif held[first]:
        first.put(held[first])
    restore.changes += (line for it in members for line in _told(it, held[it], stored[it], now[it]))
    restore.changes += rates
    ignored = []
    for it in members:
        kept = differing[it].keys() - held[it].keys()
        unknown = {
            key
            for key in it.new
            if key not in stored[it] and key not in held[it] and not is_equal(now[it].get(key), it.new[key])
        }
        it.recorded = {
            key: stored[it][key] if key in kept else new
            for key, new in it.new.items()
            if key not in unknown or (held is differing and is_family and (it, key) not in trained)
        }
        ignored += [
            (it, key)
            for key in it.new
            if key in kept
            and key in stored[it]
            and it.is_ignored(stored[it][key], now[it].get(key), it.new[key])
        ]
    if ignored and not is_quiet:
        values = [
            "{0} is {2} in this script and was {1} in the stored run".format(
                *contrast(it.name(key), stored[it][key], it.new[key])
            )
            for it, key in ignored[:_SHOWN]
        ]
        more = f"; {len(ignored) - _SHOWN} more settings differ" if len(ignored) > _SHOWN else ""
        restore.remarks.append(
            f"{'; '.join(values)}{more}. The stored run's settings go on. For the new ones to hold, "
            f"{coverage.advice([first.path])}"
        )
