import datasets
import pytest
import torch

import reprostate as rs
from tests.resuming import bits


class LateCollator:
    """It makes its generator on first use, as transformers' masking collator does."""

    def __init__(self):
        self.generator = None

    def __call__(self, samples):
        self.generator = self.generator or torch.Generator().manual_seed(3)
        return torch.rand((), generator=self.generator) + torch.rand(())


class Consuming(LateCollator):
    def __call__(self, samples):
        return super().__call__(samples) + samples.pop()["x"]


class Later(LateCollator):
    def __call__(self, samples):
        return super().__call__(samples) if samples[0]["x"] else 0


def loader(collator, **options):
    stream = datasets.Dataset.from_dict({"x": range(8)}).to_iterable_dataset(2)
    return rs.State().register(
        "train", rs.DataLoader(stream, 2, collate_fn=collator(), **options), replace=True
    )


def straight_and_resumed(collator, stop, **options):
    rs.State(7)
    first = loader(collator, **options)
    batches = first.forever()
    for _ in range(stop):
        next(batches)
    place, expected = first.state_dict(), [next(batches) for _ in range(5)]
    second = loader(collator, **options)
    second.load_state_dict(place)
    batches = second.forever()
    return bits(expected), bits([next(batches) for _ in range(5)])


@pytest.mark.parametrize("stop", [1, 4, 5])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}])
def test_a_stream_resumes_with_a_generator_that_its_collator_makes_on_first_use(stop, options):
    expected, resumed = straight_and_resumed(LateCollator, stop, **options)
    assert resumed == expected


@pytest.mark.parametrize("collator", [Consuming, Later])
def test_it_warns_where_the_batch_cannot_be_collated_again(collator):
    with pytest.warns(rs.InexactResumeWarning, match="collate_fn.generator is made on first use"):
        straight_and_resumed(collator, 5)
