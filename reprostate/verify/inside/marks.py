"""Hashes of live values, taken without running any of the script's code.

`state.digest()` would call each object's `state_dict`, and whether that is harmless is one of the questions.
"""

import logging
import random
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from io import IOBase
from itertools import chain, islice
from types import BuiltinFunctionType, FunctionType, GeneratorType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ...capture import is_atom, is_optimizer
from ...data import DataLoader
from ...ema import EMA
from ...seeds import GENERATORS, get_state
from ...snapshot import Shard, Tagged, checksum, digest
from .source import is_ours, is_users_class

SEQUENCES = (list, tuple, deque)
CODE = (FunctionType, BuiltinFunctionType, type, ModuleType)
_PLUMBING = ("logging", "threading", "_thread", "multiprocessing", "concurrent", "queue", "_pytest", "rich")
# Differ in a scheduler that was built with `last_epoch=`, which gives the same rates.
_BOOKKEEPING = ("optimizer", "_step_count", "_last_lr")
_STATEFUL = {
    "module": (nn.Module, EMA),
    "scheduler": (LRScheduler,),
    "scaler": (torch.GradScaler,),
    "generator": GENERATORS,
    "loader": (DataLoader,),
    "stock loader": (torch.utils.data.DataLoader,),
    "tensor": (torch.Tensor, np.ndarray),
}
_kinds: dict[type, str | None] = {}


def kind_of(value: object) -> str | None:
    """Of the values whose state is known without asking them."""
    cls = type(value)
    if cls not in _kinds:
        kind = next((kind for kind, classes in _STATEFUL.items() if issubclass(cls, classes)), None)
        _kinds[cls] = kind or ("optimizer" if issubclass(cls, torch.optim.Optimizer) else None)
    return None if cls is random.SystemRandom else _kinds[cls]


def attributes(value: object) -> dict[str, Any]:
    """What an instance holds, slots included; no property or `__getattr__` is asked."""
    cls = type(value)
    if issubclass(cls, (logging.Logger, IOBase)) or str(cls.__module__).partition(".")[0] in _PLUMBING:
        return {}
    found = dict(object.__getattribute__(value, "__dict__")) if cls.__dictoffset__ else {}
    for base in cls.__mro__ if hasattr(cls, "__slots__") else ():
        for name, slot in vars(base).items():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):  # it is empty
                    found[name] = slot.__get__(value)
    return found


def place_of(value: Any) -> object:
    """How far an iterator or an open file has come, or None for any other value."""
    if isinstance(value, _BaseDataLoaderIter):
        return value._num_yielded
    if isinstance(value, GeneratorType):
        return value.gi_frame.f_lasti if value.gi_frame else -1
    if isinstance(value, IOBase):
        raw = getattr(value, "buffer", value)  # text that is being iterated over refuses to tell
        return raw.tell() if not raw.closed and raw.readable() and raw.seekable() else None
    if isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            return value.__reduce__()[1:]
    return None


