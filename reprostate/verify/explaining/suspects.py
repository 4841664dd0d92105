"""What differs between the run that went on and the one that was restored."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, chain

from ..launching.traces import Inventory, RankTrace
from ..protocol import ALIAS, IN_A_LOOP, STREAMS, Variable, moment
from ..report import Cause
from ..statements import is_fetched_ahead
from . import fixes
from .places import RunningLoop, fix_for, loop_of, running_loops

# These exist to carry something from one step to a later one.
STATEFUL = ("module", "optimizer", "scheduler", "scaler", "generator")


@dataclass
class Suspect:
    """One value, under all the paths that lead to it; the first is the one to call it by."""

    paths: list[str]
    was: Variable
    now: Variable | None
    inventory: Inventory = field(repr=False, compare=False)  # that `was` is from
    is_rebound: bool = False  # its name was that of a registered object
    loop: RunningLoop | None = None  # that assigns it
    behind: int = 0  # how far it is, if it counts that loop's turns
    ranks: list[int] = field(default_factory=list)
    score: float = 0

    @property
    def is_registered(self) -> bool:
        return self.paths[0] == f"registered\t{self.was.owner}"

    @property
    def is_temporary(self) -> bool:
        """A variable that is not there after the load, so that reading it first would have raised."""
        return self.now is None and self.paths[0].count("\t") == 1

    @property
    def key(self) -> str:
        """Its name in the frame, object or container that holds it."""
        return self.paths[0].rpartition("\t")[2]

    @property
    def is_fetched_ahead(self) -> bool:
        frame, is_data = self.was.frame, self.was.kind in ("tensor", "container")
        return bool(frame and is_data and self.now and is_fetched_ahead(*frame, self.key))

    @property
    def lineage(self) -> list[Variable]:
        """The value, then what holds it, and so on."""
        paths = accumulate(self.paths[0].split("\t"), lambda path, key: f"{path}\t{key}")
        return [self.inventory[path] for path in paths if path in self.inventory][::-1]

    def cause(self) -> Cause:
        was, now, name = self.was, self.now, self.was.label
        subject = f"`{name}` ({was.where})" if was.where else f"`{name}`"
        if self.loop and now:
            site, loop = self.loop.site, self.loop.loop
            text = f"{site} `{loop.header}` does not go on from its place after a restart"
            if now.text != was.text:
                text += f": `{name}` is {now.text} in the first step, and was {was.text}"
            culprits = [name, site] if name == loop.counter else [site, name]
            return Cause(culprits, text, fix_for(was, self.loop, self.inventory))
        if was.kind == "stock loader":
            text = f"{subject} is a stock DataLoader, so a restart loses its place and its order"
            return Cause([name], text, fixes.OUR_LOADER)
        if was.kind == "streams":
            text = "the random streams are not where they were at this point of the run that went on"
            return Cause(["the random streams"], text, fixes.DRAW_INSIDE)
        if self.is_registered:
            text = f"`{name}` is registered, but differs by the time that training goes on"
            return Cause([name], text, fixes.LOAD_LAST)
        if self.is_rebound:
            text = f"{subject} is no longer the object that was registered, so it is not saved"
            return Cause([name], text, fixes.IN_PLACE)
        if self.is_fetched_ahead:
            text = f"{subject} holds the batch that was fetched ahead for the next step, and is not saved"
            return Cause([name], text, fixes.FETCHED_AHEAD)
        why = f"the registered {was.owner!r} does not restore it" if was.owner else "it is not registered"
        fix = fixes.for_value(self.lineage, exists=now is not None and now.kind == was.kind)
        return Cause([name], f"{subject} {self._lost()}; {why}", fix)

    def _lost(self) -> str:
        """Its two values, in words."""
        was, now = self.was, self.now
        if now and now.text == was.text:
            return f"is {was.text} that differs after the load"
        return f"was {was.text} at the dump and is {now.text if now else 'not there'} after the load"


def merged(by_rank: list[list[Suspect]]) -> list[Suspect]:
    found: dict[str, Suspect] = {}
    for rank, suspects in enumerate(by_rank):
        for suspect in suspects:
            found.setdefault(suspect.paths[0], suspect).ranks.append(rank)
    return sorted(found.values(), key=lambda suspect: -suspect.score)


def differences(was: Inventory, now: Inventory) -> list[Suspect]:
    found: dict[str, Suspect] = {}
    for path in sorted(was, key=lambda path: (path not in now, was[path].foreign, len(was[path].label))):
        entry, other, parent = was[path], now.get(path), path.rpartition("\t")[0]
        if other and other.mark == entry.mark:
            continue
        if parent in was and not _is_apart(entry, was[parent], now.get(parent)):
            continue
        is_rebound = other is not None and other.kind == ALIAS and entry.kind != ALIAS
        found.setdefault(entry.identity, Suspect([], entry, other, was, is_rebound)).paths.append(path)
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


def restarted_loops(was: Inventory, now: Inventory) -> Iterator[Suspect]:
    """The variables of loops that are not where they were, when the first step after a load ends."""
    for path, entry in was.items():
        other = now.get(path)
        if entry.frame and other and entry.mark != other.mark and (running := loop_of(entry, was)):
            counts = entry.label == running.loop.counter and entry.text.isdigit() and other.text.isdigit()
            behind = int(entry.text) - int(other.text) if counts else 0
            yield Suspect([path], entry, other, was, loop=running, behind=behind)


def loops_in_progress(went_on: RankTrace, at: int) -> list[RunningLoop]:
    later = (it for name, it in went_on.inventories.items() if int(name.split()[1]) >= at)
    return running_loops(next(chain(later, went_on.inventories.values()), {}))


def stock_loaders(went_on: RankTrace, at: int) -> list[Suspect]:
    """Those that a loop was reading. They look the same after a load, since the loop holds their place."""
    loaders: dict[str, Suspect] = {}
    for path, entry in went_on.inventories.get(moment("leaving", at), {}).items():
        if entry.kind == "stock loader" and entry.text == IN_A_LOOP:
            loaders.setdefault(entry.identity, Suspect([path], entry, entry, {}))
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
            marks = {mark_of(inventory, path) for inventory in went_on.inventories.values()} - {None}
            if any(
                mark_of(went_on.inventories[it], path) == mark_of(restored.inventories[it], path)
                for it in shared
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


def mark_of(inventory: Inventory, path: str) -> str | None:
    return inventory[path].mark if path in inventory else None
