"""Removing and moving what a run no longer needs. What is not the run's own stays."""

import contextlib
import fnmatch
import os
import stat
import tempfile
from collections.abc import Iterator

from ...errors import StorageError, warn
from ...snapshot import delete_snapshot, is_reserved, is_url, storage_errors, store_at
from .layout import DAMAGED, LABEL

# What file managers note about a folder, which means nothing once that is empty.
_FOLDER_NOTES = (".DS_Store", "._*", "Thumbs.db", "desktop.ini", ".directory")


class Chores:
    """Work that training can do without. A chore that fails costs one warning, however often it is tried."""

    def __init__(self) -> None:
        self._failed: set[str] = set()

    @contextlib.contextmanager
    def attempt(self, action: str, path: str) -> Iterator[None]:
        try:
            with storage_errors(action, path):
                yield
        except StorageError as error:
            if path not in self._failed:
                self._failed.add(path)
                warn(f"{error}\nThe run goes on without that.", RuntimeWarning)


def place_aside(directory: str, name: object) -> str:
    """A new, empty folder for something that the run has to pass over."""
    os.makedirs(f"{directory}/{DAMAGED}", exist_ok=True)
    return tempfile.mkdtemp(prefix=f"{name}.", dir=f"{directory}/{DAMAGED}")


def set_aside(directory: str, path: str) -> str:
    """Move a file, a folder or a link out of the run's way, and return where it is now."""
    os.rmdir(place := place_aside(directory, os.path.basename(path)))
    os.rename(path, place)
    return place


def is_protected(folder: str) -> bool:
    """Whether someone has moved this snapshot away and linked it back, or has made it read-only."""
    if is_url(folder) or not os.path.lexists(folder):
        return False
    return os.path.islink(folder) or not os.stat(folder).st_mode & stat.S_IWUSR


def remove_snapshot(folder: str) -> None:
    """Also what a killed dump or a killed removal left. The user's own files stay, in their folder."""
    store = store_at(folder)
    with storage_errors("delete", folder):
        if is_protected(folder):
            return
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if any(name == LABEL or is_reserved(name) for name in store.names()):
                store.remove(LABEL)
                delete_snapshot(folder)
    if not is_url(folder):
        with contextlib.suppress(OSError):  # NFS keeps a stub for each deleted file until it is closed
            names = store.names()
            if all(any(fnmatch.fnmatchcase(name, it) for it in _FOLDER_NOTES) for name in names):
                for name in names:
                    store.remove(name)
                os.rmdir(folder)
