"""Signals that lead to a checkpoint, which Lightning would write in mid-batch or in mid-validation."""

import signal
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ... import ranks
from ...internals.lightning import handles, requeue_signal


class HeldSignals:
    """Keeps them from Lightning until `deliver`. Lightning restores the script's handlers after the fit."""

    def __init__(self, trainer: Trainer) -> None:
        saves = any(
            isinstance(it, OnExceptionCheckpoint) or getattr(it, "save_on_exception", False)
            for it in trainer.checkpoint_callbacks
        )
        numbers = requeue_signal(trainer), signal.SIGTERM if saves else None
        self._caught: set[int] = set()
        self._handlers: dict[int, Any] = {
            number: signal.signal(number, lambda caught, _: self._caught.add(caught))
            for number in numbers
            if number and handles(number)
        }

    def deliver(self) -> None:
        """Collective, since a signal reaches each rank at another time and the save needs them all."""
        if not self._handlers:
            return
        agreed = ranks.team("state").maximum([number in self._caught for number in self._handlers])
        for (number, handler), is_due in zip(self._handlers.items(), agreed, strict=True):
            if is_due:
                self._caught.discard(number)
                handler(number, None)
                if number == signal.SIGTERM:
                    raise SIGTERMException  # Lightning would first train another batch
