"""Describe all that the script can reach; keep it in one process, and put it back in another."""

import gc
import pickle
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import _lru_cache_wrapper
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import SequentialSampler

from ...capture import is_atom
from ...engine import Engine
from ...internals.progress import iterates_over
from ...seeds import get_state, set_state
from ..protocol import IN_A_LOOP, STREAMS, Variable
from .kinds import CODE, SEQUENCES, kind_of, place_of
from .marks import Marker
from .reach import Reached, is_data, is_record, reach

_MARKER = Marker(limit=4096, depth=0, grads=False)
_CONTAINERS = (dict, set, *SEQUENCES)
_WITH_STATE_DICT = ("module", "optimizer", "scheduler", "scaler", "loader")
_MOST_KEPT = 256 << 20  # bytes of one value


def inventory(engine: Engine, extra: dict[str, Any]) -> dict[str, Variable]:
    nodes, _ = reach(engine, extra)
    # A stock loader draws a seed for its workers at each loop, which matters little when it does not shuffle.
    idle = {
        id(node.value.generator)
        for node in nodes
        if kind_of(node.value) == "stock loader" and type(node.value.sampler) is SequentialSampler
    }
    described: dict[int, tuple[str, str, str]] = {}
    entries = {}
    for node in nodes:
        value = node.value
        if id(value) not in described:
            described[id(value)] = "object", "", "unreadable"
            with suppress(Exception):  # a proxy may raise at any touch
                described[id(value)] = _describe(node)
        kind, mark, text = described[id(value)]
        key = node.path.rpartition("\t")[2]
        identity = f"{key} {mark}" if is_atom(value) or kind in ("code", "object") else str(id(value))
        foreign = node.foreign or id(value) in idle
        entries[node.path] = Variable(node.label, node.where, kind, mark, text, identity, node.owner, foreign)
    return entries


def _describe(node: Reached) -> tuple[str, str, str]:
    value, name = node.value, type(node.value).__name__
    if node.path == STREAMS:
        return "streams", _MARKER.whole(value.states()), ""
    if is_atom(value) or isinstance(value, Enum):
        text = f"{value:.6g}" if isinstance(value, float) and len(repr(value)) > 8 else reprlib.repr(value)
        return "value", _MARKER.whole(value), text
    kind = kind_of(value)
    if kind == "tensor":
        return kind, _MARKER.whole(value), _tensor_text(value)
    if kind == "stock loader":
        return kind, name, IN_A_LOOP if _is_being_read(value) else _a(name)
    if kind:
        return kind, _MARKER.whole(value), _a(name)
    if isinstance(value, _CONTAINERS) and not is_record(value):
        small = len(value) <= 4 and all(map(is_atom, value.values() if isinstance(value, dict) else value))
        text = reprlib.repr(value) if small else f"{_a(name)} of {len(value)}"
        return "container", _MARKER.whole(value if is_data(value) else len(value)), text
    if isinstance(value, _lru_cache_wrapper):
        return "cache", str(size := value.cache_info().currsize), f"a cache of {size}"
    if isinstance(value, CODE):
        return "code", _MARKER.whole(value), value.__name__
    with suppress(Exception):
        if place_of(value) is not None:
            return "iterator", _MARKER.whole(value), _a(name)
    if isinstance(value, dict):
        return "container", _MARKER.whole(set(value)), f"{_a(name)} of {len(value)}"
    return "object", _MARKER.whole(value), _a(name)


def _is_being_read(loader: Any) -> bool:
    """A `for` loop keeps its iterator where no name leads."""
    return any(iterates_over(it, loader) for it in gc.get_objects())


def _a(name: str) -> str:
    return f"an {name}" if name[0] in "AEIOaeio" else f"a {name}"


def _tensor_text(value: Any) -> str:
    with suppress(Exception):  # it may be sharded, or have no data
        if tuple(value.shape) == () and type(value) in (torch.Tensor, np.ndarray):
            return f"{value.item():.6g}"
    return f"a {type(value).__name__} of shape {tuple(value.shape)}"


def keep(engine: Engine, extra: dict[str, Any], file: Path) -> None:
    """These pickles are read by the same script, from a folder that only this user can open."""
    packed: dict[int, bytes] = {}
    kept = {}
    for node in reach(engine, extra)[0]:
        with suppress(Exception):  # what cannot be kept cannot be tried
            if id(node.value) not in packed:
                packed[id(node.value)] = _pack(node)
            if 0 < len(packed[id(node.value)]) < _MOST_KEPT:
                kept[node.path] = packed[id(node.value)]
    file.write_bytes(pickle.dumps(kept))  # which writes each shared value once


def _pack(node: Reached) -> bytes:
    value, kind = node.value, kind_of(node.value)
    if node.path == STREAMS:
        value = value.get()
    elif kind == "generator":
        value = value, get_state(value)
    elif kind in _WITH_STATE_DICT:
        if node.owner and kind == "module" and node.path.count("\t") > 1:
            return b""  # restored with the module that holds it
        value = value.state_dict()
    elif (kind == "tensor" and value.nbytes > _MOST_KEPT) or (
        kind is None and _describe(node)[0] == "object" and node.owner and node.put is None
    ):
        return b""
    return pickle.dumps(value)


def carry(engine: Engine, extra: dict[str, Any], file: Path, paths: Iterable[str]) -> None:
    kept = pickle.loads(file.read_bytes())
    nodes, puts = reach(engine, extra)
    live = {node.path: node.value for node in nodes}
    values: dict[int, Any] = {}  # so that two names of one value stay so
    for path in paths:
        with suppress(Exception):  # then the trial fails, and the suspect stays unproven
            if id(kept[path]) not in values:
                values[id(kept[path])] = pickle.loads(kept[path])
            parent, _, key = path.rpartition("\t")
            for value in _fill(path, live.get(path), values[id(kept[path])]):
                if put := puts.get(parent):
                    put(key, value)


def _fill(path: str, live: Any, saved: Any) -> Iterator[Any]:
    """Change the live value in place, since others may hold it; or else yield the one to replace it."""
    kind = kind_of(live)
    if path == STREAMS:
        live.set(saved)
    elif kind == "generator":
        set_state(live, saved[1])
    elif kind in _WITH_STATE_DICT:
        live.load_state_dict(saved)
    elif isinstance(live, torch.Tensor) and live.requires_grad and live.is_leaf:
        live.data = saved.data
    elif isinstance(live, _CONTAINERS) and type(live) is type(saved) and not isinstance(live, tuple):
        live.clear()
        (live.update if isinstance(live, (dict, set)) else live.extend)(saved)
    else:
        yield saved[0] if isinstance(saved, tuple) and saved and kind_of(saved[0]) == "generator" else saved
