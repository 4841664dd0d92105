"""A DTensor as this rank's block of the whole."""

import sys
from typing import Any

import torch


def is_sharded(value: object) -> bool:
    # The module is slow to import, and no DTensor exists before it is imported.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    block: torch.Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return block


def is_block(tensor: Any) -> bool:
    """False for a partial sum or a strided shard, whose local values are no block of the whole."""
    from torch.distributed.tensor import Replicate, Shard

    return all(type(placement) in (Replicate, Shard) for placement in tensor.placements)


def offset_of(tensor: Any) -> tuple[int, ...]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    _, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(offset)


def empty_like(like: Any, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A DTensor that is cut as `like` is, along those dimensions that it shares with it."""
    from torch.distributed.tensor import Replicate, empty

    if shape == like.shape:
        return torch.empty_like(like, dtype=dtype, requires_grad=False)
    placements = [
        cut if cut.is_shard() and shape[cut.dim : cut.dim + 1] == (like.shape[cut.dim],) else Replicate()
        for cut in like.placements
    ]
    return empty(shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements)
