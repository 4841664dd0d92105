"""A loop holds a place, which no name leads to and a restart loses. Find such loops, and the fix for each."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ..launching.traces import Inventory
from ..protocol import ALIAS, Variable
from ..statements import ScriptLoop, loops_around, short
from . import fixes

# A loop over one of these goes on from wherever that value is.
_WITH_A_PLACE = ("loader", "stock loader", "iterator", "object")


class RunningLoop(NamedTuple):
    loop: ScriptLoop
    frame: tuple[str, int]

    @property
    def site(self) -> str:
        return f"{short(self.frame[0])}:{self.loop.head.start}"


def running_loops(inventory: Inventory) -> list[RunningLoop]:
    """Outermost first, through all the functions that are being called."""
    paths = sorted(inventory, key=lambda path: not path.startswith("module "))
    frames = {(it[0], it[1]): 0 for path in paths if path.count("\t") == 1 and (it := inventory[path].frame)}
    return [RunningLoop(loop, frame) for frame in frames for loop in loops_around(*frame)]


def loop_of(variable: Variable, inventory: Inventory) -> RunningLoop | None:
    """The loop that assigns this variable, if that loop alone knows how far it has come."""
    for running in reversed(running_loops(inventory)):
        if variable.label in running.loop.targets and tuple(variable.frame or ()) == running.frame:
            kinds = {it.kind for it in _read_by(running, inventory)}
            is_own = variable.label == running.loop.counter or kinds.isdisjoint(_WITH_A_PLACE)
            return running if is_own else None
    return None


def fix_for(variable: Variable, running: RunningLoop, inventory: Inventory) -> str:
    name, loop, loops = variable.label, running.loop, running_loops(inventory)
    inner = loops[loops.index(running) + 1 :]
    if name != loop.counter:
        is_batch = not inner and variable.kind in ("tensor", "container")
        return fixes.BATCHES if is_batch else fixes.SKIP_DONE
    if loop.is_range:
        if loader := _loader(inner, running, inventory):
            return f"write `for {name} in {loader}.epochs(n)`, which goes on with the epoch that was saved"
        if inner:
            return f"keep the count in state.info, and begin there: `range(state.info[{name!r}], n)`"
        if loop.has_stride:
            return fixes.BATCHES
        first = "state.steps_done % n" if loops[1:] else "state.steps_done"
        return f"begin at the count that was saved: `for {name} in range({first}, n)`"
    loader = _loader([running], running, inventory)
    if ".iterate(" in loop.items:
        is_one_epoch = loader and re.search(r"\.iterate\([^,()]*\)", loop.items)
        count = f"{loader}.position - 1" if is_one_epoch else "state.steps_done"
        return f"drop enumerate, and write `{name} = {count}` in the loop"
    if loader:
        return f"write `{loader}.enumerate()`, which counts from the batch that was saved"
    return fixes.SKIP_DONE if inner else fixes.BATCHES + ", and number them with its enumerate()"


def _read_by(running: RunningLoop, inventory: Inventory) -> Iterator[Variable]:
    """The values that its header mentions. For another name of a registered object, that object."""
    visible = _visible(running, inventory)
    for dotted in running.loop.reads:
        name = dotted
        while name and name not in visible:
            name = name.rpartition(".")[0]
        if value := visible.get(name):
            yield inventory[f"registered\t{value.mark}"] if value.kind == ALIAS else value


def _visible(running: RunningLoop, inventory: Inventory) -> dict[str, Variable]:
    """By label: the globals, the loop's locals, and all that these hold."""
    own = {
        path.partition("\t")[0] for path, it in inventory.items() if tuple(it.frame or ()) == running.frame
    }
    globals_ = {it.label: it for path, it in inventory.items() if path.startswith("module ")}
    return globals_ | {it.label: it for path, it in inventory.items() if path.partition("\t")[0] in own}


def _loader(loops: list[RunningLoop], caller: RunningLoop, inventory: Inventory) -> str | None:
    """The registered loader that one of the loops reads, as the code around `caller` would name it."""
    for loader in (it for loop in loops for it in _read_by(loop, inventory)):
        if loader.kind == "loader" and loader.owner:
            visible = _visible(caller, inventory).values()
            names = [it.label for it in visible if it.kind == ALIAS and it.mark == loader.owner]
            return min(names, key=lambda it: (it not in caller.loop.reads, len(it)), default=loader.owner)
    return None
