"""A copy of a growing file on storage that cannot append.

The copy is a file of the same name, and pieces beside it. A piece is named for the length and the hash of
all that precedes it. So one that has been superseded is never reached, and a crash leaves the old or the new.
"""

import contextlib
import re

import xxhash

from ...snapshot import storage_errors, store_at
from .layout import write_bytes

_ANY_SIZE = 1 << 62
_PIECE = re.compile(r"(.+)\.[0-9]+-[0-9a-f]{16}\.piece")


class GrowingCopy:
    """Each piece is longer than the next, as in a binary counter, so there are few of them."""

    def __init__(self, folder: str, name: str) -> None:
        self._folder, self._name = folder, name
        self._starts: list[int] = []
        self._end = _piece(name, b"")  # the name that a further piece would have
        self._size = 0

    @property
    def is_split(self) -> bool:
        return len(self._starts) != 1

    def update(self, data: bytes, whole: bool = False) -> None:
        view, starts, start = memoryview(data), self._starts, self._size
        self._starts = []  # after a failure, it is not known what is there
        if whole or not starts or _piece(self._name, view[:start]) != self._end:
            starts, start = [], 0
        while starts and start - starts[-1] <= len(data) - start:
            start = starts.pop()
        starts.append(start)
        write_bytes(self._folder, _piece(self._name, view[:start]) if start else self._name, data[start:])
        self._starts, self._size, self._end = starts, len(data), _piece(self._name, view)
        _remove_pieces(self._folder, self._name, {_piece(self._name, view[:it]) for it in starts})


def read_whole(folder: str, name: str) -> bytes:
    """The file and its pieces, if it has any."""
    store = store_at(folder)
    data = store.read(name, _ANY_SIZE)
    with contextlib.suppress(FileNotFoundError):
        while more := store.read(_piece(name, data), _ANY_SIZE):
            data += more
    return data


def join_pieces(folder: str) -> None:
    """Make plain files again, in a run directory that came from a mirror."""
    with storage_errors("join the metrics of", folder):
        for name in {match[1] for match in map(_PIECE.fullmatch, store_at(folder).names()) if match}:
            with contextlib.suppress(FileNotFoundError):
                write_bytes(folder, name, read_whole(folder, name))
            _remove_pieces(folder, name, set())


def _piece(name: str, before: bytes | memoryview) -> str:
    return f"{name}.{len(before)}-{xxhash.xxh3_64_hexdigest(before)}.piece"


def _remove_pieces(folder: str, name: str, kept: set[str]) -> None:
    store = store_at(folder)
    for match in map(_PIECE.fullmatch, store.names()):
        if match and match[1] == name and match[0] not in kept:
            store.remove(match[0])
