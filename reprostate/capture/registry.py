"""The registered objects as a whole: to the contents of a snapshot, and back."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ..data import DataLoader, bind, unbind
from ..errors import UnsupportedStateError, UsageError, caution, warn
from ..layout import layout
from ..ranks import world_size
from ..seeds import Streams
from ..snapshot import Reader, digest
from ..snapshot.tree import Contents, Stored, Tagged, Target, Tree
from .adapters import ADAPTERS
from .adapters.instances import PLAIN
from .adapters.modules import MODULE
from .adapters.objects import save_by_attributes
from .adapters.optimizers import OPTIMIZER, PARTITION
from .adapters.records import IMMUTABLES, RECORD, is_frozen
from .adapters.training import AVERAGE, SCHEDULER
from .location import Location
from .model_parallel import keep_device_streams
from .ordinary import SetUp, as_patterns
from .origins import Origins
from .reduction import pin_reductions, unregistered_wrappers
from .walks import Build, Capture, Restore, is_atom, is_kind, type_name, unsupported

INFO = "state.info"


@dataclass(frozen=True)
class LoadPlan:
    names: list[str]
    restore: Restore
    streams: Build

    @property
    def misfits(self) -> list[tuple[str, str]]:
        return self.restore.misfits

    @property
    def wanted(self) -> dict[Stored, Target]:
        return self.restore.destinations.targets


class Registry:
    def __init__(self, streams: Streams, pin_reduction: bool) -> None:
        self.objects: dict[str, Any] = {}
        self.info: dict[Any, Any] = {}
        self._streams, self._pin_reduction = streams, pin_reduction
        self._origins = Origins(streams)
        self._setup = SetUp()
        self._settled = False  # nothing was registered or loaded since the last step
        self._just_loaded = False
        self._half_restored: set[str] = set()
        self._wrappers_checked = False

    @property
    def everything(self) -> dict[str, Any]:
        """The registered objects and `info`, by name."""
        return {**self.objects, INFO: self.info}

    def add(
        self, name: str, obj: Any, replace: bool, skip: Iterable[str] = (), by_attributes: bool = False
    ) -> None:
        """With `by_attributes` it is saved as a plain object, even if it has a `state_dict`."""
        if not isinstance(name, str) or name in ("", INFO):
            raise UsageError(f"register takes a name and then an object; {name!r:.60} cannot be a name.")
        if name in self.objects and not replace:
            taken = type_name(self.objects[name])
            raise UsageError(
                f"The name {name!r} is taken by a {taken}. Choose another, or pass replace=True."
            )
        old = self.objects.get(name)
        with ExitStack() as undo:
            if isinstance(obj, DataLoader) and obj is not old:
                bind(obj, name)
                undo.callback(unbind, obj)
            self._admit(name, obj, skip, by_attributes)
            undo.pop_all()
        if self._just_loaded and SCHEDULER.accepts(obj):
            warn(
                f"The scheduler {name!r} was built after a load, so it may have overwritten the restored "
                "learning rate. Make load the last line of set-up."
            )
        if isinstance(old, DataLoader) and obj is not old:
            unbind(old)
        self.objects[name], self._settled = obj, False

    def remove(self, name: str) -> None:
        if isinstance(obj := self.objects.pop(name), DataLoader):
            unbind(obj)
        self._setup.remove(name)

    def skipped(self, name: str) -> tuple[str, ...]:
        """The `skip=` that it was registered with."""
        return self._setup.patterns(name)

    def release(self) -> None:
        for loader in self.objects.values():
            if isinstance(loader, DataLoader):
                unbind(loader)

    def settle(self) -> None:
        """Set-up is over, and training begins or goes on."""
        if not self._settled:
            keep_device_streams(self.objects)
            self._require_whole()
            self._note_origins()
            with self._streams.preserved():
                self._setup.begin_training(self._capture())
            self._settled, self._just_loaded = True, False

    def end_setup(self) -> None:
        """Set-up is over, though neither a step nor a load may follow before the first dump."""
        self._setup.end(self._capture())

    def digest(self) -> dict[str, str]:
        capture = Capture(ADAPTERS, self.everything, Origins(), self._setup)
        return {name: digest(self._with_plain_changes(capture, name)) for name in self.objects}

    def tree_of(self, name: str) -> Tree:
        """What a dump would hold of one object. It runs the object's own `state_dict`."""
        return self._with_plain_changes(Capture(ADAPTERS, self.objects, Origins(), self._setup), name)

    def capture(self, header: dict[str, Tree], streams: Tree) -> Contents:
        self._require_whole()
        self._note_origins()
        capture = self._capture()
        self._setup.before_dump(capture)
        # In an order that no script can change, since the first to hold a shared value decides its form.
        trees = {name: _tree(capture, name) for name in sorted(capture.objects)}
        changes, facts = {}, {}
        for name, tree in trees.items():
            changes[name], facts[name] = self._setup.capture(capture, name)
            if is_kind(tree, PLAIN.kind):
                tree.value.update(changes.pop(name))
        hazards = capture.hazards + self._unregistered_wrappers(capture)
        if loose := [place for view, place in capture.trained.items() if view not in capture.captured]:
            hazards.append(
                f"{loose[0].path[0]} trains {len(loose)} parameters that no registered object holds, so "
                "their values are not saved. Register their module, or the tensors themselves."
            )
        for hazard in dict.fromkeys(hazards):
            warn(hazard)
        for text in capture.cautions:
            caution(text)
        changes = {name: found for name, found in changes.items() if found}
        own = {"info": trees[INFO], "streams": streams, "changes": changes, "setup": facts}
        return Contents(header, {name: trees[name] for name in self.objects}, own)

    def plan(self, reader: Reader, only: list[str] | None) -> LoadPlan:
        """Find every misfit and where each tensor goes. Nothing is changed."""
        resharded = bool(layout().differences(reader.header, reader.world_size))
        contents = reader.contents(layout().source(reader.header, reader.world_size))
        saved = {**contents.objects, INFO: contents.own["info"]}
        live = self.everything
        self._note_origins()
        facts = contents.own.get("setup", {})  # format 1 has none, and no changes
        self._setup.end(self._capture(), [name for name, it in facts.items() if it["from_register"]])
        restore = Restore(ADAPTERS, live, self._origins, self._setup, resharded=resharded)
        names = sorted({*saved, *live} if only is None else {*only})
        changes = {
            name: saved[name].value
            if is_kind(saved[name], PLAIN.kind)
            else contents.own["changes"].get(name, {})
            for name in names
            if name in facts and name in live
        }
        with restore.trial:
            for name, found in changes.items():
                self._setup.graft(restore, name, found, facts[name])
            self._plan_objects(restore, reader, saved, names)
            unfit = {name for name in changes if any(place == name for place, _ in restore.misfits)}
            for name in sorted(changes.keys() - unfit):
                self._setup.plan(restore, name, changes[name], facts[name])
        streams = contents.own["streams"] if only is None and not resharded else None
        return LoadPlan(names, restore, restore.plan(streams, None, Location(("streams",))))

    def _plan_objects(
        self, restore: Restore, reader: Reader, saved: dict[str, Tree], names: list[str]
    ) -> None:
        live = restore.objects
        for name in names:
            place = Location((name,), top=True)
            if name in saved and name in live:
                tree = _whole(reader, name, saved[name]) if restore.resharded else saved[name]
                restore.plan(tree, live[name], place)
            elif name in saved or name in live:
                restore.misfit(place, "saved, not registered" if name in saved else "registered, not saved")
            else:
                restore.misfit(
                    place,
                    f"neither saved nor registered; saved are {', '.join(it for it in saved if it != INFO)}",
                )

    def apply(self, plan: LoadPlan, reader: Reader) -> Any:
        """Restore the objects. Returns the streams' state, if they are to have it."""
        self._half_restored.update(plan.names)
        self._settled, self._just_loaded = False, True
        plan.restore.apply(reader.read)
        self._half_restored.difference_update(plan.names)
        for remark in plan.restore.remarks:
            caution(remark)
        return plan.streams()

    def _capture(self) -> Capture:
        return Capture(ADAPTERS, self.everything, self._origins, self._setup, is_dump=True)

    def _with_plain_changes(self, capture: Capture, name: str) -> Tree:
        """The tree, with the changes of the plain objects that it refers to, which are all their state."""
        tree, changes = _tree(capture, name), self._setup.plain_changes(capture, name)
        if is_kind(tree, PLAIN.kind):
            return replace(tree, value=changes)
        return (tree, changes) if changes else tree

    def _admit(self, name: str, obj: object, skip: Iterable[str], by_attributes: bool) -> None:
        """Raise unless it can be saved, or else note how it is now."""
        capture = Capture(ADAPTERS, {**self.objects, name: obj}, Origins(self._streams), self._setup)
        if by_attributes:
            save_by_attributes(obj)
        adapter = capture.adapter_for(obj)
        frozen = adapter is RECORD and is_frozen(type(obj))
        if is_atom(obj) or isinstance(obj, (tuple, frozenset)) or adapter in IMMUTABLES or frozen:
            remedy = "Keep it in state.info, or in a dict or list that you register."
            raise UnsupportedStateError(
                f"{name} is a {type_name(obj)}, which no load can change in place. {remedy}"
            )
        with self._setup.adding(capture, name, as_patterns(capture, name, skip)) as baseline:
            # A module may still be on the meta device.
            if adapter not in (MODULE, AVERAGE, OPTIMIZER, PARTITION) and not isinstance(obj, DataLoader):
                with _only_unsupported():
                    _tree(capture, name)
            held = {name + label: it for label, it in baseline.modules.items() if adapter is PLAIN}
            for path, module in (
                {name: obj} if isinstance(obj, nn.Module) else held | capture.modules
            ).items():
                pin_reductions(path, module, self._pin_reduction)

    def _note_origins(self) -> None:
        self._origins.note(self.everything)

    def _require_whole(self) -> None:
        if names := self._half_restored.intersection((*self.objects, INFO)):
            raise UsageError(
                f"A load failed midway, so {', '.join(sorted(names))} may be half restored. "
                "Steps and dumps are refused until a load of them succeeds."
            )

    def _unregistered_wrappers(self, capture: Capture) -> list[str]:
        if self._wrappers_checked or world_size() == 1:
            return []
        self._wrappers_checked = True
        return unregistered_wrappers(capture.captured)


def _tree(capture: Capture, name: str) -> Tree:
    place = Location((name,), top=True)
    try:
        return capture.tree(capture.objects[name], place)
    except RecursionError:
        raise unsupported(place, "nested too deeply", "Flatten it.") from None


def _whole(reader: Reader, name: str, saved: Tree) -> Tree:
    """Of a partitioned optimizer, the state that all the saved ranks held."""
    if not (isinstance(saved, Tagged) and saved.kind == PARTITION.kind):
        return saved
    parts = (reader.contents(index).objects[name].value["state"] for index in range(reader.world_size))
    return replace(
        saved, value={**saved.value, "state": {key: it for part in parts for key, it in part.items()}}
    )


@contextmanager
def _only_unsupported() -> Iterator[None]:
    """Before set-up ends, an object may have good reason to give no state."""
    try:
        yield
    except UnsupportedStateError:
        raise
    except Exception:
        pass
