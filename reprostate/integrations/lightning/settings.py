"""The Trainer's settings that a callback may change in mid-run. Lightning's checkpoints hold none of them."""

from enum import Enum
from functools import reduce
from typing import Any

from lightning.pytorch import Trainer

_GIVEN = (
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "log_every_n_steps"),
    *("check_val_every_n_epoch", "val_check_interval", "limit_train_batches", "limit_val_batches"),
)
_LIMITS = (
    *("fit_loop.min_epochs", "fit_loop.max_epochs"),
    *("fit_loop.epoch_loop.min_steps", "fit_loop.epoch_loop.max_steps"),
)
_DERIVED = ("val_check_batch", "fit_loop.max_batches")  # from the others and the training loader


class Settings:
    """Only changes are saved, so a script may still raise a limit between two starts."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._scripts = {path: self._get(path) for path in _GIVEN + _LIMITS}

    def note_derived(self) -> None:
        self._scripts |= {path: self._get(path) for path in _DERIVED}

    def changes(self) -> dict[str, tuple[Any, Any]]:
        """The script's value and the present one."""
        pairs = {path: (first, self._get(path)) for path, first in self._scripts.items()}
        return {path: pair for path, pair in pairs.items() if pair[0] != pair[1]}

    def restore_limits(self, changes: dict[str, tuple[Any, Any]]) -> None:
        """Due before Lightning decides whether anything is left to do. A script's new limit prevails."""
        for path in _LIMITS:
            if path in changes and changes[path][0] == self._scripts[path]:
                self._set(path, changes[path][1])

    def restore(self, changes: dict[str, tuple[Any, Any]]) -> None:
        for path in _GIVEN + _DERIVED:
            self._set(path, changes[path][1] if path in changes else self._scripts[path])

    def _get(self, path: str) -> Any:
        """As a plain value, which `weights_only` opens."""
        value = getattr(*self._place(path))
        return value.value if isinstance(value, Enum) else value.item() if hasattr(value, "item") else value

    def _set(self, path: str, value: Any) -> None:
        if value != self._get(path):
            setattr(*self._place(path), value)

    def _place(self, path: str) -> tuple[object, str]:
        *owners, name = path.split(".")
        return reduce(getattr, owners, self._trainer), name
