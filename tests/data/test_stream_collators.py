import datasets
import pytest
import torch

import reprostate as rs


class LateCollator:
    def __init__(self):
        self.generator = None

    def __call__(self, samples):
        self.generator = self.generator or torch.Generator().manual_seed(3)
        return torch.rand((), generator=self.generator)


def test_a_resumed_stream_warns_of_a_generator_that_its_collator_makes_on_first_use():
    def loader(name):
        stream = datasets.Dataset.from_dict({"x": range(8)}).to_iterable_dataset(2)
        return state.register(name, rs.DataLoader(stream, 2, collate_fn=LateCollator()), replace=True)

    state = rs.State(7)
    first = loader("train")
    list(first)  # a resume in the first pass replays the stream, and is exact
    next(iter(first))
    place, second = first.state_dict(), loader("train")
    second.load_state_dict(place)
    with pytest.warns(rs.InexactResumeWarning, match="collate_fn.generator is made on first use"):
        next(iter(second))