class Marker:
    """Hashes *bits* (tensors, generators, and all that torch's own objects hold) apart from *plain* values.

    Args:
        limit: Of a longer container or a larger tensor, only a sample is taken.
        depth: How many objects deep to look into attributes.
        grads: Whether a module's gradients count.
    """

    def __init__(self, limit: int | None = None, depth: int = 3, grads: bool = True) -> None:
        self._limit, self._depth, self._grads = limit, depth, grads

    def split(self, value: object) -> tuple[str | None, str]:
        """The mark of the bits, if there are any, and that of the rest."""
        self._bits: list[object] = []
        self._open: set[int] = set()
        self._left = 20 * self._limit if self._limit else float("inf")
        plain: list[object] = []
        self._add(value, plain, self._depth)
        return _hash(self._bits) if self._bits else None, _hash(plain)

    def whole(self, value: object) -> str:
        return _hash(self.split(value))

    def _add(self, value: Any, into: list[object], depth: int) -> None:
        self._left -= 1
        if is_atom(value) or isinstance(value, (str, int, float, Enum, bytearray)):
            into.append(hex(value) if type(value) is int else value)  # `repr` refuses a long int
        elif id(value) not in self._open and len(self._open) < 40 and self._left > 0:
            self._open.add(id(value))
            try:
                self._add_parts(value, into, depth)
            except Exception:  # whatever cannot be read looks the same in every run
                into.append(type(value).__name__)
            self._open.discard(id(value))

    def _add_parts(self, value: Any, into: list[object], depth: int) -> None:
        kind = kind_of(value)
        if kind == "tensor":
            self._add_tensor(value, into)
        elif kind == "generator":
            state = get_state(value)
            self._add(hash(state[1]) if isinstance(state, tuple) else state, self._bits, 0)
        elif kind and kind != "stock loader":
            self._add(self._state(kind, value), self._bits, 0)
        elif isinstance(value, (set, frozenset)):
            into.append(sorted(Marker(self._limit, 0).whole(item) for item in value))
        elif isinstance(value, (dict, *SEQUENCES)):
            into.append(len(value))
            for item in self._sample(value.items() if isinstance(value, dict) else value):
                self._add(item, into, depth)
        elif isinstance(value, CODE):
            into.append(getattr(value, "__qualname__", value.__name__))
        elif isinstance(value, (Tagged, Shard)):
            self._add(tuple(vars(value).values()), into, depth)
        elif type(value).__module__ in ("datetime", "decimal", "fractions", "uuid"):
            into.append(repr(value))
        else:
            into.append(type(value).__name__)
            self._add(place_of(value), into, depth)
            if depth and not is_machinery(value):
                self._add(attributes(value), into, depth - 1)

    def _state(self, kind: str, value: Any) -> object:
        if isinstance(value, EMA):
            return value.module, value.updates
        if kind == "module":
            parameters = list(nn.Module.parameters(value))
            grads = [parameter.grad for parameter in parameters] if self._grads else ()
            return parameters, list(nn.Module.buffers(value)), grads
        if is_optimizer(value):
            value = vars(value).get("optim", value)  # a partitioned one keeps its share here
            groups = [sorted(it for it in group.items() if it[0] != "params") for group in value.param_groups]
            trained = (parameter for group in value.param_groups for parameter in group["params"])
            return groups, [sorted(value.state.get(parameter, {}).items()) for parameter in trained]
        if kind == "scheduler":
            return sorted(it for it in vars(value).items() if it[0] not in _BOOKKEEPING)
        if kind == "scaler":
            return torch.GradScaler.state_dict(value)
        return value.epoch, value.position

    def _add_tensor(self, value: Any, into: list[object]) -> None:
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            return self._add(value.tolist(), into, 0)
        head = value.dtype, tuple(value.shape)
        if isinstance(value, torch.Tensor):
            value = getattr(value, "_local_tensor", value).detach()
            if type(value) is not torch.Tensor:
                value = value.as_subclass(torch.Tensor)
            if value.layout != torch.strided or value.is_quantized or value.is_meta:
                return self._bits.append(digest(value))
        if self._limit and (stride := value.nbytes // (self._limit << 12)):
            value = value.reshape(-1)[:: stride | 1]
        return self._bits.append((head, checksum(value)))

    def _sample(self, items: Any) -> Iterable[Any]:
        if not self._limit or len(items) <= 2 * self._limit:
            return list(items)
        return list(chain(islice(items, self._limit), islice(reversed(items), self._limit)))


def is_machinery(value: object) -> bool:
    """Ours, such as the State: its private attributes are not the script's business."""
    code = getattr(getattr(type(value), "__init__", None), "__code__", None)
    ours = type(value).__module__.partition(".")[0] == "reprostate" or (code and is_ours(code.co_filename))
    return bool(ours) and not is_users_class(type(value))


def _hash(parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(parts).encode())
