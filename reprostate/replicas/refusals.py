"""Registered objects whose bits depend on the number of processes, whatever the passes do."""

from collections.abc import Iterator

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..capture import is_partitioned
from ..errors import UsageError
from ..internals.dtensor import is_sharded
from ..internals.fsdp import is_flat_fsdp, is_fsdp
from .holdings import Holdings

_SHARDED = "is sharded, as by FSDP, so its sums depend on the number of shards. Use DDP"


def require_fit(holdings: Holdings) -> None:
    for path, reason in _unfit(holdings):
        raise UsageError(f"{path} {reason}, or leave out replicas=.")


def _unfit(holdings: Holdings) -> Iterator[tuple[str, str]]:
    for path, module in [*holdings.wrappers, *holdings.modules.items()]:
        if is_fsdp(module) or is_flat_fsdp(module):
            yield path, _SHARDED
        elif isinstance(module, nn.SyncBatchNorm):
            yield path, "is a SyncBatchNorm, whose statistics span the processes. Use plain batch norm"
        elif isinstance(module, nn.DataParallel):
            yield path, "is a DataParallel, which cuts each batch by the number of devices. Use DDP"
        elif isinstance(module, DistributedDataParallel) and module.static_graph:
            yield path, "has static_graph=True, so DDP sums its first gradients itself. Turn that off"
    for path, value in holdings.objects.items():
        if is_sharded(value):
            yield path, _SHARDED
        elif is_partitioned(value):
            yield path, "divides its state by the number of processes. Use a plain optimizer"
