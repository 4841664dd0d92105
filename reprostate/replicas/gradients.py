"""Each pass's gradients by themselves, and their mean over the replicas."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..errors import UsageError
from ..internals.tensors import add_all
from .exchange import Exchange
from .order import PairwiseSum

Term = list[Tensor | None]  # a gradient for each parameter, or None where it got none


class Gradients:
    """For one call. What `grad` held before is set aside, so that each pass starts from none."""

    def __init__(self, parameters: Mapping[str, Tensor], replicas: int) -> None:
        self._paths, self._parameters = list(parameters), list(parameters.values())
        self._total = PairwiseSum(replicas, _add)
        self._earlier = self._take()

    def collect(self, replica: int) -> None:
        term = self._take()
        held = {it.data_ptr() for sums in self._total.sums for it in sums if it is not None}
        for index, (parameter, gradient) in enumerate(zip(self._parameters, term, strict=True)):
            if gradient is None:
                continue
            if gradient.layout is not torch.strided:
                raise UsageError(
                    f"{self._paths[index]} has a sparse gradient, which replicas= cannot sum in a fixed "
                    "order. Build its layer with sparse=False."
                )
            # It will be added to in place, so it must not share its memory with another.
            if gradient.data_ptr() in held or not _is_like_new(gradient, parameter):
                gradient = torch.empty_like(parameter, dtype=gradient.dtype).copy_(gradient)
            term[index] = gradient.detach() if gradient.requires_grad else gradient
            held.add(gradient.data_ptr())
        self._total.push(range(replica, replica + 1), term)

    def present(self) -> list[int]:
        """For each parameter, whether a pass of this rank gave it a gradient."""
        return [any(term[i] is not None for term in self._total.sums) for i in range(len(self._parameters))]

    def finish(self, exchange: Exchange, present: Sequence[int]) -> None:
        """Add the mean to what `grad` held. One that no replica has stays None, so optimizers skip it."""
        indices = [index for index, is_present in enumerate(present) if is_present]
        terms = [[term[index] for term in self._total.sums] for index in indices]
        means: Term = [None] * len(present)
        for index, sums in zip(indices, terms, strict=True):
            own = next((it for it in sums if it is not None), None)
            means[index] = _new_gradient(self._parameters[index]) if own is None else own
        exchange.mean(terms, [mean for mean in means if mean is not None])
        _add(self._earlier, means)

    def put_back(self) -> None:
        for parameter, gradient in zip(self._parameters, self._earlier, strict=True):
            parameter.grad = gradient

    def _take(self) -> Term:
        term = [parameter.grad for parameter in self._parameters]
        for parameter in self._parameters:
            parameter.grad = None
        return term


def _add(left: Term, right: Term) -> Term:
    sums, addends = [], []
    for index, (one, other) in enumerate(zip(left, right, strict=True)):
        if one is None:
            left[index] = other
        elif other is not None:
            sums.append(one)
            addends.append(other)
    add_all(sums, addends)
    return left


def _is_like_new(gradient: Tensor, parameter: Tensor) -> bool:
    """A rank whose passes gave none gets a new one, and strides and alignment can change later bits."""
    return (
        gradient.stride() == parameter.stride() and not gradient.storage_offset() and not gradient.is_conj()
    )


def _new_gradient(parameter: Tensor) -> Tensor:
    dtype = getattr(parameter, "grad_dtype", None)  # which releases before 2.10 lack
    return torch.empty_like(parameter, dtype=dtype)
