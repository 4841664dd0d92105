"""Where in a registered object a value sits, and the rules that hold there."""

from typing import NamedTuple

import torch

from ..snapshot.tree import INFO as INFO


class Location(NamedTuple):
    path: tuple[object, ...]
    # This is the registered object itself, which nothing can replace.
    top: bool = False
    # Live tensors and containers may be overwritten. False for what goes to an object's own loader.
    reuse: bool = True
    # Inside an optimizer or scheduler, whose state may hold functions and views of its own memory.
    internal: bool = False
    # The parameter whose device and sharding a new tensor takes.
    like: torch.Tensor | None = None
    # In an attribute that training changed, where an object of set-up is saved as a reference to it.
    ordinary: bool = False
    # The Python module or package of what holds this, whose helper classes a load may build.
    home: str | None = None
    # On its way to an object's own loader, which must not be handed the live objects of another.
    for_loader: bool = False

    def __truediv__(self, key: object) -> "Location":
        return Location((*self.path, key), False, *self[2:])

    def owner(self) -> str:
        """The submodule that a module's tensor belongs to, or else the place itself."""
        is_dotted = len(self.path) > 1 and "." in str(self.path[-1])
        return str(self).rpartition(".")[0] if is_dotted else str(self)

    def __str__(self) -> str:
        name, *keys = self.path
        return str(name) + "".join(f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in keys)
