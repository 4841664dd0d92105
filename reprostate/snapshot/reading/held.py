"""The files of one manifest, held open so that they stay the same if the snapshot is replaced."""

import contextlib
import resource
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator

from ..encoding.blobs import DataFile
from ..files.commit import open_file, was_replaced
from ..files.crypto import MasterKey
from ..files.data import OpenFile
from ..storage.store import Store, is_url
from ..threads import IO_THREADS, in_parallel

Progress = Callable[[int, int], None]  # bytes done, bytes in all

_all_held: "weakref.WeakSet[OpenFile]" = weakref.WeakSet()  # by the whole process


class HeldFiles:
    """Beyond a share of the process's descriptors, files are opened by name, and a replacement raises."""

    def __init__(self, store: Store, checksum: bytes, key: MasterKey | None) -> None:
        self.store, self.checksum, self.key = store, checksum, key
        self.checked: dict[DataFile, Hashable] = {}  # with the stamp that it had then
        self._open: dict[str, OpenFile] = {}
        weakref.finalize(self, _close_all, self._open)

    def close(self) -> None:
        _close_all(self._open)

    def hold(self, files: Iterable[DataFile]) -> bool:
        """Open the files ahead, where that is cheap. False if it is too late: the snapshot was replaced."""
        if not is_url(self.store.path):
            for file in files:
                if file.name not in self._open and room():
                    try:
                        self.keep(file, OpenFile(self.store, file, self.key))
                    except FileNotFoundError:
                        return not was_replaced(self.store, self.checksum)
        return True

    def holds(self, file: DataFile) -> bool:
        return file.name in self._open

    def check(self, files: Iterable[DataFile], keep: bool, progress: Progress | None = None) -> None:
        unchecked = sorted({file for file in files if file not in self.checked}, key=lambda file: -file.size)
        total, done, lock = sum(file.size for file in unchecked), 0, threading.Lock()

        def advance(count: int) -> None:
            nonlocal done
            if progress:
                with lock:
                    done += count
                    progress(done, total)

        def check(file: DataFile) -> None:
            with self.opened(file, keep, advance):
                pass

        in_parallel(check, unchecked, IO_THREADS if total > 1 << 20 or is_url(self.store.path) else 1)

    @contextlib.contextmanager
    def opened(
        self, file: DataFile, keep: bool, advance: Callable[[int], None] = lambda count: None
    ) -> Iterator[OpenFile]:
        """The file, checked. One thread at a time may ask for a file."""
        held = self._open.get(file.name)
        opened = held or open_file(self.store, file, self.checksum, self.key)
        try:
            downloaded = not held and is_url(self.store.path)
            if downloaded or file not in self.checked or self.checked[file] != opened.stamp:
                opened.check(advance)
                self.checked[file] = opened.stamp
            if keep and not held and room():
                held = self.keep(file, opened)
            yield opened
        finally:
            if not held:
                opened.close()

    def keep(self, file: DataFile, opened: OpenFile) -> OpenFile:
        self._open[file.name] = opened
        _all_held.add(opened)
        return opened


def room() -> int:
    """How many more files may be held."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else max(limit // 2 - len(_all_held), 0)


def _close_all(files: dict[str, OpenFile]) -> None:
    while files:
        _, opened = files.popitem()
        _all_held.discard(opened)
        opened.close()
