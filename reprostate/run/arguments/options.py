"""`Run`'s arguments, checked."""

from collections.abc import Container
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from ...errors import UsageError
from ...snapshot import Secret
from .retention import EarlyStopping, Keep, Mode, require_count


@dataclass(frozen=True)
class Options:
    directory: str | None
    config: dict[str, Any] | None
    allow_changes: list[str]
    every_steps: int | None
    every_seconds: float | None
    time_limit: float | None
    keep: Keep | None
    early_stopping: EarlyStopping | None
    mirror: str | None
    background: bool
    key: Secret | None = field(repr=False)
    link: bool
    reload: bool
    reshard: bool
    id: str | None
    name: str
    progress: bool
    variables: list[str]
    archive_source: bool
    record_batches: Container[int]
    trace_steps: Container[int]

    def __post_init__(self) -> None:
        if self.every_steps is not None:
            require_count("every_steps", self.every_steps)
        for option in ("every_seconds", "time_limit"):
            seconds = getattr(self, option)
            if seconds is not None and not (isinstance(seconds, Real) and float(seconds) > 0):
                raise UsageError(f"{option} is a number of seconds above 0, not {seconds!r}.")
        for option, kind, example in (
            ("keep", Keep | None, "rs.KeepLast(3)"),
            ("early_stopping", EarlyStopping | None, "rs.EarlyStopping(5)"),
            ("record_batches", Container, "[0, 100]"),
            ("trace_steps", Container, "range(10, 13)"),
        ):
            if not isinstance(value := getattr(self, option), kind) or isinstance(value, str):
                raise UsageError(f"{option} is something like {example}, not {value!r}.")
        if self.reload and self.background:
            raise UsageError("reload=True waits for each snapshot, so it excludes background=True.")
        modes = set(self.keep._modes()) if self.keep else set()
        if modes and self.early_stopping and self.early_stopping.mode not in modes:
            raise UsageError(
                f"{self.keep} and {self.early_stopping} disagree on which scores are better. "
                "Give both the same mode."
            )

    @property
    def mode(self) -> Mode | None:
        """Which scores are the better ones, if any option says."""
        modes = self.keep._modes() if self.keep else iter(())
        return next(modes, self.early_stopping.mode if self.early_stopping else None)
