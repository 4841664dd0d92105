import pytest
import torch

from reprostate.internals.composites import coo_parts, empty_per_channel, empty_per_tensor

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|invariant checks):UserWarning")


def test_the_parts_of_an_uncoalesced_tensor_keep_their_order_and_repeats():
    indices, values = coo_parts(torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 3.0], (3,)))
    assert (indices.tolist(), values.tolist()) == ([[2, 0, 2]], [1, 2, 3])


def test_an_empty_quantized_tensor_takes_its_integers_from_its_storage():
    whole = empty_per_tensor((2, 1), torch.quint8, 0.5, 1)
    channels = empty_per_channel((2, 1), torch.quint8, torch.tensor([0.5, 2.0]), torch.tensor([1, 3]), 0)
    for tensor in (whole, channels):
        tensor.untyped_storage().fill_(5)
    assert (whole.dequantize().tolist(), channels.dequantize().tolist()) == ([[2], [2]], [[2], [4]])
