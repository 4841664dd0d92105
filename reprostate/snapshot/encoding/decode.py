"""msgpack -> value tree, with a `Stored` for each leaf. The input is not trusted."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..tensors.allocation import row_major
from ..tensors.dtypes import data_dtype, numpy_dtype, torch_dtype
from ..tree import Stored, Tagged, Tree
from .blobs import Extent
from .wire import FACTORY_NAMES, MAPPINGS, MAX_DEPTH, NATIVE, PATHS, SEQUENCES, require, sizes, unpack

_TYPES: dict[str, Any] = {tag: kind for kind, tag in (SEQUENCES | MAPPINGS | PATHS).items()}
_FACTORIES = {name: factory for factory, name in FACTORY_NAMES.items()}


class ShardBlock(NamedTuple):
    """Where one rank's part of a sharded tensor lies, in the tensor and in the files."""

    name: tuple[str, str, str]  # section, object and key: the same on every rank
    offset: tuple[int, ...]
    local: Stored
    extent: Extent


class Composite(NamedTuple):
    """A sparse or quantized tensor."""

    form: str
    settings: tuple[Any, ...]
    parts: list[Stored]


Source = Extent | ShardBlock | Composite


class Decoder:
    """Decodes the trees of one rank, in the order in which they were encoded."""

    def __init__(self, devices: Sequence[str] = (), extents: Sequence[Extent] = ()) -> None:
        self.sources: dict[Stored, Source] = {}
        self.blocks: dict[tuple[str, str, str], Stored] = {}
        self._devices = [str(torch.device(device)) for device in devices]
        self._extents: Iterator[Extent] = iter(extents)
        self._numbered: list[Any] = []
        self._shards: dict[Any, Stored] = {}
        self._owner = ("", "")

    def decode(self, section: str, name: str, data: bytes) -> Tree:
        self._owner = section, name
        return self._value(unpack(data), 0)

    def _value(self, node: Any, depth: int) -> Tree:
        if type(node) in NATIVE:
            return node
        require(type(node) is tuple and depth <= MAX_DEPTH, "a malformed or too deeply nested value")
        tag, rest = node[0], node[1:]
        match tag:
            case "tensor":
                dtype, shape, strides, device = rest
                leaf = self._dense(torch_dtype(dtype), shape, sizes(strides), self._devices[device])
                return self._number(leaf)
            case "tuple" | "frozenset":
                return _TYPES[tag](self._values(rest, depth))
            # A mutable container gets its number before its items are read, since they may refer to it.
            case "list" | "deque":
                sequence = self._number([] if tag == "list" else deque(maxlen=rest[0]))
                sequence.extend(self._values(rest[tag == "deque" :], depth))
                return sequence
            case "set":
                members = self._number(set())
                members.update(self._values(rest, depth))
                return members
            case "dict" | "ordered" | "counter" | "default":
                mapping = self._number(
                    defaultdict(_FACTORIES[rest[0]]) if tag == "default" else _TYPES[tag]()
                )
                items = self._values(rest[tag == "default" :], depth)
                for key, item in zip(items[::2], items[1::2], strict=True):
                    mapping[key] = item
                return mapping
            case "ref":
                return self._numbered[sizes(rest)[0]]
            case "tagged":
                kind, value, extra = self._values(rest, depth)
                require(type(kind) is str, "a malformed kind")
                return Tagged(kind, value, extra)
            case "array":
                dtype, shape, strides = rest
                sizes(tuple(map(abs, strides)))
                return self._number(self._dense(data_dtype(dtype), shape, strides, "cpu"))
            case "shard":
                key, shape, offset, block = rest
                return self._shard(key, sizes(shape), sizes(offset), self._value(block, depth))
            case "composite":
                return self._number(self._composite(*rest))
            case "bytearray":
                require(type(rest[0]) is bytes, "a malformed bytearray")
                return self._number(bytearray(rest[0]))
        return _atom(tag, rest)

    def _values(self, nodes: tuple[Any, ...], depth: int) -> Sequence[Tree]:
        if NATIVE.issuperset(map(type, nodes)):
            return nodes
        return [node if type(node) in NATIVE else self._value(node, depth + 1) for node in nodes]

    def _number(self, value: Any) -> Any:
        self._numbered.append(value)
        return value

    def _dense(self, dtype: Any, shape: Any, strides: tuple[int, ...], device: str) -> Stored:
        extent = next(self._extents, None)
        if extent is None or extent.nbytes != math.prod(sizes(shape)) * dtype.itemsize:
            raise ValueError("a tensor does not fit its bytes")
        require(len(strides) == len(shape), "strides do not fit their shape")
        require(not str(dtype).startswith("torch.q"), "a quantized tensor lacks its scale")
        stored = Stored(dtype, shape, strides, device)
        self.sources[stored] = extent
        return stored

    def _composite(self, dtype: str, shape: Any, device: int, form: str, settings: Any, parts: Any) -> Stored:
        stored = Stored(torch_dtype(dtype), sizes(shape), (), self._devices[device], dense=False)
        dense = [self._dense(torch_dtype(kind), size, row_major(sizes(size)), "cpu") for kind, size in parts]
        require(dense, "a tensor has no parts")
        self.sources[stored] = Composite(form, settings, dense)
        return stored

    def _shard(self, key: str, shape: tuple[int, ...], offset: tuple[int, ...], local: Stored) -> Stored:
        extent = self.sources[local]
        if not isinstance(extent, Extent) or not isinstance(local.dtype, torch.dtype):
            raise ValueError("a shard is not a dense tensor")
        edges = zip(offset, local.shape, shape, strict=True)
        require(
            all(start + size <= end for start, size, end in edges) or not extent.nbytes, "a shard is outside"
        )
        name = (*self._owner, key)
        stored = self._shards.get((local, shape, offset))
        if stored is None:
            stored = Stored(local.dtype, shape, row_major(shape), local.device, sharded=True)
            self._shards[local, shape, offset] = stored
            self.sources[stored] = ShardBlock(name, offset, local, extent)
        self.blocks[name] = stored
        return stored


def _atom(tag: str, rest: tuple[Any, ...]) -> Any:
    match tag, rest:
        case "complex", (float(real), float(imaginary)):
            return complex(real, imaginary)
        case "range", (start, stop, step):
            return range(start, stop, step)
        case "size", _:
            return torch.Size(rest)
        case "dtype", (name,):
            return torch_dtype(name)
        case "device", (str(name),):
            return torch.device(name)
        case (("path" | "posix" | "windows"), (text,)):
            return _TYPES[tag](text)
        case "numpy_dtype", (description,):
            return numpy_dtype(description)
        case "scalar", (description, bytes(data)):
            dtype = data_dtype(description)
            require(len(data) == dtype.itemsize, "a scalar does not fit its bytes")
            return np.ndarray((), dtype, bytearray(data))[()]
    raise ValueError("a value of an unknown type")
