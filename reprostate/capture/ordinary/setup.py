"""The baseline of each registered object, and when it is taken.

An object gets one when it is registered, and a new one in its place when set-up ends. It keeps the first
if it is registered after that, or is dumped before: a program with no steps trains right after
`register`. A snapshot says which of the two it counts from, so that the load counts from the same.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ...errors import caution
from ...snapshot.tree import Tagged, Tree
from ..location import Location
from ..origins import Rows
from ..views import capture_views, span_of
from ..walks import SAME_SET_UP, Capture, Restore, Walk, type_name, unsupported
from .changes import Slot, Unsaved, capture_changes, changed_slots, graft_changes, location, plan_changes
from .holders import WHOLE, AdaptedHolder
from .hooks import TensorHolder
from .skipping import is_skipped, skip_advice
from .survey import Baseline, survey


@dataclass
class _Entry:
    root: object
    skip: tuple[str, ...]
    baseline: Baseline
    is_final: bool = False
    is_from_register: bool = True
    call: str | None = None  # where the script gives `skip`, if not to `register`
    prepared: list[str] = field(default_factory=list)  # paths that set-up changed after `register`
    told: set[Slot] = field(default_factory=set)  # unsaved slots that need no warning, or have had it


class _Labels(NamedTuple):
    """By id, the registered name and the label of set-up's objects, and of those that have a holder."""

    labels: dict[int, tuple[str, str]]
    watched: dict[int, tuple[str, str]]


