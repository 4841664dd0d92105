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

from ..errors import warn
from ..internals.distributed import has_communication_hook
from ..internals.modules import submodules
from .destinations import View, view_of
from .location import Location

_registered: WeakSet[nn.Module] = WeakSet()


def pin_reductions(name: str, root: nn.Module, wanted: bool) -> None:
    for prefix, module in submodules(root, f"{name}."):
        if not isinstance(module, DistributedDataParallel) or module in _registered:
            continue
        _registered.add(module)
        if wanted and not has_communication_hook(module):
            module.register_comm_hook(module.process_group, sum_in_rank_order)
        else:
            cause = "keeps its own communication hook" if wanted else "is registered with pin_reduction=False"
            warn(f"{prefix[:-1]} {cause}, so a resume on three or more ranks may not give the same bits.")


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
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in later releases
    work = gather(padded, total, group=group, async_op=True)

    def finish(future: torch.futures.Future[object]) -> torch.Tensor:
        future.value()  # raises the collective's error
        return padded[:length]

    return work.get_future().then(finish)  # type: ignore[no-any-return]


def unregistered_wrappers(captured: Mapping[View, Location]) -> list[str]:
    """Warnings for parameters that are saved without the DDP around them, which nothing else points to."""
    classes = DistributedDataParallel, *DistributedDataParallel.__subclasses__()
    wrappers = [it for it in gc.get_referrers(*classes) if type(it) in classes and it not in _registered]
    places = (captured.get(view_of(parameter)) for it in wrappers for parameter in it.parameters())
    return [
        f"{name} is trained through a DDP wrapper that is not registered, so its reduction order is not "
        "pinned. Register the wrapper instead."
        for name in dict.fromkeys(place.path[0] for place in places if place)
    ]
