"""Files that a run leaves for people: results, input batches and profiler traces."""

import io
import json
import os
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from ...errors import UsageError
from ...ranks import Team
from ..arguments.config import as_config
from .layout import write_bytes


def save_result(folder: Path, name: str, step: int, value: Any, suffix: str = "") -> Path:
    """`suffix` tells the ranks' files apart."""
    if not isinstance(name, str) or not name.strip(".") or "/" in name or "\0" in name:
        raise UsageError(f"A result's name is a file name with no folder in it, not {name!r}.")
    stem, extension = os.path.splitext(name)
    if not extension[1:2].isalpha():  # as in "lr0.1"
        stem, extension = name, ""
    data, extension = _encode(value, extension)
    path = folder / f"{stem}-{step:08}{suffix}{extension}"
    write_bytes(str(folder), path.name, data)
    return path


def _encode(value: Any, extension: str) -> tuple[bytes, str]:
    if isinstance(value, bytes):
        return value, extension or ".bin"
    if isinstance(value, str):
        return value.encode(), extension or ".txt"
    if hasattr(value, "savefig") or hasattr(value, "getpixel"):  # a Matplotlib figure, or a Pillow image
        buffer, kind = io.BytesIO(), extension[1:].lower().replace("jpg", "jpeg") or "png"
        (value.savefig if hasattr(value, "savefig") else value.save)(buffer, format=kind)
        return buffer.getvalue(), extension or ".png"
    leaves = dict(_leaves(value, ""))
    tensors = {key: _tensor(leaf) for key, leaf in leaves.items() if _is_array(leaf)}
    if not tensors or extension == ".json":
        data, own = json.dumps(as_config({"": value})[""]).encode(), ".json"
    else:
        rest = as_config({key: leaf for key, leaf in leaves.items() if key not in tensors})
        metadata = {key: json.dumps(leaf) for key, leaf in rest.items()}
        data, own = safetensors.torch.save(tensors, metadata), ".safetensors"
    if extension not in ("", own):
        raise UsageError(
            f"A {type(value).__name__} is saved as {own}, not as {extension}. Drop the extension, or give "
            "bytes, text, a Pillow image or a Matplotlib figure."
        )
    return data, own


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{key}.{name}" if key else str(name))
    else:
        yield key or "value", value


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def _tensor(value: Any) -> torch.Tensor:
    tensor = value.detach().to_dense() if isinstance(value, torch.Tensor) else torch.from_numpy(value.copy())
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


class StepRecorder:
    """Records the batches of some steps and traces others. Steps in a row share one trace."""

    def __init__(self, directory: Path, team: Team, batches: Container[int], traced: Container[int]) -> None:
        self._directory, self._batches, self._traced = directory, batches, traced
        self.suffix = f"-rank{team.rank}" if team.size > 1 else ""
        self._trace: tuple[int, torch.profiler.profile] | None = None

    def before(self, step: int) -> None:
        if step in self._traced and self._trace is None:
            profiler = torch.profiler.profile(record_shapes=True)
            profiler.start()
            self._trace = step, profiler

    def received(self, step: int, batch: Any) -> None:
        if step in self._batches:
            save_result(self._directory / "batches", "batch", step, batch, self.suffix)

    def after(self, step: int) -> None:
        if self._trace and step + 1 not in self._traced:
            self.close()

    def close(self) -> None:
        if self._trace:
            (first, profiler), self._trace = self._trace, None
            profiler.stop()
            (self._directory / "traces").mkdir(exist_ok=True)
            profiler.export_chrome_trace(f"{self._directory}/traces/trace-{first:08}{self.suffix}.json")
