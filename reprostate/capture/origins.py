"""Which objects the containers held when set-up ended, and where.

A load overwrites those in place, since the script may hold them too. That is wrong once training has
put another object in the slot: after `carry["h"] = h0` in set-up and `carry["h"] = h` in a step, the
saved `h` must not be written into the constant `h0`. So a dump marks the slots that were rebound, and
says where set-up had put the object that is in them now.

Nothing large is kept alive. Lists and dicts take no weak reference, so they are known only by their id
and only in their own slot: if the id is used again, its first owner is gone and cannot be harmed.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch

from ..internals.modules import buffers_of, submodules
from ..introspect import Edge, Node, attributes, walk
from ..seeds import GENERATORS, Streams
from ..snapshot.tree import ATOMS
from .destinations import ARRAYS
from .reach import NAMESPACES

# A path from a registered name, or the name and device of one of the State's streams.
Label = str | tuple[str, str]


def fields_of(record: Any) -> dict[str, Any]:
    """Of a namespace or a dataclass, with or without slots."""
    names = [field.name for field in fields(record)] if is_dataclass(record) else []
    declared = {name: getattr(record, name) for name in names if hasattr(record, name)}
    return declared | attributes(record)


def _slots(value: object) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, (list, tuple, deque)):
        return enumerate(value)
    if isinstance(value, torch.nn.Module):
        return [
            (prefix, buffers_of(part)) for prefix, part in submodules(value) if type(buffers_of(part)) is dict
        ]
    if isinstance(value, (torch.optim.Optimizer, torch.utils.data.Sampler)):
        return [(key, item) for key, item in vars(value).items() if isinstance(item, ARRAYS)]
    if isinstance(value, NAMESPACES) or is_dataclass(type(value)):
        return fields_of(value).items()
    return ()


class Origin:
    """An object of set-up, and one of the places where it was."""

    __slots__ = ("get", "id", "label")

    def __init__(self, path: tuple[object, ...], value: object) -> None:
        self.label, self.id = repr(path), id(value)
        self.get: Callable[[], object] | None = None
        if isinstance(value, GENERATORS):
            self.get = lambda: value
        elif type(value).__weakrefoffset__:
            self.get = weakref.ref(value)

    def is_(self, value: object) -> bool:
        return self.get() is value if self.get else self.id == id(value)


class Origins:
    def __init__(self, streams: Streams | None = None) -> None:
        self._streams = streams
        self._roots: dict[str, object] = {}
        self._held: dict[int, dict[object, Origin]] = {}
        self._by_id: dict[int, Origin] = {}
        self._by_label: dict[str, Origin] = {}
        self._twice: set[int] = set()

    def note(self, objects: Mapping[str, object]) -> None:
        """Set-up has ended for those of the objects that are new."""
        new = {name: obj for name, obj in objects.items() if self._roots.get(name) is not obj}
        self._roots = dict(objects)
        for obj in new.values():
            self._held.pop(id(obj), None)
        for _ in walk(new, self._enter, last_first=True):  # the order decides the labels, which are stored
            pass

    def _enter(self, node: Node) -> list[Edge]:
        if id(node.value) in self._held:
            return []
        path, items = node.keys, {key: item for key, item in _slots(node.value) if type(item) not in ATOMS}
        self._held[id(node.value)] = {key: self._add((*path, key), item) for key, item in items.items()}
        return [Edge("", key, item) for key, item in items.items() if _slots(item)]

    def _add(self, path: tuple[object, ...], value: object) -> Origin:
        origin = Origin(path, value)
        if origin.get:
            if self.label(value):
                self._twice.add(id(value))
            self._by_id[id(value)] = self._by_label[origin.label] = origin
        return origin

    def of(self, container: object) -> Mapping[object, Origin]:
        """What each slot held."""
        return self._held.get(id(container), {})

    def label(self, value: object) -> Label | None:
        """By which another process finds its own counterpart, if this is a stream or from set-up."""
        if self._streams and isinstance(value, GENERATORS) and (key := self._streams.key_of(value)):
            return key
        origin = self._by_id.get(id(value))
        return origin.label if origin and origin.is_(value) else None

    def find(self, label: Label | None) -> object:
        """The object with this label, or None if it is gone."""
        if isinstance(label, tuple):
            return self._streams and self._streams.named(*label)
        origin = self._by_label.get(label or "")
        return origin.get() if origin and origin.get else None

    def is_elsewhere(self, value: object) -> bool:
        """Whether it is also in a second slot, a stream, registered, or part of a registered module."""
        whole = (
            root.modules() if isinstance(root, torch.nn.Module) else [root] for root in self._roots.values()
        )
        shared = id(value) in self._twice or isinstance(self.label(value), tuple)
        return shared or any(value is part for parts in whole for part in parts)
