"""The two walks: `Capture` turns live objects into value trees, and `Restore` takes trees back.

Neither knows any kind of object. They hand each value to its `Adapter`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from inspect import isroutine
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from ..errors import ReprostateError, UnsupportedStateError
from ..snapshot.tree import ATOMS, CONTAINERS, Stored, Tagged, Target, Tree
from .destinations import ARRAYS, Destinations, View
from .location import Location
from .names import parameter_names
from .origins import Origins

# Gives a restored value. It can be called once the tensors have been read, and always gives the same object.
Build = Callable[[], Any]
Read = Callable[[Mapping[Stored, Target]], Mapping[Stored, Any]]


@dataclass(frozen=True)
class Adapter:
    kind: str  # the stored name, so it never changes
    accepts: Callable[[Any], bool]
    capture: Callable[["Capture", Any, Location], Tree]
    plan: Callable[["Restore", Any, Any, Location], Build]  # must change nothing
    creates: bool = False  # it can do without a live object of its kind


def is_atom(value: object) -> bool:
    return type(value) in ATOMS or isinstance(value, (PurePath, np.dtype, np.generic))


def type_name(value: object) -> str:
    return "nothing" if value is None else type(value).__name__


def has_method(value: object, name: str) -> bool:
    with suppress(Exception):  # a dict that offers its keys as attributes raises KeyError
        return callable(getattr(value, name))
    return False


def unsupported(place: Location, what: str, remedy: str = "") -> UnsupportedStateError:
    remedy = remedy or "Give its class state_dict and load_state_dict, or call rs.register_adapter for it."
    return UnsupportedStateError(f"{place} is {what}, which cannot be saved exactly. {remedy}")


class _Walk:
    def __init__(self, adapters: Sequence[Adapter], objects: Mapping[str, object], origins: Origins) -> None:
        self.adapters, self.objects, self.origins = adapters, objects, origins
        # What a tree refers to by a label and does not hold: registered objects, an optimizer's parameters.
        # Tensors need no label, since those that share memory are stored once.
        self._link({name: obj for name, obj in objects.items() if not isinstance(obj, ARRAYS)})

    def _link(self, links: dict[str, object]) -> None:
        self.links = links
        self.labels = {id(links[label]): label for label in sorted(links)}

    def adapter_for(self, value: object) -> Adapter | None:
        return next((adapter for adapter in self.adapters if adapter.accepts(value)), None)

    @cached_property
    def parameters(self) -> dict[str, torch.Tensor]:
        return parameter_names(self.objects)

    @cached_property
    def parameter_labels(self) -> dict[int, str]:
        return {id(parameter): name for name, parameter in self.parameters.items()}

    @contextmanager
    def linking(self, links: Mapping[str, object]) -> Iterator[None]:
        outer = self.links
        self._link({**outer, **links})
        try:
            yield
        finally:
            self._link(outer)


class Capture(_Walk):
    """Containers are copied; tensors and arrays are not."""

    def __init__(self, adapters: Sequence[Adapter], objects: Mapping[str, object], origins: Origins) -> None:
        super().__init__(adapters, objects, origins)
        self.hazards: list[str] = []  # why a resume may be inexact
        self.captured: dict[View, Location] = {}
        self.modules: dict[str, torch.nn.Module] = {}
        self.trained: dict[View, Location] = {}  # parameters that something else has to capture
        self._trees: dict[int, tuple[object, Tree]] = {}  # holds each value, so that no id is used again
        self._open: set[int] = set()

    def tree(self, value: object, place: Location) -> Tree:
        if is_atom(value):
            return value
        key = id(value)
        if key in self.labels and not place.top:
            return Tagged("link", self.labels[key])
        if key in self._trees:
            return self._trees[key][1]
        if key in self._open:
            raise unsupported(place, "a container that holds itself", "Break the cycle.")
        adapter = self.adapter_for(value)
        if adapter is None and place.internal and callable(value):
            return Tagged("code", self.tree(_code_attributes(value), place / "__dict__"), _code_name(value))
        if adapter is None:
            plain = next(
                (cls.__name__ for cls in type(value).__mro__[:-1] if cls in (*ATOMS, *CONTAINERS)), ""
            )
            raise unsupported(place, f"of type {type(value).__qualname__}", plain and f"Use a plain {plain}.")
        self._open.add(key)
        try:
            self._trees[key] = value, adapter.capture(self, value, place)
        finally:
            self._open.discard(key)
        return self._trees[key][1]


class Restore(_Walk):
    """Plans first, and changes nothing until `apply`, so that every misfit is known beforehand."""

    def __init__(
        self, adapters: Sequence[Adapter], objects: Mapping[str, object], origins: Origins, resharded: bool
    ) -> None:
        super().__init__(adapters, objects, origins)
        self.resharded = resharded
        self.misfits: list[tuple[str, str]] = []
        self.destinations = Destinations()
        self.placements: list[Callable[[], object]] = []  # ours: exact, in place, and safe to repeat
        self.loaders: list[tuple[Location, Callable[[], object]]] = []  # the objects' own
        self.reread: list[Stored] = []  # tensors that those loaders may overwrite
        self.builds: dict[int, Build] = {}  # by saved container, so that one met twice is one object
        self.claimed = set(self.labels)  # live objects that a saved one will fill
        self.classes: dict[tuple[str, str], Any] = {}  # of records, by their saved name
        self._kinds = {adapter.kind: adapter for adapter in adapters}

    def misfit(self, place: Location, text: str) -> Build:
        self.misfits.append((str(place), text))
        return lambda: None

    def plan(self, saved: Tree, live: object, place: Location) -> Build:
        if is_atom(saved):
            return lambda: saved
        kind = (
            saved.kind
            if isinstance(saved, Tagged)
            else "tensor"
            if isinstance(saved, Stored)
            else "container"
        )
        if kind == "link":
            linked = self.links.get(saved.value)
            if linked is None:
                return self.misfit(place, f"refers to {saved.value!r}, which is not registered")
            return lambda: linked
        if kind == "code":
            if not callable(live) or _code_name(live) != saved.extra:
                return self.misfit(
                    place, f"saved {saved.extra}, live {_code_name(live)}; code is not restored"
                )
            self.plan(saved.value, _code_attributes(live), place._replace(reuse=True) / "__dict__")
            return lambda: live
        adapter = self._kinds.get(kind)
        if adapter is None:
            return self.misfit(place, f"saved {kind!r}, a kind that this release of reprostate does not know")
        if (place.top or not adapter.creates) and self.adapter_for(live) is not adapter:
            remedy = "; build it before the load" if live is None else ""
            return self.misfit(place, f"saved {kind}, live {type_name(live)}{remedy}")
        return adapter.plan(self, saved, live, place)

    def apply(self, read: Read) -> None:
        """Our placements run last, so that no loader's casts or new objects outlive the load."""
        self.destinations.values.update(read(self.destinations.targets))
        self._place()
        for place, loader in self.loaders:
            try:
                loader()
            except Exception as error:
                raise ReprostateError(
                    f"{place} failed to load its state ({type(error).__name__}: {error}). The objects are "
                    "half restored, so steps and dumps are refused until a load succeeds."
                ) from error
        if self.loaders:
            read({stored: self.destinations.filled(stored) for stored in self.reread if stored.dense})
            self._place()

    def _place(self) -> None:
        with torch.no_grad():
            for placement in self.placements:
                placement()


def _code_attributes(value: object) -> dict[str, Any] | None:
    """A callable object may count its calls; a function has no state."""
    return (
        None if isroutine(value) or isinstance(value, (type, partial)) else getattr(value, "__dict__", None)
    )


def _code_name(value: object) -> str:
    return getattr(value, "__name__", type_name(value))
