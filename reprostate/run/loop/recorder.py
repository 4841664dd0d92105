"""Keeps the input batches and the profiler traces of chosen steps."""

from pathlib import Path
from typing import Any

import torch

from ...observers import observers
from ..context import RunContext
from ..directory.results import rank_suffix, save_result


class StepRecorder:
    """Traced steps in a row share one trace."""

    def __init__(self, context: RunContext) -> None:
        self._directory, self._options = Path(context.directory), context.options
        self._engine = context.engine
        self._trace: tuple[int, torch.profiler.profile] | None = None

    def before(self, step: int) -> None:
        if step in self._options.trace_steps and self._trace is None:
            profiler = torch.profiler.profile(record_shapes=True)
            profiler.start()
            self._trace = step, profiler

    def received(self, step: int, batch: Any) -> None:
        for observer in observers():
            observer.received(self._engine, batch)
        if step in self._options.record_batches:
            save_result(self._directory / "batches", "batch", step, batch)

    def after(self, step: int) -> None:
        if self._trace and step + 1 not in self._options.trace_steps:
            self.close()

    def close(self) -> None:
        if self._trace:
            (first, profiler), self._trace = self._trace, None
            profiler.stop()
            (self._directory / "traces").mkdir(exist_ok=True)
            profiler.export_chrome_trace(f"{self._directory}/traces/trace-{first:08}{rank_suffix()}.json")
