"""One blob back into the many small tensors or arrays that were stacked in it."""

from typing import Any

import numpy as np
import torch

from ..tree import Unstacked
from .allocation import allocate, row_major
from .dense import Dense, assign


def unstack(block: Dense, target: Unstacked) -> None:
    """Copy each row of `block` into its item. A new item owns its memory, so it keeps no other alive."""
    items, shape, strides = target.items, tuple(block.shape[1:]), target.strides
    is_array, is_usual = isinstance(block, np.ndarray), strides == row_major(shape)
    rows: Any = block
    if is_array and not shape:  # iterating would give scalars
        rows = [block[index, ...] for index in range(len(block))]
    if is_usual and (is_array or target.device.type == "cpu") and all(item is None for item in items):
        items[:] = map(np.ndarray.copy if is_array else torch.clone, rows)
        return
    for index, row in enumerate(rows):
        if items[index] is None:
            items[index] = allocate(block.dtype, shape, strides, target.device)
        if is_array:
            items[index][...] = row
        elif 0 in strides:
            assign(items[index], row)
        else:
            items[index].detach().copy_(row)
