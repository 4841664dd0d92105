"""msgpack as the format uses it, and the tags of the tree's nodes."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any

import msgpack

from ...errors import CorruptSnapshotError, ReprostateError
from ..tree import FACTORIES

MAX_DEPTH = 100
MAX_DIMENSIONS = 64

# These stand for themselves. Every other node is an array that begins with its tag.
NATIVE = frozenset({type(None), bool, int, float, str, bytes})
SEQUENCES: dict[type, str] = {
    list: "list",
    tuple: "tuple",
    set: "set",
    frozenset: "frozenset",
    deque: "deque",
}
MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered", Counter: "counter", defaultdict: "default"}
PATHS: dict[type, str] = {PosixPath: "path", PurePosixPath: "posix", PureWindowsPath: "windows"}
FACTORY_NAMES = {factory: factory and factory.__name__ for factory in FACTORIES}


def pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, default=_pack_integer, unicode_errors="surrogatepass")
    return packed


def unpack(data: bytes) -> Any:
    """Arrays come back as tuples. No length inside `data` can claim more memory than `data` could fill."""
    return msgpack.unpackb(data, use_list=False, ext_hook=_unpack_integer, unicode_errors="surrogatepass")


def _pack_integer(value: int) -> Any:
    return msgpack.ExtType(0, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))


def _unpack_integer(code: int, data: bytes) -> int:
    require(code == 0, "an unknown extension type")
    return int.from_bytes(data, "little", signed=True)


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def sizes(values: Any) -> tuple[int, ...]:
    """`values`, if they can be a shape or an offset."""
    require(type(values) is tuple and len(values) <= MAX_DIMENSIONS, "not a shape")
    for value in values:
        if type(value) is not int or not 0 <= value < 1 << 62:
            raise ValueError("not a size")
    return tuple(values)


@contextmanager
def parsing(file: str) -> Iterator[None]:
    """Whatever goes wrong in making sense of a file's contents is damage to that file."""
    try:
        yield
    except (ReprostateError, MemoryError, Warning):
        raise
    except Exception as error:
        raise CorruptSnapshotError(f"{file!r} is damaged: {error}. Load an earlier snapshot.") from error
