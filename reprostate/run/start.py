"""One start of a run, from taking the directory to letting it go."""

import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from .. import live, ranks
from ..errors import StorageError, warn
from ..observers import observers
from .arguments.options import Options
from .directory.artifacts import StepRecorder
from .directory.history import History
from .directory.layout import ABORT
from .directory.metrics import Metrics
from .directory.mirror import Mirror
from .directory.record import Record, hold
from .loop.boundary import LEAVING, Boundary
from .loop.passes import Loop
from .loop.requests import Requests
from .trackers import RunInfo, Trackers


class Start:
    """Creating it and closing it are collective. The record, the metrics and the mirror are rank 0's."""

    def __init__(self, options: Options, trackers: Trackers) -> None:
        began, mirror, record = time.monotonic(), None, None
        engine = self.engine = live.require_engine()
        team = self.team = ranks.team("run")
        self.requests, self._trackers, self._process = Requests(), trackers, os.getpid()
        with ExitStack() as held:
            held.enter_context(self.requests.listening())
            with team.together(), engine.streams.preserved():
                engine.clock.require_outside("load")
                directory = held.enter_context(hold(options.directory)) if team.rank == 0 else ""
                if directory and options.mirror:
                    for observer in observers():
                        observer.before_writing(options.mirror, "mirrors its run to")
                    mirror = Mirror(directory, options.mirror)
                    mirror.fetch_record()
                if directory:
                    record = Record(directory, options)
            directory = team.broadcast(directory)
            self.directory, self._record = Path(directory), record
            self.history = History(engine, team, directory, options, mirror, record)
            notes = self.history.resume()
            self.resumed = notes is not None
            self.metrics = Metrics(directory, trackers.log) if record else None
            self.boundary = Boundary(
                engine, team, options, self.requests, self.history, self.metrics, notes, began
            )
            self.probes = StepRecorder(self.directory, team, options.record_batches, options.trace_steps)
            title = options.name if options.progress and team.rank == 0 else None
            self.loop = Loop(engine, self.boundary, self.probes, title)
            with team.together(), engine.streams.preserved():
                if record and self.metrics:
                    id = record.begin(engine, self.boundary.step, self.resumed)
                    self.metrics.rewind((notes or {}).get("metrics", {}), self.boundary.step)
                    if mirror:
                        mirror.send_record()  # one that cannot be written to is refused now, not hours on
                    info = RunInfo(id, options.name, self.directory, record.config, self.boundary.step)
                    trackers.start(engine, info, self.metrics.since)
                if newest := self.history.newest:
                    self.history.publish(newest)  # a kill may have come between its commit and the pruning
            self._held = held.pop_all()
        self.is_open = True

    def close(self, error: BaseException | None) -> None:
        if os.getpid() != self._process:  # a forked child is unwinding its copy of the stack
            return
        with self._held:
            try:
                self.loop.leave()
                if error is None:
                    self.boundary.cross(LEAVING)
            except BaseException as late:
                error = late
                raise
            finally:
                self.is_open = False
                # After an exception the other ranks may be anywhere, so nobody waits for them.
                agreed = error is None or (isinstance(error, SystemExit) and self.boundary.status)
                with (self.team if agreed else ranks.Team()).together():
                    self._wind_up(None if agreed else error)

    def _wind_up(self, error: BaseException | None) -> None:
        boundary = self.boundary
        try:
            self.engine.wait()
        except Exception as late:
            error = late
            raise
        finally:
            ended = self._ending(error)
            if self._record and self.metrics:
                self.metrics.flush(boundary.logged_step)
                self.metrics.flush(None, forward=ended in ("finished", "stopped"))  # or it may yet grow
                self._trackers.finish(ended)
                self._record.end(ended, error, boundary.logged_step, boundary.elapsed)
        try:
            if ended != "interrupted":
                with self.engine.streams.preserved():
                    self.history.update_mirror()
        except StorageError as failure:
            if error is None:
                raise
            warn(str(failure), RuntimeWarning)
        if self._record and (boundary.status or ended == "aborted"):
            again = f"Remove {ABORT} and run" if ended == "aborted" else "Run"
            advice = f"{again} the same command to go on."
            print(f"reprostate: {ended} at step {boundary.logged_step}. {advice}", file=sys.stderr)

    def _ending(self, error: BaseException | None) -> str:
        if isinstance(error, KeyboardInterrupt):
            return "interrupted"
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            return "failed"
        return self.boundary.ended or ("left" if self.engine.clock.torn else "finished")
