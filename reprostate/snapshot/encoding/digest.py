"""A fingerprint of a value tree's exact bits and types."""

from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
import xxhash

from ...errors import UnsupportedStateError
from ..tensors.composite import take_apart
from ..tensors.dense import checksum
from ..tensors.dtypes import TORCH_NAMES, describe_numpy
from ..tree import Shard, Stack, Tagged, Tree
from .encode import encode_atom
from .wire import FACTORY_NAMES, MAPPINGS, MAX_DEPTH, NATIVE, SEQUENCES, pack


def digest(tree: Tree) -> str:
    """Equal for equal bits and types, whatever the strides, devices, aliasing, and order of sets and dicts.

    An `OrderedDict`'s order counts. A `Shard` stands for its local block.
    """
    return xxhash.xxh3_128_hexdigest(pack(_canonical(tree, [])))


def _canonical(value: Tree, above: list[int]) -> Any:
    kind = type(value)
    if kind in NATIVE:
        return value
    if kind is Shard:
        return _canonical(value.local, above)
    if kind is Stack:
        return "stack", str(value.dtype), value.shape, checksum(value)
    if isinstance(value, torch.Tensor):
        head = TORCH_NAMES[value.dtype], tuple(value.shape)
        if value.layout == torch.strided and not value.is_quantized:
            if value.is_meta or kind not in (torch.Tensor, torch.nn.Parameter):
                raise UnsupportedStateError("A meta tensor or a tensor subclass has no bits to digest.")
            return "tensor", *head, checksum(value)
        form, settings, parts = take_apart(value)
        return form, *head, settings, [_canonical(part, above) for part in parts.values()]
    if kind is np.ndarray and not value.dtype.hasobject:
        return "array", describe_numpy(value.dtype), value.shape, checksum(value)
    if kind is bytearray:
        return "bytearray", bytes(value)
    if kind is not Tagged and kind not in SEQUENCES and kind not in MAPPINGS:
        return encode_atom(value)
    if id(value) in above:
        return "cycle", len(above) - above.index(id(value))
    if len(above) >= MAX_DEPTH:
        raise UnsupportedStateError(f"Cannot digest a value that is nested more than {MAX_DEPTH} deep.")
    above.append(id(value))
    node = _container(value, above)
    above.pop()
    return node


def _container(value: Tree, above: list[int]) -> Any:
    kind = type(value)
    if kind is Tagged:
        return "tagged", value.kind, _canonical(value.value, above), _canonical(value.extra, above)
    if kind in MAPPINGS:
        pairs = [(_canonical(key, above), _canonical(item, above)) for key, item in value.items()]
        factory = FACTORY_NAMES.get(value.default_factory) if kind is defaultdict else None
        return MAPPINGS[kind], factory, pairs if kind is OrderedDict else sorted(map(pack, pairs))
    plain = NATIVE.issuperset(map(type, value))
    items = list(value) if plain else [_canonical(item, above) for item in value]
    if kind is set or kind is frozenset:
        items = sorted(map(pack, items))
    return SEQUENCES[kind], value.maxlen if kind is deque else None, items
