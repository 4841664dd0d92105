"""Run a script several ways, compare the runs, and explain a difference. This side never imports torch."""

from collections.abc import Callable, Sequence

from .judging.questions import examine
from .launching.launcher import Launcher, command_starter
from .report import EXIT_STATUS, Report

__all__ = ["EXIT_STATUS", "Launcher", "Report", "examine", "verify_command"]


def verify_command(
    command: Sequence[str], steps: int | None, timeout: float, tell: Callable[[str], object]
) -> Report:
    """`tell` hears what each launch is for."""
    if not any("{dir}" in word for word in command):
        reason = "the command has no {dir}, so it was not run; put {dir} where the run's directory goes"
        return Report("inconclusive", reason)
    with Launcher(command_starter(command), timeout, tell) as launcher:
        return examine(launcher, steps)
