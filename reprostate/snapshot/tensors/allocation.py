"""New memory for a saved tensor or array."""

import math

import numpy as np
import torch

from .dense import Dense
from .dtypes import Dtype


def allocate(dtype: Dtype, shape: tuple[int, ...], strides: tuple[int, ...], device: torch.device) -> Dense:
    """New memory with these strides. A thin slice of something vast keeps only their order."""
    count = math.prod(shape)
    span = 1 + sum((size - 1) * abs(step) for size, step in zip(shape, strides, strict=True)) if count else 0
    if span > 16 * count:
        strides, span = _packed(shape, strides), count
    if isinstance(dtype, torch.dtype):
        # From a bare storage, because `torch.empty` fills its memory in deterministic mode.
        storage = torch.UntypedStorage(span * dtype.itemsize, device=device)
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)
    if not count or not dtype.itemsize:
        return np.ndarray(shape, dtype)
    array = np.empty(shape, dtype) if span == count else None
    steps = tuple(step * dtype.itemsize for step in strides)
    if array is not None and array.strides == steps:
        return array
    start = -sum((size - 1) * step for size, step in zip(shape, steps, strict=True) if step < 0)
    return np.ndarray(shape, dtype, np.empty(span * dtype.itemsize, np.uint8), start, steps)


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a contiguous tensor."""
    return _packed(shape, (0,) * len(shape))


def _packed(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    packed, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (abs(strides[dim]), -dim)):
        packed[dim] = step
        step *= max(shape[dim], 1)
    return tuple(packed)
