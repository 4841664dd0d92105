"""What every part of a run works with, and the one value that says how far the run has come."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..engine import Engine
from ..ranks import Team
from .arguments.options import RunOptions


class Progress(NamedTuple):
    """The steps and intervals that are done. A later point of the run compares as greater."""

    steps: int
    intervals: int

    @property
    def step(self) -> int:
        """The number that people are shown. A program that takes no steps counts its intervals."""
        return self.steps or self.intervals


class RunContext(NamedTuple):
    engine: Engine
    team: Team
    options: RunOptions
    directory: str

    @property
    def progress(self) -> Progress:
        clock = self.engine.clock
        return Progress(clock.steps_done, clock.intervals_done)

    @contextmanager
    def housekeeping(self) -> Iterator[None]:
        """One rank's error is raised on all, and what an object store's client draws is undone."""
        with self.team.together(), self.engine.streams.preserved():
            yield
