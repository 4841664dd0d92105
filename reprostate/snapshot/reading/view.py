"""`Snapshot`: reading without a `State`."""

import contextlib
import copy
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from ...errors import MismatchError, SnapshotNotFoundError
from ...observers import observers
from ...ranks import Team
from ..encoding.columns import plain_rows
from ..encoding.wire import MAPPINGS, NATIVE, SEQUENCES, parsing
from ..files.crypto import Secret
from ..files.manifest import Manifest
from ..storage.names import MANIFEST
from ..storage.store import PathLike, storage_errors
from ..tensors.dense import CPU
from ..tree import COLUMNS, CONTAINERS, Stored, Tagged, Tree
from .catalog import stored_in
from .meanings import Meanings
from .opening import open_reader
from .reader import Reader

Untag = Callable[[Tagged], Tree]


class Snapshot:
    """A read-only view of the snapshot at `path`, a directory or a URL. It needs no `State` and no GPU.

    It shows the snapshot as it was when opened. If a dump replaces that, a read gives the old values or
    raises `StorageError`, never a mixture.

    Args:
        path: What was given to `dump`, or a run directory for its newest snapshot.
        key: The 32 bytes or the passphrase, if it is encrypted.
    """

    def __init__(self, path: PathLike, key: Secret | None = None) -> None:
        self._reader = open_reader(path, key, None, Team())
        for observer in observers():
            observer.snapshot_opened()

    def __repr__(self) -> str:
        return f"Snapshot({self._reader.path!r})"

    @property
    def names(self) -> list[str]:
        """The names of the registered objects."""
        return list(self._reader.contents().objects)

    @property
    def seed(self) -> int | str:
        """The seed of the `State`."""
        seed: int | str = self._header("seed")
        return seed

    @property
    def steps_done(self) -> int:
        """How many steps were complete."""
        steps: int = self._header("steps_done")
        return steps

    @property
    def info(self) -> dict[Any, Any]:
        """Rank 0's `state.info`."""
        info: dict[Any, Any] = self._plain(self._reader.contents().own.get("info", {}))
        return info

    def read(self, name: str) -> Any:
        """One object's state, checked, on the CPU: for a module, what its `load_state_dict` takes.

        Sharded tensors come whole. Of anything else that differs between ranks, this is rank 0's.
        Of a plain object that set-up made, it is a dict of the attributes that training has changed.
        """
        reader = self._reader
        if name not in reader.contents().objects:
            raise MismatchError(f"The snapshot {reader.path!r} holds no {name!r}. It holds {self.names}.")
        tree = reader.contents().objects[name]
        if not (isinstance(tree, Tagged) and tree.kind == "partition"):
            return self._plain(tree)
        merged = self._plain(tree)
        for rank in range(1, reader.world_size):
            _merge(merged, self._plain(reader.contents(rank).objects.get(name, {}), rank))
        return merged

    def check(self) -> None:
        """Read every file, and raise `CorruptSnapshotError`, naming it, if one is damaged or missing."""
        held = self._reader.held
        with storage_errors("read", self._reader.path), contextlib.suppress(SnapshotNotFoundError):
            if Manifest.read(held.store).checksum == held.checksum:
                held.close()  # what counts is what the files' names lead to now
        held.checked.clear()
        self._reader.check()

    def _header(self, name: str) -> Any:
        with parsing(self._reader.catalog.file):
            return self._reader.header[name]

    def _plain(self, tree: Tree, rank: int = 0) -> Any:
        with parsing(self._reader.catalog.file):
            meanings = Meanings(self._reader.contents(rank))
        return read_plain(self._reader, tree, meanings)


def read_plain(reader: Reader, tree: Tree, meanings: Meanings | None = None) -> Any:
    """The values of one of the reader's trees. Without `meanings` they are a tree too, with no tags."""
    untag: Untag = meanings.of if meanings else attrgetter("value")
    with parsing(file := f"{reader.path}/{MANIFEST}"):
        wanted = dict.fromkeys(stored_in([tree], untag), CPU)
    copier = _Copier(reader.read(wanted), meanings.of_key if meanings else untag)
    with parsing(file):
        return copier.copy(tree, untag)


class _Copier:
    def __init__(self, leaves: dict[Stored, Any], untag_key: Untag) -> None:
        self._leaves, self._untag_key = leaves, untag_key
        self._done: dict[int, Any] = {}

    def copy(self, value: Tree, untag: Untag) -> Any:
        """The tree with its leaves read, and with no `Tagged`."""
        kind, done = type(value), self._done
        if kind in NATIVE:
            return value
        if kind is Stored:
            return self._leaves[value]
        if kind is Tagged and value.kind == COLUMNS:
            if id(value.value) not in done:
                done[id(value.value)] = plain_rows(self.copy(value.value, untag))
            return done[id(value.value)]
        if kind is Tagged:
            return self.copy(untag(value), untag)
        untag = self._untag_key if kind is set or kind is frozenset else untag
        if kind is tuple or kind is frozenset:
            return kind([self.copy(item, untag) for item in value])
        if kind not in CONTAINERS:
            return value
        if id(value) in done:
            return done[id(value)]
        result = done[id(value)] = copy.copy(value)
        if kind in MAPPINGS:
            result.clear()
            for key, item in value.items():
                result[self.copy(key, self._untag_key)] = self.copy(item, untag)
        elif kind in SEQUENCES:
            result.clear()
            (result.update if kind is set else result.extend)([self.copy(item, untag) for item in value])
        return result


def _merge(merged: Any, part: Any) -> None:
    """Add the entries that `merged` lacks, at any depth."""
    if isinstance(merged, dict) and isinstance(part, dict):
        for key, value in part.items():
            if merged.setdefault(key, value) is not value:
                _merge(merged[key], value)
