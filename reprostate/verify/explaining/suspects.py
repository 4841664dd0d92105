"""What differs between the run that went on and the one that was restored, likeliest cause first."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from ..launching.traces import Inventory, RankTrace
from ..protocol import IN_A_LOOP, STREAMS, Variable, moment
from ..report import Cause

# These exist to carry something from one step to a later one.
STATEFUL = ("module", "optimizer", "scheduler", "scaler", "generator")
_PLACES = ("loader", "iterator", "streams")
_LOADER_FIX = "use rs.DataLoader, and register it"


@dataclass
class Suspect:
    """One value, under all the paths that lead to it; the first is the one to call it by."""

    paths: list[str]
    was: Variable
    now: Variable | None
    is_rebound: bool = False  # its name was that of a registered object
    ranks: list[int] = field(default_factory=list)
    score: float = 0

    @property
    def is_registered(self) -> bool:
        return self.paths[0] == f"registered\t{self.was.owner}"

    @property
    def is_temporary(self) -> bool:
        """A variable that is not there after the load, so that reading it first would have raised."""
        return self.now is None and self.paths[0].count("\t") == 1 and not self.is_rebound

    def cause(self) -> Cause:
        was, now, name = self.was, self.now, self.was.label
        if was.kind == "stock loader":
            text = f"`{name}` ({was.where}) is a stock DataLoader, so a restart loses its place and its order"
            return Cause([name], text, _LOADER_FIX)
        if was.kind == "streams":
            text = "the random streams are not where they were at this point of the run that went on"
            return Cause(["the random streams"], text, "draw only inside a step or state.isolated()")
        change = f"was {was.text} at the dump and is {now.text if now else 'not there'} after the load"
        if now and now.text == was.text:
            change = f"is {was.text} that differs after the load"
        if self.is_registered:
            text = f"`{name}` is registered, but differs by the time that training goes on"
            return Cause([name], text, "make the load the last line of set-up")
        if self.is_rebound:
            text = f"`{name}` ({was.where}) is no longer the object that was registered, so it is not saved"
            return Cause([name], text, "change the registered object in place, and never assign to its name")
        why = f"the registered {was.owner!r} does not restore it" if was.owner else "it is not registered"
        where = f" ({was.where})" if was.where else ""
        return Cause([name], f"`{name}`{where} {change}; {why}", self._fix())

    def _fix(self) -> str:
        was = self.was
        variable = was.label.rpartition(".")[2].partition("[")[0].strip("_")
        register = f'state.register("{variable}", {variable if ", kept by " in was.where else was.label})'
        in_place = self.now is not None and self.now.kind == was.kind
        if was.where == "a setting of torch":
            return "set it again after the load, from something that is saved"
        if was.owner == "state.info":
            return "give it its first value before the load, or with state.info.setdefault"
        if was.kind in (*STATEFUL, "loader"):
            return f"{register}, before the load" if in_place else f"make it before the load, and {register}"
        if was.kind == "iterator":
            return "take the items from a registered rs.DataLoader, or index them by state.steps_done"
        if was.kind == "cache":
            return "compute its values within `with state.isolated(label):`, from the arguments alone"
        if was.owner and was.where.startswith("an attribute"):
            return "save it in state_dict and load_state_dict; in a module, as a buffer or by get_extra_state"
        if was.kind == "container" and in_place:
            return f"{register}, before the load, and change it in place"
        return "keep it in state.info, or in an object that you register"


def differences(was: Inventory, now: Inventory) -> list[Suspect]:
    found: dict[str, Suspect] = {}
    for path in sorted(was, key=lambda path: (path not in now, was[path].foreign, len(was[path].label))):
        entry, other, parent = was[path], now.get(path), path.rpartition("\t")[0]
        if other and other.mark == entry.mark:
            continue
        if parent in was and not _is_apart(entry, was[parent], now.get(parent)):
            continue
        twin = was.get(f"registered\t{entry.label.rpartition('.')[2]}")
        is_rebound = other is None and twin is not None and twin.kind == entry.kind
        found.setdefault(entry.identity, Suspect([], entry, other, is_rebound)).paths.append(path)
    return list(found.values())


def _is_apart(entry: Variable, parent: Variable, parent_now: Variable | None) -> bool:
    """Whether the difference is more than a part of its parent's."""
    if parent_now is None or parent_now.kind != parent.kind:
        return False
    if parent.kind in ("object", "code"):
        return parent.mark == parent_now.mark
    return (
        parent.mark == parent_now.mark
        or parent.kind not in STATEFUL
        or (parent.kind == "module" and entry.kind != "module")
    )


