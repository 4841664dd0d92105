"""A directory of numbered snapshots, as a run keeps them, stands for its newest."""

import contextlib
import os
import re

from ...errors import warn
from ..storage.store import PathLike, normalise, storage_errors, store_at
from .commit import is_committed

SERIES = "snapshot"


def is_snapshot(path: PathLike) -> bool:
    """Whether a dump was ever committed at `path`, a directory or a URL; or it is a run that has a snapshot.

    A damaged snapshot counts, so that `load` raises and no run starts over unawares. For the same reason
    a place that cannot be looked at raises `StorageError`.
    """
    return is_committed(path) or newest_number(normalise(path)) >= 0 or _is_lost(_latest(normalise(path)))


def meant_by(path: PathLike) -> str:
    """The snapshot that `path` stands for. Its own comes first, if a run directory has been dumped to."""
    path = normalise(path)
    if _is_lost(path) or is_committed(path):
        return path
    number, latest = newest_number(path), _latest(path)
    if number < 0:
        return latest if _is_lost(latest) else path
    newest = f"{path}/{SERIES}/{number}"
    if _is_lost(latest):
        warn(f"{latest!r} points to {os.readlink(latest)!r}, which is gone. Taking {newest!r}.")
    return newest


def newest_number(path: str) -> int:
    """Of the committed snapshots in a run directory, or -1."""
    numbers = reversed(numbers_in(f"{path}/{SERIES}"))
    return next((number for number in numbers if is_committed(f"{path}/{SERIES}/{number}")), -1)


def numbers_in(folder: str, suffix: str = "") -> list[int]:
    """The numbers that are names in the folder, in order."""
    pattern = re.compile(rf"(0|[1-9][0-9]*){re.escape(suffix)}")
    with storage_errors("look at", folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return sorted(int(match[1]) for match in map(pattern.fullmatch, store_at(folder).names()) if match)
    return []


def _latest(path: str) -> str:
    return f"{path}/{SERIES}/latest"


def _is_lost(link: str) -> bool:
    return os.path.islink(link) and not os.path.exists(link)
