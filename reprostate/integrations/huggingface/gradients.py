"""Tell pending gradients, which a checkpoint needs, from spent ones, which are as large as the model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim import Optimizer


class SpentGradients:
    """Gradients are spent after an update, if the script cleared them after the update before."""

    def __init__(self) -> None:
        self.optimizers: list[Optimizer] = []
        self.cleared: list[bool] = []  # for each optimizer
        self._updated: set[int] = set()  # the optimizers that have seen no backward pass since their step

    def watch(self, optimizer: Optimizer) -> None:
        if optimizer not in self.optimizers:
            index = len(self.optimizers)
            self.optimizers.append(optimizer)
            self.cleared.append(False)
            optimizer.register_step_post_hook(lambda *_: self._updated.add(index))

    def before_backward(self) -> None:
        while self._updated:
            index = self._updated.pop()
            self.cleared[index] = all(it.grad is None for it in self._parameters(index))

    @contextmanager
    def hidden(self) -> Iterator[None]:
        spent = [(it, it.grad) for i in self._updated if self.cleared[i] for it in self._parameters(i)]
        for parameter, _ in spent:
            parameter.grad = None
        try:
            yield
        finally:
            for parameter, gradient in spent:
                parameter.grad = gradient

    def _parameters(self, index: int) -> Iterator[torch.Tensor]:
        return (it for group in self.optimizers[index].param_groups for it in group["params"])
