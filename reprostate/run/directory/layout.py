"""The layout of a run directory, and reading one, here or at a URL, without a `State` or the lock."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Collection
from typing import Any, NamedTuple

from ...errors import CorruptSnapshotError, ReprostateError, SnapshotNotFoundError, StorageError, warn
from ...snapshot import (
    PathLike,
    Secret,
    delete_snapshot,
    is_snapshot,
    normalise,
    open_snapshot,
    storage_errors,
    store_at,
)
from ..arguments.retention import Patience

ABORT = "abort.txt"
BEST = "best"
CONFIG = "config.json"
DAMAGED = "damaged"
LABEL = "run.json"  # in a snapshot's folder
LOCK = "run.lock"
SEED = "seed.json"
SNAPSHOTS = "snapshot"
LATEST = f"{SNAPSHOTS}/latest"
STARTS = "starts"
TRAILS = "trails"

_MAX_SIZE = 1 << 30


class RunSnapshot(NamedTuple):
    """A committed snapshot of a run. `step` is None if nothing readable tells it."""

    number: int
    path: str
    step: int | None
    score: float | None
    stopped: bool = False


class Notes(NamedTuple):
    """What a run keeps in the header of each of its snapshots. One that no `Run` wrote has the defaults."""

    score: float | None = None
    stopped: bool = False
    patience: Patience = (None, 0)
    iterates: bool = True  # false if the script has a loop of its own
    elapsed: float = 0.0
    metrics: dict[str, Any] | None = None  # where the files stood
    audit: bytes | None = None  # the secret of its trail

    @classmethod
    def of(cls, header: dict[str, Any]) -> "Notes":
        return cls(**{name: value for name, value in header.get("notes", {}).items() if name in cls._fields})


def is_run(path: PathLike) -> bool:
    """Whether `path` is a run directory: one of `Run`'s, or one of nauka's."""
    path = normalise(path)
    return bool(start_numbers(path) or snapshot_numbers(path))


def list_snapshots(path: PathLike, key: Secret | None = None) -> list[RunSnapshot]:
    """The committed snapshots, oldest first. They are not checked, so damaged ones are listed too."""
    path = normalise(path)
    folders = {number: snapshot_path(path, number) for number in snapshot_numbers(path)}
    return [_entry(number, folder, key) for number, folder in folders.items() if is_snapshot(folder)]


def newest_snapshot(path: PathLike) -> str:
    """The path of the newest committed snapshot."""
    if (number := newest_number(path := normalise(path))) < 0:
        raise SnapshotNotFoundError(f"The run {path!r} holds no snapshot.")
    return snapshot_path(path, number)


def newest_number(path: str) -> int:
    """Of the committed snapshots, or -1."""
    numbers = reversed(snapshot_numbers(path))
    return next((number for number in numbers if is_snapshot(snapshot_path(path, number))), -1)


def broken_link(link: str) -> str | None:
    """What is wrong with a link that should lead to a snapshot."""
    if os.path.islink(link) and not (os.path.exists(link) and is_snapshot(link)):
        return f"{link!r} points to {os.readlink(link)!r}, which is gone or holds no snapshot"
    return None


def place_aside(path: str, name: object) -> str:
    """A new, empty folder for something that the run has to pass over."""
    os.makedirs(f"{path}/{DAMAGED}", exist_ok=True)
    return tempfile.mkdtemp(prefix=f"{name}.", dir=f"{path}/{DAMAGED}")


def read_config(path: PathLike) -> dict[str, Any] | None:
    """The config of the first start, or None if there is no `config.json`."""
    return read_json(normalise(path), CONFIG)


def read_starts(path: PathLike) -> list[dict[str, Any]]:
    """The record of each start, oldest first."""
    path = normalise(path)
    return [start for number in start_numbers(path) if (start := read_start(path, number))]


def read_start(path: str, number: int) -> dict[str, Any]:
    try:
        return read_json(f"{path}/{STARTS}", f"{number}.json") or {}
    except CorruptSnapshotError:  # no run depends on the record of an earlier start
        return {}


def snapshot_path(path: str, number: int) -> str:
    return f"{path}/{SNAPSHOTS}/{number}"


def snapshot_numbers(path: str) -> list[int]:
    """The numbered folders, committed or not."""
    return _numbers(f"{path}/{SNAPSHOTS}", "")


def start_numbers(path: str) -> list[int]:
    return _numbers(f"{path}/{STARTS}", ".json")


def read_json(folder: str, name: str) -> dict[str, Any] | None:
    with storage_errors("read", f"{folder}/{name}"):
        try:
            value = json.loads(store_at(folder).read(name, _MAX_SIZE))
        except FileNotFoundError:
            return None
        except ValueError:
            value = None
    if not isinstance(value, dict):
        raise CorruptSnapshotError(f"{folder + '/' + name!r} is not a JSON object. Mend it, or remove it.")
    return value


def write_label(folder: str, entry: RunSnapshot) -> None:
    write_json(folder, LABEL, {"step": entry.step, "score": entry.score, "stopped": entry.stopped})


def remove_snapshots(directory: str, kept: Collection[int]) -> None:
    """Remove all other numbered folders, with what killed dumps and killed removals left."""
    for number in set(snapshot_numbers(directory)).difference(kept):
        folder = snapshot_path(directory, number)
        with storage_errors("delete", folder):
            store_at(folder).remove(LABEL)
        delete_snapshot(folder)


def write_json(folder: str, name: str, value: dict[str, Any]) -> None:
    write_bytes(folder, name, json.dumps(value, indent=2).encode() + b"\n")


def write_bytes(folder: str, name: str, data: bytes) -> None:
    """Create or replace a file in one step, durably."""
    store = store_at(folder)
    with storage_errors("write", f"{folder}/{name}"):
        store.create()
        store.publish(name, data)
        store.sync()


def _numbers(folder: str, suffix: str) -> list[int]:
    pattern = re.compile(rf"(0|[1-9][0-9]*){re.escape(suffix)}")
    with storage_errors("look at", folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return sorted(int(match[1]) for match in map(pattern.fullmatch, store_at(folder).names()) if match)
    return []


def _entry(number: int, folder: str, key: Secret | None) -> RunSnapshot:
    """The label needs no key and may be newer than the header, but a kill can come before it is written."""
    try:
        if label := read_json(folder, LABEL):
            return RunSnapshot(number, folder, label["step"], label["score"], label["stopped"])
    except (CorruptSnapshotError, KeyError):
        warn(
            f"'{folder}/{LABEL}' is damaged, so a score that was given after a loop is lost.", RuntimeWarning
        )
    try:
        with open_snapshot(folder, key=key) as reader:
            notes, step = Notes.of(reader.header), reader.header["steps_done"]
    except StorageError:
        raise
    except ReprostateError:
        return RunSnapshot(number, folder, None, None)
    return RunSnapshot(number, folder, step, notes.score, notes.stopped)
