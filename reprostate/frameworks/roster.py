"""Register a framework's objects, beside whatever the script has registered."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import TypeVar
from weakref import WeakKeyDictionary

from torch import nn

from ..capture import as_coverage, as_paths
from ..engine import Engine
from ..errors import UsageError
from .demands import require_engine

T = TypeVar("T")
_last_names: WeakKeyDictionary[Engine, list[str]] = WeakKeyDictionary()


class Roster:
    """It also holds the script's `changed=` and `skip=`, whose paths both begin with an object's name.

    `call` is where the script gives those two, such as "Exact({})". Messages fill it in to advise.
    """

    def __init__(self, call: str, changed: Iterable[str] | None = None, skip: Iterable[str] = ()) -> None:
        self.engine = require_engine()
        self.coverage = replace(as_coverage(changed), call=call)
        self._skip = as_paths(skip)
        self._names: list[str] = []  # those that this roster has made
        self._known: list[str] = []  # and those under which the script had registered its objects

    def succeed(self) -> None:
        """Take the place of the last roster that did so, as a second training takes that of the first."""
        for name in _last_names.get(self.engine, ()):
            self.engine.registry.remove(name)
        _last_names[self.engine] = self._names
        self.engine.clock.torn = None  # whatever the first left half done is the set-up of the second

    def add(
        self,
        name: str,
        obj: T,
        *,
        instead_of: object = None,
        skip: Sequence[str] = (),
        by_attributes: bool = False,
        is_fixed: bool = False,
    ) -> T:
        """An object that is registered already keeps its name, and a name that is taken gets a number.

        No `changed=` covers an object that `is_fixed`, since the framework could not follow the change.
        """
        registry = self.engine.registry
        objects = registry.objects
        found = (known for wanted in (obj, instead_of) for known, it in objects.items() if it is wanted)
        if (chosen := next(found, None)) is None:
            chosen = unused_name(name, objects)
            self._names.append(chosen)
        self._known.append(chosen)
        if is_fixed:
            self.coverage = replace(self.coverage, fixed=self.coverage.fixed | {chosen})
        asked = (it.removeprefix(f"{chosen}.") for it in self._skip if it.startswith(f"{chosen}."))
        had = registry.skipped(chosen)
        paths = tuple(dict.fromkeys([*had, *skip, *asked]))
        if objects.get(chosen) is not obj or paths != had or by_attributes:
            with self.engine.streams.preserved():
                registry.add(chosen, obj, True, paths, by_attributes, self.coverage.call)
        return obj

    def check_skip(self) -> None:
        """Due when all objects have been added."""
        for path in self._skip:
            if not any(path.startswith(f"{name}.") for name in self._known):
                raise UsageError(
                    f"{path!r} in skip= names no attribute. A path begins with the name of an object, as "
                    f"'model.cache' does. The names are {', '.join(dict.fromkeys(self._known))}."
                )


def unused_name(name: str, taken: Container[str]) -> str:
    return next(it for it in chain([name], (f"{name}_{n}" for n in count(1))) if it not in taken)


def frozen_parameters(*models: nn.Module) -> list[nn.Parameter]:
    """Those that set-up supplies where a checkpoint leaves them out, as it does the base of an adapter."""
    return [it for model in models for it in model.parameters() if not it.requires_grad]