def unsteady(one: RankTrace, other: RankTrace) -> set[str]:
    """The paths whose values differ between two fresh runs that give the same bits: timers and the like."""
    return {
        path
        for name in one.inventories.keys() & other.inventories.keys()
        for suspect in differences(one.inventories[name], other.inventories[name])
        for path in suspect.paths
    }


def after_the_load(went_on: RankTrace, restored: RankTrace) -> list[Suspect]:
    name = moment("leaving", restored.start["at"]) if restored.start else ""
    if name not in went_on.inventories or name not in restored.inventories:
        return []
    return differences(went_on.inventories[name], restored.inventories[name])


def ranked(went_on: RankTrace, restored: RankTrace, noise: Collection[str]) -> list[Suspect]:
    suspects = after_the_load(went_on, restored)
    if not (suspects and restored.start):
        return []
    first = next(iter(went_on.inventories.values()))
    step_later = moment("reaching", restored.start["at"] + 1)
    later, later_now = went_on.inventories.get(step_later, {}), restored.inventories.get(step_later, {})
    for suspect in suspects:
        was, now, path = suspect.was, suspect.now, suspect.paths[0]
        clues = (
            (2, not suspect.is_temporary),
            (2, now is not None),
            (6, suspect.is_rebound),
            (2, now is not None and _mark(first, path) == now.mark),  # it is back at its first value
            (1, _mark(later, path) != _mark(later_now, path)),  # the next step does not overwrite it
            (3, now is not None and was.kind in (*STATEFUL, *_PLACES)),
            (1, was.owner is not None),
            (4, suspect.is_registered and was.kind != "container"),
            (-1, was.kind == "container" or was.text.startswith("'")),
            (-2, was.foreign),
            (-8, path in noise),
        )
        suspect.score = sum(weight for weight, holds in clues if holds)
    return sorted(suspects, key=lambda suspect: -suspect.score)


def stock_loaders(went_on: RankTrace, at: int) -> list[Suspect]:
    """Those that a loop was reading. They look the same after a load, since the loop holds their place."""
    loaders: dict[str, Suspect] = {}
    for path, entry in went_on.inventories.get(moment("leaving", at), {}).items():
        if entry.kind == "stock loader" and entry.text == IN_A_LOOP:
            loaders.setdefault(entry.identity, Suspect([path], entry, entry))
    return list(loaders.values())


def latent(went_on: RankTrace, restarts: Iterable[RankTrace]) -> list[tuple[RankTrace, Suspect]]:
    """Unsaved modules, optimizers, schedulers, scalers and generators that are in use.

    One that catches up with the run that went on is rebuilt from what is saved, as is a copy for
    evaluation or a generator that is seeded by the step, and so is no fault.
    """
    found: dict[str, tuple[RankTrace, Suspect]] = {}
    rebuilt = set()
    for restored in restarts:
        shared = [name for name in restored.inventories if name in went_on.inventories]
        for suspect in after_the_load(went_on, restored):
            path = suspect.paths[0]
            marks = {_mark(inventory, path) for inventory in went_on.inventories.values()} - {None}
            if any(
                _mark(went_on.inventories[it], path) == _mark(restored.inventories[it], path) for it in shared
            ):
                rebuilt.update(suspect.paths)
            elif suspect.was.kind in STATEFUL and suspect.now and not suspect.was.foreign and len(marks) > 1:
                found.setdefault(path, (restored, suspect))
    return [pair for path, pair in found.items() if path not in rebuilt]


def bystanders(went_on: RankTrace, restarts: Iterable[RankTrace]) -> list[str]:
    """The names of what a restart loses, without temporaries and the insides of libraries' objects."""
    suspects = (suspect for restored in restarts for suspect in after_the_load(went_on, restored))
    return list(
        {it.was.label: 0 for it in suspects if it.now and not it.was.foreign and it.paths != [STREAMS]}
    )


def _mark(inventory: Inventory, path: str) -> str | None:
    return inventory[path].mark if path in inventory else None
