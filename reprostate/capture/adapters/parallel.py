"""What DDP and FSDP keep beside the modules that they wrap."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...errors import warn
from ...internals.distributed import announce_gradients, reduces_what_trains
from ...internals.dtensor import is_sharded
from ...internals.fsdp import fsdp_groups, is_fsdp, pending_gradients, set_pending_gradients, unsharded_forms
from ...layout import layout
from ...snapshot.tree import Tree
from ..location import Location
from ..walks import Build, Capture, Restore
from .unreduced import capture_unreduced

Modules = Sequence[tuple[str, nn.Module]]


def capture_wrappers(capture: Capture, modules: Modules, place: Location) -> Tree:
    # A forward under no_sync or no_grad cancels the copy of rank 0's buffers before the next one.
    unsynced = {prefix for prefix, module in _communicating(modules) if not module.require_forward_param_sync}
    pending = {name: pending_gradients(group) for name, group in _groups(modules)}
    unreduced = {
        name: [_capture_pending(capture, it, place / name / "grad") for it in sums]
        for name, sums in pending.items()
        if any(it is not None for it in sums)
    }
    return {"unsynced": unsynced, "unreduced": unreduced}


def _capture_pending(capture: Capture, gradient: Any, place: Location) -> Tree:
    """Ranks that hold the same block of a tensor-parallel weight have different gradients for it."""
    return (capture_unreduced if is_sharded(gradient) else Capture.tree)(capture, gradient, place)


def plan_wrappers(restore: Restore, saved: Tree, modules: Modules, place: Location) -> None:
    for prefix, module in _communicating(modules):
        sync = prefix not in saved["unsynced"]
        restore.placements.append(partial(setattr, module, "require_forward_param_sync", sync))
        if module.find_unused_parameters and not sync:
            _plan_used(restore, module, place / prefix[:-1] if prefix else place)
    groups = dict(_groups(modules))
    for name, sums in saved["unreduced"].items():
        if name not in groups or len(sums) != len(pending_gradients(groups[name])) or restore.resharded:
            restore.misfit(
                place, "saved with gradients that FSDP had not reduced; they need the same sharding", None
            )
            return
    for name, group in groups.items():
        sums = saved["unreduced"].get(name, [None] * len(pending_gradients(group)))
        forms = [None, *(it if is_sharded(it) else None for it in unsharded_forms(group).values())]
        builds = [
            restore.plan(tree, None, (place / name / "grad")._replace(like=form))
            for tree, form in zip(sums, forms, strict=True)
        ]
        restore.placements.append(partial(_set_pending, group, builds))


def _plan_used(restore: Restore, wrapper: nn.Module, place: Location) -> None:
    if reduces_what_trains(wrapper):
        restore.placements.append(partial(announce_gradients, wrapper))
    else:
        warn(f"{place} had parameters frozen or thawed after wrapping, so DDP may miss pending gradients.")


def _communicating(modules: Modules) -> list[tuple[str, DistributedDataParallel]]:
    """With replicas a DDP wrapper sends nothing, so a model is saved alike with one and without."""
    wrappers = [(prefix, it) for prefix, it in modules if isinstance(it, DistributedDataParallel)]
    return [] if layout().replicas else wrappers


def _groups(modules: Modules) -> Iterator[tuple[str, Any]]:
    for prefix, module in modules:
        if is_fsdp(module):
            yield from ((f"{prefix}{index}", group) for index, group in enumerate(fsdp_groups(module)))


def _set_pending(group: Any, sums: list[Build]) -> None:
    set_pending_gradients(group, [build() for build in sums])
