"""A split of a dataset that is the same at every start."""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch.utils.data import Dataset, Subset

from ..errors import UsageError
from ..live import current_seed
from ..seeds import Seed, as_seed, password, seed_generator

T = TypeVar("T")


def random_split(
    dataset: Dataset[T], lengths: Sequence[int | float], *, seed: Seed | None = None
) -> list[Subset[T]]:
    """Split a dataset at random: alike at every start and on every rank, and moving no stream.

    By default the split follows the State's seed. Give `seed` to hold out the same samples in
    runs with different seeds.

    Args:
        dataset: Anything with a length and indices.
        lengths: Counts that add up to the dataset's length, or fractions that add up to 1.
        seed: Takes the place of the State's seed.
    """
    seed = current_seed() if seed is None else as_seed(seed)
    if seed is None:
        raise UsageError("random_split has no seed: create rs.State(seed) first, or pass seed=.")
    size = len(dataset)  # type: ignore[arg-type]
    if any(length < 0 for length in lengths) or not (sum(lengths) == size or math.isclose(sum(lengths), 1)):
        raise UsageError(
            f"random_split needs counts that add up to {size}, or fractions that add up to 1, "
            f"not {list(lengths)}."
        )
    generator = torch.Generator()
    seed_generator(generator, password(seed, "Split"), "torch.random")
    with torch.device("cpu"):
        return torch.utils.data.random_split(dataset, lengths, generator)
