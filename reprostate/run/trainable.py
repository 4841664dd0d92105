"""`Trainable`: a module with what trains it."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..capture import is_optimizer
from ..ema import EMA
from ..errors import UsageError
from ..state import State


class Trainable:
    """Registers a module as `name`, and its parts as `name.optimizer`, `name.scheduler` and `name.ema`.

    ```python
    import torch
    import reprostate as rs

    rs.State(seed=7)
    critic = rs.Trainable("critic", torch.nn.Linear(4, 1), torch.optim.Adam, ema=0.999)
    critic.step(critic(torch.randn(8, 4)).mean())
    ```

    Args:
        name: The module's name in the `State`.
        module: On its final device, and already wrapped or compiled.
        optimizer: An optimizer, or a function that makes one from the parameters.
        scheduler: A scheduler, or a function that makes one from the optimizer.
        ema: An `EMA`, or the decay for one.

    Attributes:
        module: As given. `optimizer`, `scheduler` and `ema` are the objects, or None.
    """

    def __init__(
        self,
        name: str,
        module: nn.Module,
        optimizer: Optimizer | Callable[..., Optimizer] | None = None,
        scheduler: Any = None,
        ema: EMA | float | None = None,
    ) -> None:
        state = State()
        if not isinstance(module, nn.Module):
            raise UsageError(f"A Trainable takes a name and then a module, not a {type(module).__name__}.")
        self.name, self.module = name, module
        self.optimizer: Any = optimizer(module.parameters()) if callable(optimizer) else optimizer
        if not is_optimizer(self.optimizer) and (optimizer is not None or scheduler is not None):
            raise UsageError(f"{name!r} needs an optimizer or a function that makes one, not {optimizer!r}.")
        self.scheduler: Any = scheduler(self.optimizer) if callable(scheduler) else scheduler
        if not (ema is None or isinstance(ema, EMA | Real)):
            raise UsageError(f"ema is an rs.EMA or its decay, not {ema!r}.")
        self.ema = ema if ema is None or isinstance(ema, EMA) else EMA(module, ema)
        state.register(name, module)
        for part in ("optimizer", "scheduler", "ema"):
            if getattr(self, part) is not None:
                state.register(f"{name}.{part}", getattr(self, part))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The module's forward pass."""
        return self.module(*args, **kwargs)

    def step(self, loss: torch.Tensor | None = None) -> None:
        """Step the optimizer, the scheduler and the EMA, and clear the gradients.

        With a loss, the gradients are that loss's alone. Without, they are those gathered so far, so
        you can accumulate or clip first. A `ReduceLROnPlateau` is left for you to step with its score.
        """
        if self.optimizer is None:
            raise UsageError(f"The Trainable {self.name!r} has no optimizer to step.")
        if loss is not None:
            self.optimizer.zero_grad()  # another Trainable's loss may have passed through this module
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()
        if self.ema is not None:
            self.ema.update()
