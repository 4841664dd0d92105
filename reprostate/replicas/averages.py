"""The mean of one value from each replica, such as its loss."""

from collections.abc import Iterable
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np
import torch

from ..errors import UsageError
from .exchange import Exchange
from .order import PairwiseSum


def average(exchange: Exchange, replicas: int, values: Iterable[Any]) -> Any:
    """In float64 on the host, so that a pass may give a number where another gives a tensor. Collective."""
    own = list(values) if isinstance(values, Iterable) and getattr(values, "ndim", None) != 0 else []
    fits = len(own) == len(exchange.share) and all(map(_is_real, own))
    terms = exchange.in_order([_pack(value) for value in own] if fits else [None])
    if None in terms or len({tuple(shape) for _, _, shape, _ in terms}) > 1:
        raise UsageError(
            "state.average takes a list with one value from each pass of state.accumulate: real numbers, or "
            f"tensors of one shape. This rank makes {len(exchange.share)} passes, and gave {values!r:.80}."
        )
    total = PairwiseSum[torch.Tensor](replicas, torch.add)
    for replica, (_, _, shape, data) in enumerate(terms):
        total.push(range(replica, replica + 1), torch.from_numpy(np.frombuffer(data).reshape(shape).copy()))
    mean = total.sums[0] / replicas
    tensors = [(getattr(torch, dtype), device) for dtype, device, _, _ in terms if dtype]
    if not tensors:
        return mean.item()
    dtypes = (dtype for dtype, _ in tensors if dtype.is_floating_point)
    return mean.to(tensors[0][1], reduce(torch.promote_types, dtypes, torch.float32))


def _is_real(value: Any) -> bool:
    return not value.is_complex() if isinstance(value, torch.Tensor) else isinstance(value, Real)


def _pack(value: Any) -> list[Any]:
    if not isinstance(value, torch.Tensor):
        return [None, None, [], np.float64(value).tobytes()]
    data = value.detach().to("cpu", torch.float64).numpy().tobytes()
    return [str(value.dtype).removeprefix("torch."), value.device.type, list(value.shape), data]
