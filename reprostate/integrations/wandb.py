"""The Weights & Biases tracker."""

from collections.abc import Sequence
from typing import Any

from ..run import RunInfo
from .extras import require


class WandB:
    """Sends logged values to the Weights & Biases run that has this run's id.

    W&B's history only grows, so a step that it holds is not sent again, and steps that it lacks are.
    Offline it cannot be asked: each start then writes a folder of its own, from the step that it resumed at.

    Args:
        **options: For `wandb.init`, such as `project` or `mode`.
    """

    def __init__(self, **options: Any) -> None:
        require("wandb")
        self._options = options

    def start(self, run: RunInfo) -> int:
        import wandb

        ours: dict[str, Any] = {
            "id": run.id,
            "name": run.name,
            "dir": str(run.directory),
            "config": run.config,
        }
        ours |= {"resume": "allow", "allow_val_change": True, "reinit": "create_new"}
        self._run = wandb.init(**ours | self._options)
        return run.step if self._run.offline or self._run.disabled else int(self._run.step)

    def log(self, rows: Sequence[tuple[int, dict[str, Any]]]) -> None:
        for step, values in rows:
            self._run.log(values, step=step, commit=True)

    def finish(self, ended: str) -> None:
        self._run.finish(exit_code=int(ended == "failed"))
