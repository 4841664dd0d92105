"""The TensorBoard tracker."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..run import RunInfo
from ..run.trackers import numbers_in
from ..snapshot import PathLike, is_url, normalise
from .extras import require


class TensorBoard:
    """Writes logged numbers as TensorBoard scalars. Other values are left out.

    Each start tells TensorBoard to drop the steps from the one that it resumed at, and writes them again.
    A folder that holds no events yet is given the run's whole history.

    Args:
        directory: A local folder for this run's events. By default `tensorboard/` in the run directory.
    """

    def __init__(self, directory: PathLike | None = None) -> None:
        require("tensorboard")
        if directory is not None and is_url(normalise(directory)):
            raise UsageError(f"TensorBoard events go to a local folder, not to {directory!r}.")
        self._directory = None if directory is None else Path(normalise(directory))

    def start(self, run: RunInfo) -> int:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = self._directory or run.directory / "tensorboard"
        folder.mkdir(parents=True, exist_ok=True)
        earlier = len(list(folder.glob("events.out.tfevents.*")))
        # Files are read in the order of their names, and two starts may fall in one second.
        path = folder / f"events.out.tfevents.{int(time.time()):010}.{earlier:06}"
        self._event, self._writer = Event, RecordWriter(path.open("xb"))
        first = run.step if earlier else 0
        self._write(file_version="brain.Event:2")
        self._write(step=first, session_log=SessionLog(status=SessionLog.START))
        self._writer.flush()
        return first

    def log(self, rows: Sequence[tuple[int, dict[str, Any]]]) -> None:
        for step, values in rows:
            scalars = [{"tag": key, "simple_value": value} for key, value in numbers_in(values).items()]
            self._write(step=step, summary={"value": scalars})
        self._writer.flush()

    def finish(self, ended: str) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())
