"""Take charge of how registered DDP modules sum their gradients, and find those that are not registered."""

import gc
from collections.abc import Mapping
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..errors import UsageError, warn
from ..internals.distributed import has_communication_hook
from ..internals.modules import submodules
from ..layout import layout
from ..ranks import world_size
from .destinations import View, view_of
from .location import Location
from .ordered_sums import OrderedSums, sum_in_rank_order

_registered: WeakSet[nn.Module] = WeakSet()


def pin_reductions(name: str, root: nn.Module, wanted: bool) -> None:
    for prefix, module in submodules(root, f"{name}."):
        if not isinstance(module, DistributedDataParallel) or module in _registered:
            continue
        if layout().replicas:
            _take_over(prefix[:-1], module)
        elif wanted and not has_communication_hook(module):
            module.register_comm_hook(OrderedSums(module), sum_in_rank_order)
        else:
            cause = "keeps its own communication hook" if wanted else "is registered with pin_reduction=False"
            warn(f"{prefix[:-1]} {cause}, so a resume on three or more ranks may not give the same bits.")
        _registered.add(module)


def _take_over(path: str, ddp: DistributedDataParallel) -> None:
    """With replicas, `state.accumulate` does the communication."""
    if has_communication_hook(ddp):
        raise UsageError(
            f"{path} has a communication hook, whose sums would depend on the number of processes. Remove "
            "the hook, or leave out replicas=."
        )
    ddp.register_comm_hook(None, _unreduced)  # DDP takes one hook, so it now refuses any other
    keep_local(ddp)


def keep_local(ddp: DistributedDataParallel) -> None:
    """Have it send neither gradients nor buffers, as under `no_sync`."""
    ddp.require_backward_grad_sync = ddp.require_forward_param_sync = False


def _unreduced(
    state: None,
    bucket: dist.GradBucket,  # type: ignore[name-defined]
) -> torch.futures.Future[torch.Tensor]:
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def unregistered_wrappers(captured: Mapping[View, Location]) -> list[str]:
    """Warnings for parameters that are saved without the DDP around them, which nothing else points to."""
    places = (captured.get(view_of(parameter)) for parameter in _under_unregistered_wrappers())
    return [
        f"{name} is trained through a DDP wrapper that is not registered, so its reduction order is not "
        "pinned. Register the wrapper instead."
        for name in dict.fromkeys(place.path[0] for place in places if place)
    ]


def require_registered_wrappers(parameters: Mapping[str, torch.Tensor]) -> None:
    """With replicas, a DDP that is not registered would sum these in every pass."""
    wrapped = set(map(id, _under_unregistered_wrappers())) if world_size() > 1 else set()
    for path, parameter in parameters.items():
        if id(parameter) in wrapped:
            raise UsageError(
                f"{path} is trained through a DDP wrapper that is not registered, whose sums would depend "
                "on the number of processes. Register the wrapper instead."
            )


def _under_unregistered_wrappers() -> list[nn.Parameter]:
    classes = DistributedDataParallel, *DistributedDataParallel.__subclasses__()
    wrappers = [it for it in gc.get_referrers(*classes) if type(it) in classes and it not in _registered]
    return [parameter for wrapper in wrappers for parameter in wrapper.parameters()]
