"""The registered state at one position, as marks that two runs can be compared by."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ...capture import FOREIGN, SAMPLER, has_state_dict
from ...engine import Engine
from ...internals.modules import buffers_of, parameters_of, submodules
from ...snapshot import COLUMNS, Tagged, plain_rows
from ..protocol import INFO
from .kinds import held_by, kind_of
from .marks import Marker

_EXACT, _ROUGH = Marker(), Marker(limit=64, depth=2)


def observe(
    engine: Engine, trees: Mapping[str, Any] | None, kind: str, products: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """The `objects` that were observed; and their marks by grade, then by "object" or "object\\tpart".

    - `bits` must be equal in any two runs.
    - `plain` values, all of `info` and the `products` may be timers.
    - `hints` are the attributes of objects that only their own code can describe. That code runs in
      a dump anyway, and `trees` is what it gave. A record of the `kind` "dump" has nothing else.
    """
    marks: dict[str, Any] = {
        "objects": [*(products or ())],
        "bits": {},
        "plain": dict(products or {}),
        "hints": {},
    }
    for name, obj in engine.registry.everything.items():
        tree = (trees or {}).get(name)
        if _describes_itself(obj):
            marks["hints"].update((key, _ROUGH.whole(part)) for key, part in _parts(name, held_by(obj)))
            if (obj := tree) is None:
                continue
        elif kind != "reached" and isinstance(obj, nn.Module) and isinstance(tree, Tagged):
            marks["plain"].update((key, _EXACT.whole(part)) for key, part in _extra_state(name, obj, tree))
        elif kind == "dump":
            continue
        marks["objects"].append(name)
        if kind == "dump" and obj is not tree:
            continue
        for key, part in _parts(name, obj):
            bits, plain = (None, _EXACT.whole(part)) if name == INFO else _EXACT.split(part)
            if bits:
                marks["bits"][key] = bits
            if not kind_of(part):
                marks["plain"][key] = plain
    return marks


def as_logged(value: Any) -> str:
    """Short, and equal only for equal values."""
    text = repr(value.item() if isinstance(value, torch.Tensor) and value.ndim == 0 else value)
    is_exact = len(text) <= 40 and "tensor" not in text
    return text if is_exact else f"a {type(value).__name__} ({_EXACT.whole(value)[:8]})"


def final_trees(engine: Engine) -> dict[str, Any]:
    """What a dump would hold. Once training is over, it does not matter what asking may change."""
    trees, objects = {}, engine.registry.objects
    for name in objects:
        with suppress(Exception):  # the process group may be gone
            trees[name] = engine.registry.tree_of(name)
    return trees


def is_between_epochs(engine: Engine) -> bool:
    for loader in engine.registry.objects.values():
        with suppress(TypeError):  # a stream has no length
            if kind_of(loader) == "loader" and (loader.position == 0 or loader.position == len(loader)):
                return True
    return False


def _describes_itself(obj: object) -> bool:
    if FOREIGN.accepts(obj):
        return True
    return not kind_of(obj) and (has_state_dict(obj) or SAMPLER.accepts(obj))


def _extra_state(name: str, module: nn.Module, tree: Tagged) -> Iterator[tuple[str, Any]]:
    """What a module's `state_dict` holds besides its parameters and buffers."""
    tables = (
        (prefix, table(it)) for prefix, it in submodules(module) for table in (parameters_of, buffers_of)
    )
    tensors = {prefix + key for prefix, table in tables for key, _ in table.items()}
    for key, part in tree.value.items() if isinstance(tree.value, dict) else ():
        if key not in tensors:
            yield from _parts(f"{name}\t{key}", part)


def _parts(key: str, value: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """Small dicts and records are taken apart, so that one timer does not hide the values beside it."""
    while isinstance(value, Tagged):
        value = plain_rows(value.value) if value.kind == COLUMNS else value.value
    named = value if isinstance(value, dict) else None
    if named is None and not kind_of(value) and "\t" not in key:
        named = held_by(value) or None
    if depth and named and len(named) <= 64 and all(type(name) is str for name in named):
        for name, part in named.items():
            yield from _parts(f"{key}\t{name}", part, depth - 1)
    else:
        yield key, value
