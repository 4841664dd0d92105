"""Tell whether anything inside a dataset's samples has changed in place, such as the label in one dict.

`fingerprint` runs Python code for each value, which would take seconds here. A *skim* lets pickle's
writer go over the samples in C, and hashes what it writes. Nothing is kept or unpickled, no `__reduce__`
runs, and the number means nothing in another process.
"""

import pickle
from dataclasses import is_dataclass
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

from ..internals.modules import writes_to
from .authorship import is_users_class
from .contents import CONTAINERS, attributes
from .fingerprints import SCALARS, fingerprint

# Costs are counted in bytes of pickle.
_BUDGET = 16 << 20  # for one dataset
_OBJECT = 512  # for each one that needs Python code
_ARRAY_BYTES = 32  # that are hashed in the time of one
_PROBES = 64
_MOST_ITEMS = 250_000


class SkimBudget:
    """Chooses the containers of one dataset that are skimmed."""

    def __init__(self) -> None:
        self._left, self._items = _BUDGET, _MOST_ITEMS

    def reserve(self, container: Any) -> int:
        """What a skim costs, judged by a few items. 0 if those cannot change, or it would take too long."""
        base: Any = next(it for it in CONTAINERS if issubclass(type(container), it))
        length = base.__len__(container)
        if not _PROBES <= length <= self._items:
            return 0
        probes = list(islice(_values(container), 0, None, length // _PROBES))
        skimmer = _Skimmer(self._left * len(probes) // length)
        if all(map(_is_constant, probes)) or skimmer.run(probes) is None:
            return 0
        cost: int = skimmer.spent * length // len(probes)
        self._left, self._items = self._left - cost, self._items - length
        return cost


def skim(container: Any) -> int | None:
    """None if the items lead back to themselves, or to far more than a few of them suggested."""
    return _Skimmer(4 * _BUDGET).run(list(_values(container)))


class _Skimmer(pickle.Pickler):
    def __init__(self, most: int) -> None:
        self._most, self._hasher, self.spent = most, xxh3_64(), 0
        super().__init__(self, protocol=4)
        self.fast = True  # no memo, which would cost more than all the rest

    def run(self, items: list[Any]) -> int | None:
        try:
            self.dump(items)
        except (OverflowError, RecursionError, ValueError):
            return None
        return self._hasher.intdigest()

    def write(self, data: Any) -> None:
        self._spend(len(data))
        self._hasher.update(data)

    def reducer_override(self, value: Any) -> Any:
        """pickle asks for all that is not of a built-in type, and for the `tuple` that is given here."""
        return NotImplemented if value is tuple else (tuple, self._insides(value))

    def _insides(self, value: Any) -> tuple[Any, ...]:
        self._spend(_OBJECT)
        kind = type(value)
        if issubclass(kind, np.ndarray | np.generic):
            self._spend(value.nbytes // _ARRAY_BYTES)
            return (fingerprint(value),)
        if issubclass(kind, torch.Tensor):
            return id(value), value.is_inference() or writes_to(value)
        if issubclass(kind, CONTAINERS):
            keys = list(dict.keys(value)) if issubclass(kind, dict) else None
            return keys, list(_values(value)), attributes(value)
        is_record = kind is SimpleNamespace or is_dataclass(kind) or is_users_class(kind)
        return id(value), attributes(value) if is_record and not issubclass(kind, type) else None

    def _spend(self, cost: int) -> None:
        self.spent += cost
        if self.spent > self._most:
            raise OverflowError


def _values(container: Any) -> Any:
    """Without any method that a subclass overrides."""
    base: Any = next(it for it in CONTAINERS if issubclass(type(container), it))
    return dict.values(container) if base is dict else base.__iter__(container)


def _is_constant(value: Any) -> bool:
    return type(value) in SCALARS or (type(value) is tuple and SCALARS.issuperset(map(type, value)))
