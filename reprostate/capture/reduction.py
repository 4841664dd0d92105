"""Pin the order in which DDP sums gradients.

An all-reduce adds the ranks' values in an order that depends on an element's place in its bucket, and
DDP lays its buckets out anew after each process's first step. From three ranks up, that makes the first
step after a resume differ. Here every element is summed in rank order, wherever it sits.
"""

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
from ..ranks import all_gather_into, world_size
from .destinations import View, view_of
from .location import Location

_registered: WeakSet[nn.Module] = WeakSet()


def pin_reductions(name: str, root: nn.Module, wanted: bool) -> None:
    for prefix, module in submodules(root, f"{name}."):
        if not isinstance(module, DistributedDataParallel) or module in _registered:
            continue
        if layout().replicas:
            _take_over(prefix[:-1], module)
        elif wanted and not has_communication_hook(module):
            module.register_comm_hook(module.process_group, sum_in_rank_order)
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


def sum_in_rank_order(
    group: dist.ProcessGroup,
    bucket: dist.GradBucket,  # type: ignore[name-defined]
) -> torch.futures.Future[torch.Tensor]:
    """Rank r sums the r-th slice of every rank's bucket, and all gather the sums: an all-reduce's traffic.

    Both collectives are issued here, on the backward pass's thread, so all ranks issue them in one order.
    """
    size, gradients = group.size(), bucket.buffer()
    gradients.div_(size)
    if size <= 2 or gradients.is_sparse:  # the order of two terms does not matter
        work = dist.all_reduce(gradients, group=group, async_op=True)
        return work.get_future().then(lambda future: future.value()[0])  # type: ignore[no-any-return]
    length = gradients.numel()
    padded = nn.functional.pad(gradients, (0, -length % size)) if length % size else gradients
    slices = torch.empty_like(padded)
    dist.all_to_all_single(slices, padded, group=group)
    total, *others = slices.view(size, -1)
    for other in others:
        total.add_(other)
    work = all_gather_into(padded, total, group)

    def finish(future: torch.futures.Future[object]) -> torch.Tensor:
        future.value()  # raises the collective's error
        return padded[:length]

    return work.get_future().then(finish)  # type: ignore[no-any-return]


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