class SetUp:
    """It is the `SetUpView` of the walks."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._labels: _Labels | None = None
        self.is_over = self._has_trained = False

    @contextmanager
    def adding(
        self, capture: Capture, name: str, skip: tuple[str, ...], call: str | None
    ) -> Iterator[Baseline]:
        """The object is added unless the block raises."""
        baseline, entries = survey(capture, name, skip), dict(self._entries)
        entry = _Entry(capture.objects[name], skip, baseline, self.is_over, call=call)
        _require_within_reach(name, entry)
        self._entries[name], self._labels = entry, None
        try:
            yield baseline
        except BaseException:
            self._entries, self._labels = entries, None
            raise

    @property
    def baselines(self) -> dict[str, Baseline]:
        return {name: entry.baseline for name, entry in self._entries.items()}

    def remove(self, name: str) -> None:
        self._entries.pop(name, None)
        self._labels = None

    def end(self, capture: Capture, from_register: Iterable[str] = ()) -> None:
        """Set-up is over. The objects named keep the baseline that they have."""
        kept = set(from_register)
        for name, entry in self._current(capture):
            if name not in kept:
                self.end_for(capture, name)
            entry.is_final = True
        self.is_over = True

    def is_final(self, name: str) -> bool:
        return self._entries[name].is_final

    def end_for(self, capture: Capture, name: str) -> None:
        if not (entry := self._entries[name]).is_final:
            slots = changed_slots(entry.baseline)
            entry.prepared = [
                str(location(name, *it)) for it in slots if not isinstance(it[0].holder, AdaptedHolder)
            ]
            entry.baseline, entry.is_from_register = survey(capture, name, entry.skip), False
            entry.is_final, self._labels = True, None

    def begin_training(self, capture: Capture, was_over: bool) -> None:
        """What cannot be saved and is there before this process's first step, each start makes anew.

        There can be some only if set-up `was_over` already, as after a load.
        """
        for name, entry in self._entries.items() if was_over and not self._has_trained else ():
            unsaved = capture_changes(capture, name, entry.baseline, adapted=False)[1]
            entry.told.update(it.slot for it in unsaved)
        self._has_trained = True

    def label(self, address: int) -> tuple[str, str] | None:
        return self._index.labels.get(address)

    def watched(self) -> Mapping[int, tuple[str, str]]:
        return self._index.watched

    def find(self, name: str, label: str) -> object:
        return self._entries[name].baseline.objects.get(label) if name in self._entries else None

    def is_known(self, cls: type) -> bool:
        return any(cls in entry.baseline.classes for entry in self._entries.values())

    def patterns(self, name: str) -> tuple[str, ...]:
        return self._entries[name].skip if name in self._entries else ()

    def skips(self, place: Location) -> bool:
        entry = self._entries.get(str(place.path[0]))
        return bool(entry and entry.skip and is_skipped(entry.skip, place.path[1:]))

    def before_dump(self, capture: Capture) -> None:
        for name, entry in self._current(capture):
            entry.is_final = True
            _require_within_reach(name, entry)
        capture.origins.rows = {key: rows for key, rows, _ in self._rows(capture, self._entries)}

    def before_load(self, restore: Restore, changes: Mapping[str, dict[str, Tagged]]) -> None:
        """`changes` are those that it restores, by name. The rows of other objects are left alone."""
        saved = {(name, *change.extra) for name, found in changes.items() for change in found.values()}
        found = list(self._rows(restore, changes))
        restore.origins.rows = {key: rows for key, rows, _ in found}
        restore.origins.untouched = {key for key, _, slot in found if slot not in saved}

    def _rows(self, walk: Walk, names: Iterable[str]) -> Iterator[tuple[str, Rows, tuple[str, str, str]]]:
        for name in sorted(names):
            for label, container in self._entries[name].baseline.long.items():
                if (rows := container.rows(walk)).members:
                    # With their count in the label, the rows of another dataset are not taken for them.
                    yield f"{len(rows.members)} rows of {name}{label}", rows, (name, label, WHOLE)

    def plain_changes(self, capture: Capture, name: str) -> dict[str, Tagged]:
        return capture_changes(capture, name, self._entries[name].baseline, plain_only=True)[0]

    def capture(self, capture: Capture, name: str) -> tuple[dict[str, Tagged], Tree]:
        """The object's changes, and what a load needs to know of its baseline."""
        entry = self._entries[name]
        trees, unsaved = capture_changes(capture, name, entry.baseline)
        _warn_of([it for it in unsaved if it.reason and it.slot not in entry.told], entry.call)
        entry.told.update(it.slot for it in unsaved if it.reason)
        facts = {"from_register": entry.is_from_register, "prepared": entry.prepared}
        return trees, facts | {"unsaved": sorted(it.slot for it in unsaved)}

    def views(self, capture: Capture) -> list[Tree]:
        """Call it when all else is captured."""
        baselines = self.baselines.values()
        spans = (it for baseline in baselines for it in baseline.spans)
        moved = {id(parameter) for parameter, span in spans if span_of(parameter) != span}
        return capture_views(
            capture, (it for baseline in baselines for it in baseline.objects.values()), moved
        )

    def graft(self, restore: Restore, name: str, changes: dict[str, Tagged], facts: Tree) -> None:
        graft_changes(restore, name, self._entries[name].baseline, changes, set(facts["unsaved"]))

    def plan(self, restore: Restore, name: str, changes: dict[str, Tagged], facts: Tree) -> None:
        entry = self._entries[name]
        plan_changes(restore, name, entry.baseline, changes, set(facts["unsaved"]))
        restored = {f"{name}.{path}" for path in changes}
        if lacking := [
            it
            for it in facts["prepared"]
            if it not in entry.prepared and it not in restored and not restore.coverage.covers(it)
        ]:
            more = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
            restore.remarks.append(
                f"The stored run changed {lacking[0]}{more} before its first step, and this start has not. "
                f"A snapshot holds only what training changed, so {SAME_SET_UP}."
            )

    @property
    def _index(self) -> _Labels:
        if self._labels is None:
            self._labels = _Labels({}, {})
            for name in sorted(self._entries, reverse=True):
                baseline = self._entries[name].baseline
                self._labels.labels.update((key, (name, label)) for key, label in baseline.labels.items())
                self._labels.watched.update(
                    (id(it.holder.value), (name, it.label))
                    for it in baseline.watched
                    if not isinstance(it.holder, TensorHolder)
                )
        return self._labels

    def _current(self, capture: Capture) -> Iterator[tuple[str, _Entry]]:
        """`state.info` is never registered, and may be rebound."""
        for name, root in capture.objects.items():
            if name not in self._entries or self._entries[name].root is not root:
                # Training may have filled it already, so nothing in it counts as set-up's.
                is_final = self.is_over or (name in self._entries and self._entries[name].is_final)
                self._entries[name], self._labels = _Entry(root, (), Baseline(), is_final), None
            yield name, self._entries[name]


def _require_within_reach(name: str, entry: _Entry) -> None:
    for watched in entry.baseline.out_of_reach:
        place = location(name, watched, "")
        raise unsupported(
            place,
            f"of type {type_name(watched.holder.value)}, whose state is outside Python",
            f"Call rs.register_adapter for the class of {name}. If training does not change this part, "
            f"{skip_advice([place], entry.call)}",
        )


def _warn_of(unsaved: list[Unsaved], call: str | None) -> None:
    """One warning for the same attribute of many objects of one class."""
    alike: defaultdict[object, list[Unsaved]] = defaultdict(list)
    for each in unsaved:
        alike[each.owner, each.place.path[-1]].append(each)
    for first, *rest in alike.values():
        others = f" The same holds in {len(rest)} more objects of its class." if rest else ""
        advice = skip_advice([it.place for it in (first, *rest)], call)
        caution(
            f"{first.place} has changed since set-up, and a resume would lose that: {first.reason}{others} "
            "Make the object in set-up and choose it in training, or call rs.register_adapter for its "
            f"class. If the run does not depend on it, {advice}"
        )
