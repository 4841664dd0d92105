"""Value tree -> msgpack, and the list of dense blobs that its tensors and arrays consist of."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from ...errors import UnsupportedStateError
from ..tensors.allocation import row_major
from ..tensors.composite import can_take_apart, take_apart
from ..tensors.dense import Dense
from ..tensors.dtypes import CODES, TORCH_NAMES, describe_numpy
from ..tree import Shard, Stack, Tagged, Tree
from .blobs import Blob
from .wire import FACTORY_NAMES, MAPPINGS, MAX_DEPTH, MAX_DIMENSIONS, NATIVE, PATHS, SEQUENCES, pack

_TENSORS = (torch.Tensor, torch.nn.Parameter)
_KEY_LIMIT = 1000


class Encoder:
    """Encodes the trees of one rank, in order: a later tree may refer back to an earlier one."""

    def __init__(self) -> None:
        self.blobs: list[Blob] = []
        self.devices: dict[torch.device, int] = {}  # numbered, so that all ranks' trees come out equal
        self._numbers: dict[Hashable, int] = {}  # of the mutable containers and leaves met so far
        self._owner = ""
        self._keys: dict[str, dict[str, int]] = {}  # by owner: an object may be named like an own tree
        self._shard_keys: dict[str, int] = {}

    def encode(self, name: str, tree: Tree) -> bytes:
        self._owner, self._shard_keys = name, {}
        self._keys.setdefault(name, {"__metadata__": 0})
        node = self._node(tree, "", 0)
        try:
            return pack(node)
        except ValueError as error:  # 4 GiB in one string
            raise self._refusal("", str(error)) from None

    def _node(self, value: Tree, path: str, depth: int) -> Any:
        """`path` is empty, or the keys that lead here with a dot after each."""
        kind = type(value)
        if kind in NATIVE:
            return value
        if kind in _TENSORS:
            return self._tensor(value, path)
        if depth >= MAX_DEPTH:
            raise self._refusal(path, f"it is nested more than {MAX_DEPTH} deep")
        depth += 1
        if kind in SEQUENCES:
            if kind is not tuple and kind is not frozenset and (earlier := self._earlier(id(value))):
                return earlier
            head = ("deque", value.maxlen) if kind is deque else (SEQUENCES[kind],)
            if NATIVE.issuperset(map(type, value)):
                return (*head, *value)
            return (*head, *[self._node(item, f"{path}{at}.", depth) for at, item in enumerate(value)])
        if kind in MAPPINGS:
            return self._earlier(id(value)) or self._mapping(value, path, depth)
        if kind is Tagged:
            inner = self._node(value.value, path, depth)
            return "tagged", value.kind, inner, self._node(value.extra, f"{path}@extra.", depth)
        if kind is np.ndarray:
            return self._array(value, path)
        if kind is Shard:
            block = self._tensor(value.local, path)
            key = _unique(path[:-1], self._shard_keys)
            return "shard", key, tuple(value.shape), tuple(value.offset), block
        if kind is Stack:
            return self._stack(value, path)
        if kind is bytearray:
            return self._earlier(id(value)) or ("bytearray", bytes(value))
        try:
            return encode_atom(value)
        except UnsupportedStateError as error:
            raise self._refusal(path, str(error)) from None

    def _mapping(self, value: Any, path: str, depth: int) -> list[Any]:
        node: list[Any] = [MAPPINGS[type(value)]]
        if type(value) is defaultdict:
            if value.default_factory not in FACTORY_NAMES:
                raise self._refusal(path, f"its default_factory, {value.default_factory!r}, is code")
            node.append(FACTORY_NAMES[value.default_factory])
        for key, item in value.items():
            node.append(key if type(key) in NATIVE else self._node(key, f"{path}@key.", depth))
            node.append(item if type(item) in NATIVE else self._node(item, f"{path}{key}.", depth))
        return node

    def _tensor(self, tensor: torch.Tensor, path: str) -> Any:
        if type(tensor) not in _TENSORS or tensor.is_meta or tensor.is_nested:
            raise self._refusal(path, "a meta tensor, a nested tensor or a subclass has no plain bytes")
        device = self.devices.setdefault(tensor.device, len(self.devices))
        dtype, shape = tensor.dtype, tuple(tensor.shape)
        if len(shape) > MAX_DIMENSIONS:
            raise self._refusal(path, f"it has {len(shape)} dimensions, and the limit is {MAX_DIMENSIONS}")
        if tensor.layout != torch.strided or tensor.is_quantized:
            if not can_take_apart(tensor):
                raise self._refusal(path, f"its layout, {tensor.layout}, is opaque")
            if earlier := self._earlier(id(tensor)):
                return earlier
            form, settings, parts = take_apart(tensor)
            for name, part in parts.items():
                self._add(part, f"{path}@{name}.", tuple(part.shape))
            described = [(TORCH_NAMES[part.dtype], tuple(part.shape)) for part in parts.values()]
            return "composite", TORCH_NAMES[dtype], shape, device, form, settings, described
        strides = tensor.stride()
        identity: Hashable = id(tensor)
        if 0 not in shape:
            if not tensor.untyped_storage().nbytes():
                raise self._refusal(path, "its storage has been freed")
            identity = tensor.data_ptr(), device, dtype, shape, strides, tensor.is_conj(), tensor.is_neg()
        if earlier := self._earlier(identity):
            return earlier
        self._add(tensor, path, shape)
        return "tensor", TORCH_NAMES[dtype], shape, strides, device

    def _array(self, array: np.ndarray[Any, Any], path: str) -> Any:
        dtype, size = array.dtype, array.itemsize or 1
        if dtype.hasobject:
            raise self._refusal(path, "it is a NumPy array of Python objects")
        identity = (array.ctypes.data, dtype, array.shape, array.strides) if array.size else id(array)
        if earlier := self._earlier(identity):
            return earlier
        self._add(array, path, array.shape)
        strides = [step // size for step in array.strides]
        if any(step % size for step in array.strides):  # a field of a record array
            strides = [math.prod(array.shape[dim + 1 :]) for dim in range(array.ndim)]
        return "array", describe_numpy(dtype), array.shape, strides

    def _stack(self, stack: Stack, path: str) -> Any:
        """A reader cannot tell it from one tensor or array."""
        if earlier := self._earlier(id(stack)):
            return earlier
        dtype, shape = stack.dtype, stack.shape
        self._add(stack, path, shape)
        if isinstance(dtype, np.dtype):
            return "array", describe_numpy(dtype), shape, row_major(shape)
        device = self.devices.setdefault(stack.items[0].device, len(self.devices))
        return "tensor", TORCH_NAMES[dtype], shape, row_major(shape), device

    def _add(self, data: Dense | Stack, path: str, shape: tuple[int, ...]) -> None:
        code = CODES.get(data.dtype)
        if code is None:
            code, shape = "U8", (*shape, data.dtype.itemsize)
        key = _unique(path[:-1] or self._owner, self._keys[self._owner])
        self.blobs.append(Blob(len(self.blobs), self._owner, key, code, shape, data.nbytes, data))

    def _earlier(self, identity: Hashable) -> tuple[str, int] | None:
        """A reference to the same thing met before. Otherwise it gets the next number."""
        count = len(self._numbers)
        number = self._numbers.setdefault(identity, count)
        return None if number == count else ("ref", number)

    def _refusal(self, path: str, reason: str) -> UnsupportedStateError:
        where = f"{self._owner}.{path}"[:-1]
        return UnsupportedStateError(f"Cannot save {where[:200]!r}: {reason}. Keep plain data there instead.")


def _unique(key: str, taken: dict[str, int]) -> str:
    key = key[:_KEY_LIMIT].encode(errors="backslashreplace").decode()  # JSON has no lone surrogates
    while key in taken:
        taken[key] += 1
        key = f"{key}#{taken[key]}"
    taken[key] = 0
    return key


def encode_atom(value: Any) -> tuple[Any, ...]:
    """The node for an immutable value that msgpack has no type for."""
    kind = type(value)
    if kind is complex:
        return "complex", value.real, value.imag
    if kind is range:
        return "range", value.start, value.stop, value.step
    if kind is torch.Size:
        return "size", *value
    if kind is torch.dtype:
        return "dtype", TORCH_NAMES[value]
    if kind is torch.device:
        return "device", str(value)
    if kind in PATHS:
        return PATHS[kind], str(value)
    if isinstance(value, np.dtype):
        return "numpy_dtype", describe_numpy(value)
    if isinstance(value, np.generic) and not value.dtype.hasobject:
        return "scalar", describe_numpy(value.dtype), value.tobytes()[: value.dtype.itemsize]
    raise UnsupportedStateError(f"a {kind.__module__}.{kind.__qualname__} is not plain data")
