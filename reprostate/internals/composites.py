"""The dense parts of sparse and quantized tensors."""

import torch


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values as they are. The public methods demand a coalesced tensor."""
    return tensor._indices(), tensor._values()


def empty_per_tensor(
    shape: tuple[int, ...], dtype: torch.dtype, scale: float, zero_point: int
) -> torch.Tensor:
    """A quantized CPU tensor whose integers are still to be written. Quantizing floats would round them."""
    return torch._empty_affine_quantized(shape, scale=scale, zero_point=zero_point, dtype=dtype, device="cpu")


def empty_per_channel(
    shape: tuple[int, ...], dtype: torch.dtype, scales: torch.Tensor, zero_points: torch.Tensor, axis: int
) -> torch.Tensor:
    return torch._empty_per_channel_affine_quantized(
        shape, scales=scales, zero_points=zero_points, axis=axis, dtype=dtype, device="cpu"
    )
