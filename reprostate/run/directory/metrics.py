"""Logged values: one row a step in each stream's file, whatever kills and resumes come between."""

import contextlib
import glob
import json
import mmap
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ...errors import UsageError, warn
from ...snapshot import storage_errors, store_at
from .layout import place_aside

Row = tuple[int, dict[str, dict[str, Any]]]  # a step, and its values by stream

_FLUSH_SECONDS = 5.0
_FLUSH_ROWS = 1000
_PLAIN = frozenset({float, int, bool, str, type(None)})
_STREAM = re.compile(r"[\w-]{1,64}")


class Metrics:
    """A step's row stays open until a later step logs. An open row is part of a snapshot, not of the file.

    Tensors are copied on their device and read when rows are flushed, so logging does not wait for a GPU.
    """

    def __init__(self, directory: str, forward: Callable[[list[Row]], None]) -> None:
        self._directory, self._forward = directory, forward
        self._sizes: dict[str, int] = {}
        self._unsynced: set[str] = set()
        self._rows: list[Row] = []
        self._flushed = time.monotonic()

    def log(self, step: int, stream: str, values: dict[str, Any]) -> None:
        if not self._rows or self._rows[-1][0] != step:
            self.tick(step)
            self._rows.append((step, {}))
        self._rows[-1][1].setdefault(stream, {}).update(values)

    def tick(self, step: int) -> None:
        if time.monotonic() - self._flushed >= _FLUSH_SECONDS or len(self._rows) > _FLUSH_ROWS:
            self.flush(step)

    def flush(self, open_step: int | None, forward: bool = True) -> None:
        """Write the rows, but for that of `open_step`."""
        count = len(self._rows) - bool(self._rows and self._rows[-1][0] == open_step)
        rows = [(step, _resolved(streams)) for step, streams in self._rows[:count]]
        lines: dict[str, list[str]] = {}
        for step, streams in rows:
            for stream, values in streams.items():
                lines.setdefault(stream, []).append(json.dumps({"step": step, **values}) + "\n")
        del self._rows[:count]
        for stream, texts in lines.items():
            with storage_errors("write", self._path(stream)), open(self._path(stream), "ab") as file:
                file.write("".join(texts).encode())
                self._sizes[stream] = file.tell()
            self._unsynced.add(stream)
        if rows and forward:
            self._forward(rows)
        self._flushed = time.monotonic()

    def mark(self, open_step: int | None) -> dict[str, Any]:
        """Make the files durable, and return what `rewind` needs to come back here."""
        self.flush(open_step)
        if self._unsynced:
            with storage_errors("sync the metrics of", self._directory):
                while self._unsynced:
                    with open(self._path(self._unsynced.pop()), "ab") as file:
                        os.fsync(file.fileno())
                store_at(self._directory).sync()
        return {"sizes": dict(self._sizes), "open": [(step, _resolved(it)) for step, it in self._rows]}

    def rewind(self, mark: Mapping[str, Any], step: int) -> None:
        """Drop what was logged after the mark: those steps are about to be taken again."""
        self._rows = list(mark.get("open", []))
        sizes = mark.get("sizes", {})
        for stream in {*sizes, *streams_in(self._directory)}:
            path, size = self._path(stream), sizes.get(stream, 0)
            if not size and _begins_before(path, step):  # not the run's own, or the mark would know it
                continue
            with storage_errors("rewind", path), open(path, "a+b") as file:
                if file.tell() < size:
                    warn(f"{path!r} has lost rows that the snapshot counts on.", RuntimeWarning)
                    file.seek(0)
                    size = file.read().rfind(b"\n") + 1
                file.truncate(size)
            if size:
                self._sizes[stream] = size
            else:
                os.unlink(path)

    def since(self, step: int) -> list[Row]:
        """The written rows from this step on. The time taken grows with them, not with the files."""
        rows: dict[int, dict[str, dict[str, Any]]] = {}
        for stream in self._sizes:
            for values in _backwards(self._path(stream)):
                if values["step"] < step:
                    break
                rows.setdefault(values.pop("step"), {})[stream] = values
        return sorted(rows.items())

    def _path(self, stream: str) -> str:
        return f"{self._directory}/{_file_name(stream)}"


def _file_name(stream: str) -> str:
    return f"metrics{'.' if stream else ''}{stream}.jsonl"


def _begins_before(path: str, step: int) -> bool:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError), open(path, "rb") as file:
        return bool(json.loads(file.readline())["step"] < step)
    return False


def set_metrics_aside(directory: str) -> None:
    with storage_errors("tidy", directory):
        if names := list(map(_file_name, streams_in(directory))):
            folder = place_aside(directory, "metrics")
            for name in names:
                os.replace(f"{directory}/{name}", f"{folder}/{name}")


def streams_in(directory: str) -> list[str]:
    names = glob.glob("metrics*.jsonl", root_dir=directory)
    matches = (re.fullmatch(rf"metrics(?:\.({_STREAM.pattern}))?\.jsonl", name) for name in names)
    return [match[1] or "" for match in matches if match]


def checked(stream: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values as they are now, whatever happens to them later."""
    if stream != "" and not (isinstance(stream, str) and _STREAM.fullmatch(stream)):
        raise UsageError(f"A stream's name is up to 64 letters, digits, '_' and '-', not {stream!r}.")
    for key in values:
        if key == "step" or not isinstance(key, str):
            raise UsageError(f"A metric's name is a str other than 'step', which the run adds; not {key!r}.")
    return {key: value if type(value) in _PLAIN else _copy(key, value) for key, value in values.items()}


def _copy(key: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        if not value.is_complex() and value.layout is torch.strided and not hasattr(value, "placements"):
            return value.detach().clone()
    elif isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufU":
        return value.astype(float).tolist() if value.dtype.kind == "f" else value.tolist()
    elif value is None or isinstance(value, int | float | str):
        return value
    elif isinstance(value, list | tuple):
        return [_copy(key, item) for item in value]
    elif isinstance(value, Mapping):
        return {str(name): _copy(key, item) for name, item in value.items()}
    raise UsageError(
        f"The metric {key!r} holds a {type(value).__name__} that JSON cannot. Log real numbers, text, plain "
        "tensors, or lists and dicts of them; run.save_result takes more."
    )


def _resolved(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _resolved(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolved(item) for item in value]
    return json.loads(json.dumps(value))  # a subclass of a plain type, such as an enum


def _backwards(path: str) -> Iterator[dict[str, Any]]:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = len(data)
        while end:
            start = data.rfind(b"\n", 0, end - 1) + 1
            yield json.loads(data[start:end])
            end = start
