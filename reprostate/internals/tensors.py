"""Plain tensors: their count of writes, and operations on many at once."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Each grows with every write in place, except one through `data`. An inference tensor has none."""
    return list(map(attrgetter("_version"), tensors))


def add_all(sums: list[Tensor], addends: list[Tensor]) -> None:
    if sums:
        torch._foreach_add_(sums, addends)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
