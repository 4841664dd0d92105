"""The losses that the `Trainer` logs. It keeps their sums privately, and starts them anew at a resume."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from ...errors import warn


@dataclass
class LossSums:
    """The `Trainer`'s own arithmetic, operation for operation, in a form that is saved."""

    window: torch.Tensor  # this process's sum since the last log
    logged_at: int = 0
    total: float = 0.0  # of the windows that were logged
    since: int = 0  # the step at which `total` began

    def add(self, loss: torch.Tensor, step: int, filtered: bool) -> None:
        if filtered and not math.isfinite(loss):
            loss = self.window / (1 + step - self.logged_at)
        self.window += loss

    def close_window(self, logs: dict[str, Any], step: int, mean_sum: float, resumed_at: int) -> None:
        """`mean_sum` is the mean of `window` over the processes."""
        loss = mean_sum / (step - self.logged_at)
        if self.logged_at < resumed_at:
            logs["loss"] = loss
        elif not math.isclose(loss, logs["loss"], rel_tol=1e-6) and not math.isnan(loss):
            warn(
                "The logged loss is not the one that reached ExactMixin.training_step, so the first one "
                "after a resume will be wrong. Let the class that overrides training_step extend "
                "transformers.Trainer, and put the mixin in front of it:\n"
                "  class ExactTrainer(ExactMixin, YourTrainer): ..."
            )
        self.window.zero_()
        self.total, self.logged_at = self.total + mean_sum, step

    def mean(self, step: int) -> float:
        return (self.total + self.window.item()) / max(step - self.since, 0.001)
