"""Sparse and quantized tensors as a few dense ones."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...internals.composites import coo_parts, empty_per_channel, empty_per_tensor
from .dense import CPU, flat, move

_COMPRESSED = {
    "sparse_csr": (torch.sparse_csr, "crow_indices", "col_indices"),
    "sparse_bsr": (torch.sparse_bsr, "crow_indices", "col_indices"),
    "sparse_csc": (torch.sparse_csc, "ccol_indices", "row_indices"),
    "sparse_bsc": (torch.sparse_bsc, "ccol_indices", "row_indices"),
}
_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}


def take_apart(tensor: torch.Tensor) -> tuple[str, list[Any], dict[str, torch.Tensor]]:
    """The form of a sparse or quantized tensor, its settings, and its dense parts by name."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        values = tensor.contiguous().int_repr()
        if tensor.qscheme() == torch.per_tensor_affine:
            return "per_tensor", [tensor.q_scale(), tensor.q_zero_point()], {"values": values}
        scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        parts = {"values": values, "scales": scales, "zero_points": zero_points}
        return "per_channel", [tensor.q_per_channel_axis()], parts
    if tensor.is_sparse:  # not coalesced first: that would change the order of later sums
        indices, values = coo_parts(tensor)
        return "sparse_coo", [tensor.is_coalesced()], {"indices": indices, "values": values}
    form = str(tensor.layout).removeprefix("torch.")
    return form, [], {name: getattr(tensor, name)() for name in (*_COMPRESSED[form][1:], "values")}


def can_take_apart(tensor: torch.Tensor) -> bool:
    compressed = any(tensor.layout == layout for layout, *_ in _COMPRESSED.values())
    return tensor.is_quantized or tensor.is_sparse or compressed


def put_together(
    form: str, settings: Sequence[Any], parts: Sequence[Any], dtype: Any, shape: tuple[int, ...]
) -> torch.Tensor:
    """The inverse of `take_apart`, on the CPU. Indices are checked, since torch's kernels trust them."""
    if form == "sparse_coo":
        indices, values = parts
        return torch.sparse_coo_tensor(
            indices, values, shape, device=CPU, is_coalesced=settings[0], check_invariants=True
        )
    if form in _COMPRESSED:
        compressed, plain, values = parts
        return torch.sparse_compressed_tensor(
            compressed, plain, values, shape, layout=_COMPRESSED[form][0], device=CPU, check_invariants=True
        )
    values, source = parts[0], flat(parts[0])
    if source is None or values.nbytes != -(-math.prod(shape) * dtype.itemsize // _PER_BYTE.get(dtype, 1)):
        raise ValueError("the quantized values do not fit their shape")
    if form == "per_tensor":
        tensor = empty_per_tensor(shape, dtype, settings[0], settings[1])
    else:
        if not parts[1].shape == parts[2].shape == (shape[settings[0]],):
            raise ValueError("the scales do not fit the channels")
        tensor = empty_per_channel(shape, dtype, parts[1], parts[2], settings[0])
    raw = torch.empty(0, dtype=torch.uint8, device=CPU).set_(tensor.untyped_storage())
    target = flat(raw)
    assert target is not None
    move(target[: len(source)], source)
    return tensor
