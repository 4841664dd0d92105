"""Register a framework's objects, beside whatever the script has registered."""

from collections.abc import Sequence
from itertools import chain, count
from typing import TypeVar
from weakref import WeakKeyDictionary

from torch import nn

from ..engine import Engine

T = TypeVar("T")
_last_names: WeakKeyDictionary[Engine, list[str]] = WeakKeyDictionary()


class Roster:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._names: list[str] = []

    @classmethod
    def succeeding(cls, engine: Engine) -> "Roster":
        """One that takes the place of the last such roster, as a second training does that of the first."""
        for name in _last_names.get(engine, ()):
            engine.registry.remove(name)
        self = cls(engine)
        _last_names[engine] = self._names
        return self

    def add(self, name: str, obj: T, *, instead_of: object = None, skip: Sequence[str] = ()) -> T:
        """An object that is registered already keeps its name, and a name that is taken gets a number."""
        objects = self.engine.registry.objects
        if any(it is obj for it in objects.values()):
            return obj
        chosen = next((known for known, it in objects.items() if it is instead_of), None)
        if chosen is None:
            chosen = next(it for it in chain([name], (f"{name}_{n}" for n in count(1))) if it not in objects)
            self._names.append(chosen)
        with self.engine.streams.preserved():
            self.engine.registry.add(chosen, obj, replace=True, skip=skip)
        return obj


def frozen_parameters(*models: nn.Module) -> list[nn.Parameter]:
    """Those that set-up supplies where a checkpoint leaves them out, as it does the base of an adapter."""
    return [it for model in models for it in model.parameters() if not it.requires_grad]
