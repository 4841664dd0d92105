"""What may be logged, and how it becomes JSON."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...errors import UsageError
from ..arguments.config import MAX_DEPTH
from .rows import STREAM

_PLAIN = frozenset({float, int, bool, str, type(None)})


def checked(stream: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values as they are now, whatever happens to them later."""
    if stream != "" and not (isinstance(stream, str) and STREAM.fullmatch(stream)):
        raise UsageError(f"A stream's name is up to 64 letters, digits, '_' and '-', not {stream!r}.")
    for key in values:
        if key == "step" or not isinstance(key, str):
            raise UsageError(f"A metric's name is a str other than 'step', which the run adds; not {key!r}.")
    return {key: value if type(value) in _PLAIN else _copy(key, value) for key, value in values.items()}


def _copy(key: str, value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise UsageError(f"The metric {key!r} contains itself, or is nested over {MAX_DEPTH} levels deep.")
    if isinstance(value, torch.Tensor):
        if not value.is_complex() and value.layout is torch.strided and not hasattr(value, "placements"):
            return value.detach().clone()
    elif isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufU":
        return value.astype(float).tolist() if value.dtype.kind == "f" else value.tolist()
    elif value is None or isinstance(value, int | float | str):
        return value
    elif isinstance(value, list | tuple):
        return [_copy(key, item, depth + 1) for item in value]
    elif isinstance(value, Mapping):
        return {str(name): _copy(key, item, depth + 1) for name, item in value.items()}
    raise UsageError(
        f"The metric {key!r} holds a {type(value).__name__} that JSON cannot. Log real numbers, text, plain "
        "tensors, or lists and dicts of them; run.save_result takes more."
    )


def resolved(value: Any) -> Any:
    """With its tensors read."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return {key: resolved(item) for key, item in value.items()}
    if isinstance(value, list):
        return [resolved(item) for item in value]
    return json.loads(json.dumps(value))  # a subclass of a plain type, such as an enum
