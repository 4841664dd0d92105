"""In a value tree, a reference takes the place of each tensor that the framework stores itself.

A reference names its tensor by dtype, shape and checksum alone. So it does not matter what the framework
calls the tensor, and a tensor that was changed on its way back is never taken for the saved one.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ..ranks import Team
from ..snapshot import Contents, Tagged, Tree, checksum
from ..snapshot.tree import ATOMS, CONTAINERS
from .holdings import is_plain, view_of

KIND = "reference"
_SHOWN = "in the framework's files"  # what a reader without the framework's files gets
_SMALLEST = 128  # bytes; a smaller tensor takes less room than a reference to it


class Reference(NamedTuple):
    number: int  # equal for leaves that viewed the same memory in the same way
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str
    checksum: bytes
    supplied: bool  # by the script's set-up, so the framework's files need not have it


def with_references(
    contents: Contents, held: Iterable[torch.Tensor], supplied: Iterable[torch.Tensor], team: Team
) -> Contents:
    """Collective. Rank 0's tensors are the ones that count, since a framework stores only those."""
    known: dict[object, tuple[tuple[Any, ...], torch.Tensor]] = {}  # the tensor keeps its address taken

    def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
        if (view := view_of(tensor)) not in known:
            known[view] = (str(tensor.dtype), str(tuple(tensor.shape)), checksum(tensor)), tensor
        return known[view][0]

    with team.together():
        groups = (held, supplied) if team.rank == 0 else ()
        offered = [[identity(it) for it in group if it.nbytes >= _SMALLEST] for group in groups]
    in_files, in_script = ({*map(tuple, group)} for group in team.broadcast(offered))
    numbers: dict[object, int] = {}

    def refer(leaf: Any, path: str) -> Tree:
        if not is_plain(leaf) or leaf.nbytes < _SMALLEST or 0 in leaf.stride():
            return leaf
        if (key := identity(leaf)) not in in_files and key not in in_script:
            return leaf
        number = numbers.setdefault(view_of(leaf), len(numbers))
        form = leaf.dtype, tuple(leaf.shape), leaf.stride(), str(leaf.device)
        return Tagged(KIND, _SHOWN, tuple(Reference(number, *form, key[-1], key in in_script)))

    with team.together():
        return mapped(contents, refer)


def mapped(contents: Contents, convert: Callable[[Any, str], Tree]) -> Contents:
    """A copy in which `convert(leaf, path)` stands for each leaf and reference. What is shared stays so."""
    done: dict[int, Any] = {}

    def visit(value: Any, path: str) -> Tree:
        kind = type(value)
        if kind in ATOMS or kind is bytearray:
            return value
        if kind is Tagged and value.kind != KIND:
            return Tagged(value.kind, visit(value.value, path), visit(value.extra, path))
        if kind not in CONTAINERS:
            return convert(value, path)
        if kind is set or kind is frozenset:  # like keys, their members are never replaced
            return value
        if kind is tuple:
            return tuple(visit(item, path) for item in value)
        if id(value) not in done:
            result = done[id(value)] = copy.copy(value)
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if type(item) not in ATOMS:
                    result[key] = visit(item, f"{path}.{key}")
        return done[id(value)]

    objects, own = (
        {name: visit(tree, name) for name, tree in named.items()}
        for named in (contents.objects, contents.own)
    )
    return Contents(contents.header, objects, own)
