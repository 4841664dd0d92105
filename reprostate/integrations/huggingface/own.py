"""What the script's own code keeps in callbacks, and in its subclass of the `Trainer`."""

import inspect
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from typing import Any

from torch import nn
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from ...frameworks import Roster, unused_name

_CLOCKS = (time.time, time.monotonic, time.perf_counter)
_YEAR = 365 * 24 * 3600


class OwnState:
    """Registered as "trainer". Like the attributes of a module, these may lead to a tokenizer or a writer."""

    def __init__(self, trainer: Any, roster: Roster) -> None:
        self._trainer, self._roster, self._holder = trainer, roster, nn.Module()
        self.callbacks: dict[str, TrainerCallback] = {}  # by class, so that a new one displaces none
        for it in trainer.callback_handler.callbacks:
            if isinstance(it, ExportableState) or not _is_stock(type(it)):  # the others only report
                self.callbacks[unused_name(type(it).__name__, self.callbacks)] = it
        self._fixed = vars(self._holder) | {"callbacks": self.callbacks}
        self._readings: list[tuple[TrainerCallback, str, Any]] = []
        self.before_dump()
        roster.add("trainer", self._holder)

    @contextmanager
    def beginning(self) -> Iterator[None]:
        """Around `on_train_begin`, which sees loaded weights after a resume, so what it makes is saved."""
        earliest = [clock() for clock in _CLOCKS]
        yield
        parts = set(self._trainer.model_wrapped.modules())
        for owner, callback in self.callbacks.items():
            for name, value in vars(callback).items():
                if isinstance(value, nn.Module) and value not in parts:  # a teacher, or an average
                    self._roster.add(f"{owner}_{name}", value)
                elif _is_time_since(earliest, value):
                    self._readings.append((callback, name, value))

    def before_dump(self) -> None:
        self._holder.__dict__ = self._fixed | self._attributes()

    def after_load(self) -> None:
        for name in self._attributes():
            delattr(self._trainer, name)
        vars(self._trainer).update({k: v for k, v in vars(self._holder).items() if k not in self._fixed})
        for callback, name, value in self._readings:  # a time limit counts from this start
            setattr(callback, name, value)

    def _attributes(self) -> dict[str, Any]:
        stock = _stock_names(self._trainer.__class__)
        return {k: v for k, v in vars(self._trainer).items() if k not in stock and k not in self._fixed}


def _is_stock(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("transformers", "reprostate")


@cache
def _stock_names(cls: type) -> frozenset[str]:
    """The `Trainer` sets many attributes only as it trains, so its source is the one list of them."""
    sources = (inspect.getsource(sys.modules[it.__module__]) for it in cls.__mro__ if _is_stock(it))
    return frozenset(re.findall(r"\bself\.(\w+)", "\n".join(sources))) - {"compute_loss_func"}


def _is_time_since(earliest: list[float], value: object) -> bool:
    """Whether it was read from a clock since then, or is a deadline."""
    if isinstance(value, float):
        is_reading = any(first <= value <= clock() for first, clock in zip(earliest, _CLOCKS, strict=True))
        return is_reading or 0 <= value - earliest[0] < _YEAR
    return isinstance(value, datetime)
