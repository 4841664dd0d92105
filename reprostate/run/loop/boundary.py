"""What happens between two steps: the ranks vote, a snapshot may be written, and the run may end."""

import os
import signal
import time
from typing import Any

from ...engine import Engine
from ...errors import warn
from ...ranks import Team
from ..arguments.options import Options
from ..directory.history import History
from ..directory.layout import ABORT
from ..directory.metrics import Metrics
from .requests import Requests, Verdict

TIME_LIMIT_STATUS = 75  # EX_TEMPFAIL: try again

# Where a rank may be when it votes.
BEFORE_LOOP, AFTER_STEP, OUTSIDE_LOOP, LEAVING = range(4)


class Boundary:
    """`notes` are those of the snapshot that was loaded. `metrics` is None on ranks above 0."""

    def __init__(
        self,
        engine: Engine,
        team: Team,
        options: Options,
        requests: Requests,
        history: History,
        metrics: Metrics | None,
        notes: dict[str, Any] | None,
        began: float,
    ) -> None:
        self._engine, self._team, self._options = engine, team, options
        self._requests, self._history, self._metrics = requests, history, metrics
        self._abort = f"{history.directory}/{ABORT}" if team.rank == 0 else None
        self._began, self._dumped_at = began, time.monotonic()
        self._first = self._dumped = self._counts()
        self._has_snapshot = notes is not None
        self._earlier: float = (notes or {}).get("elapsed", 0.0)
        self._best, self._waited = (notes or {}).get("patience", (None, 0))
        self._stopped = bool(history.newest and history.newest.stopped)
        self._reached = self.step  # by the last pass
        self.in_pass = False
        self.step_seconds = 0.0
        self._iterates = False
        # A stopped script that iterates comes to its loop once more, so that the code after it is replayed.
        self.ended = "stopped" if self._stopped and not (notes or {}).get("iterates", True) else None
        self.status = 0  # what the process must exit with

    @property
    def elapsed(self) -> float:
        return self._earlier + time.monotonic() - self._began

    @property
    def step(self) -> int:
        """A program that takes no steps counts its intervals."""
        return self._engine.clock.steps_done or self._engine.clock.intervals_done

    @property
    def logged_step(self) -> int:
        """Loading the best snapshot after the loop takes the step back, but not the log."""
        return self.step if self.in_pass else max(self.step, self._reached)

    @property
    def is_between_steps(self) -> bool:
        return not (self.in_pass or self._engine.clock.inside)

    @property
    def is_dumped(self) -> bool:
        return self._has_snapshot and self._dumped == self._counts()

    def cross(self, place: int, *, last: bool = False, due: bool = False) -> bool:
        """Act on all that was asked for, and return whether any rank's loop is out of items. Collective.

        Raises:
            SystemExit: On a signal or the time limit, once the snapshot has been begun.
        """
        now, options, counts = time.monotonic(), self._options, self._counts()
        self._iterates |= place == BEFORE_LOOP
        if place == AFTER_STEP:
            before, self._reached = self._reached, self.step
            if every := options.every_steps:  # an Experiment's interval may pass over a multiple
                due |= self._reached // every > before // every
            if options.every_seconds:
                due |= now - self._dumped_at >= options.every_seconds
        due |= place == LEAVING and counts > self._dumped  # steps of the script's own
        going_on = place in (BEFORE_LOOP, AFTER_STEP) and not last
        abort = bool(going_on and self._abort and os.access(self._abort, os.F_OK))
        limit = options.time_limit if going_on and counts != self._first else None
        timeout = bool(limit and now + self.step_seconds - self._began >= limit)
        verdict = self._requests.vote(self._team, 4 * counts[0] + place, abort, timeout, due, last)
        if any(verdict) or self._stopped:
            self._act(verdict, place)
        if self.status:
            raise SystemExit(self.status)
        if self._metrics:
            self._metrics.tick(self.logged_step)
        return bool(verdict.last)

    def catch_up(self) -> None:
        """Act on what the script did since the last crossing, before it is told where the run stands."""
        if not self.is_between_steps:
            return
        if self.step > self._reached:  # in a loop of the script's own
            self.cross(AFTER_STEP)
        elif self._team.size > 1 and self._iterates:  # any rank may have given a score after the loop
            self.cross(OUTSIDE_LOOP)

    def _act(self, verdict: Verdict, place: int) -> None:
        score = self._requests.take_score(self._team) if verdict.scored else None
        if self.ended == "aborted":  # the code that follows the loop is running out of turn
            verdict, score = verdict._replace(save=0, stop=0), None
        stop = bool(verdict.stop)
        if score is not None and not self.ended and (rule := self._options.early_stopping):
            self._best, self._waited = rule._after(score, self._best, self._waited)
            stop |= self._waited >= rule.patience
        self._stopped |= stop
        if self._engine.clock.torn:
            if verdict.save or stop:
                warn(
                    "A step was left by break or an exception, so run.save() and run.stop() cannot write a "
                    "snapshot. Call run.stop() and let the pass end.",
                    RuntimeWarning,
                )
        elif self.is_dumped or (place == LEAVING and self._counts() < self._dumped):  # the best was loaded
            if stop or score is not None:
                self._relabel(score)
        elif (
            verdict.save or stop or (any(verdict) and (place == AFTER_STEP or self._counts() > self._dumped))
        ):
            self._dump(score)
        if verdict.signal:
            self.ended, self.status = signal.Signals(verdict.signal).name, 128 + verdict.signal
        elif self._stopped or verdict.abort:
            self.ended = self.ended or ("stopped" if self._stopped else "aborted")
        elif verdict.timeout and not verdict.last and not self.ended:
            self.ended, self.status = "time limit", TIME_LIMIT_STATUS

    def _dump(self, score: float | None) -> None:
        with self._team.together():
            self._engine.wait()
            mark = self._metrics.mark(self.step) if self._metrics else None
        notes = {"score": score, "stopped": self._stopped, "patience": (self._best, self._waited)}
        notes["iterates"] = self._iterates
        notes |= self._team.broadcast({"elapsed": self.elapsed, "metrics": mark} if self._metrics else None)
        with self._team.together():  # the dump fails on all ranks alike, but the pruning is rank 0's
            self._history.write(notes)
        self._has_snapshot, self._dumped, self._dumped_at = True, self._counts(), time.monotonic()

    def _relabel(self, score: float | None) -> None:
        """The code after a loop has scored or stopped the step that was dumped at the loop's end.

        A second dump would hold half of that code, and a resume would run that half twice.
        """
        with self._team.together():
            self._engine.wait()
            if entry := self._history.newest:
                score = entry.score if score is None else score
                with self._engine.streams.preserved():
                    self._history.publish(entry._replace(score=score, stopped=self._stopped))

    def _counts(self) -> tuple[int, int]:
        return self._engine.clock.steps_done, self._engine.clock.intervals_done
