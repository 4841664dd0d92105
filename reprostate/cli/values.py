"""Words for the values in a snapshot's trees."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..snapshot import COLUMNS, Stored, Tagged, Tree, name_of, parse_literal
from .text import counted, shortened

SEQUENCES = (list, tuple, deque)
SETS = (set, frozenset)
_SHORT = 8  # items, for a container to be spelt out


def unwrapped(value: Tree) -> Tree:
    """Without the tags that only tell a load where the value goes, and whether to fill or replace."""
    while isinstance(value, Tagged) and value.kind in ("change", "rebound", "held"):
        value = value.value
    return value


def is_atom(value: Tree) -> bool:
    return not isinstance(value, (Stored, Tagged, Mapping, *SEQUENCES, *SETS))


def is_columns(tree: Tree) -> bool:
    return isinstance(tree, Tagged) and tree.kind == COLUMNS


def kind_of(tree: Tree) -> str:
    if is_columns(tree):
        return str(tree.value["type"])
    if isinstance(tree, Stored):
        return "array" if isinstance(tree.dtype, np.dtype) else "tensor"
    return tree.kind if isinstance(tree, Tagged) else type(tree).__name__


def below(path: str, key: Tree) -> str:
    return f"{path}.{key}" if isinstance(key, str) else f"{path}[{brief(key)}]"


def brief(value: Tree) -> str:
    """A value in a few words, however large it is."""
    value = unwrapped(value)
    if isinstance(value, Stored):
        form = "" if value.dense else "sparse or quantized "
        return f"{form}{str(value.dtype).removeprefix('torch.')} {kind_of(value)} {value.shape}"
    if is_columns(value):
        return f"{kind_of(value)} of {counted(value.value['length'], 'item')}"
    if isinstance(value, Tagged):
        return _brief_tagged(value)
    if isinstance(value, int) and value.bit_length() > 256:  # repr refuses very long ones
        return shortened(hex(value))
    if is_atom(value):
        return shortened(repr(value))
    items = [*value, *value.values()] if isinstance(value, Mapping) else value
    if len(value) <= _SHORT and all(map(is_atom, items)):
        return shortened(repr(value))
    return f"{kind_of(value)} of {counted(len(value), 'item')}"


def _brief_tagged(value: Tagged) -> str:
    match value:
        case Tagged("link" | "setup"):
            return f"the object {name_of(value)}"
        case Tagged("address"):
            return name_of(value)
        case Tagged("literal", _, kind):
            return shortened(f"{kind} {parse_literal(value)}")
        case Tagged("blueprint", _, ((_, name), *_)):
            return f"a new {name}"
        case Tagged("built", _, inner) | Tagged(
            "graft" | "tensor" | "annotated", Tagged() | Stored() as inner
        ):
            return brief(inner)
        case Tagged("graft", dict(buffers)):
            return f"other buffers: {shortened(', '.join(map(str, buffers)))}"
        case Tagged("deleted"):
            return "deleted"
    return f"{value.kind} {brief(value.value)}" if is_atom(value.value) else value.kind


def as_json(value: Tree, seen: set[int]) -> Any:
    """What JSON has no form for is described, and so is a container that was met before."""
    value = unwrapped(value)
    if isinstance(value, np.bool_ | np.number) and value.dtype.kind in "biuf":
        value = value.item()
    if type(value) in (type(None), bool, float, str) or (type(value) is int and value.bit_length() <= 256):
        return value
    if not isinstance(value, (Mapping, *SEQUENCES)) or (value and id(value) in seen):
        return brief(value)
    seen.add(id(value))
    if isinstance(value, Mapping):
        return {key if type(key) is str else brief(key): as_json(item, seen) for key, item in value.items()}
    return [as_json(item, seen) for item in value]
