"""The layout of the state of torch's CPU generator, which is a Mersenne Twister."""

import numpy as np
import torch
from numpy.typing import NDArray

WORDS = 624  # of 32 bits, in any Mersenne Twister


def seed_and_words(state: torch.Tensor) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """Views into what `get_state` gave: of the one number that `initial_seed` reports, and of the words."""
    fields = state.numpy().view(np.uint64)
    return fields[:1], fields[3 : 3 + WORDS]
