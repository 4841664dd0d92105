"""One holder at a time, among processes and threads, by a POSIX record lock on a file.

More cluster file systems have those than have `flock`. Such a lock dies with its process, and forked
children never hold it. But the process loses it on closing any descriptor of the file, so nothing
else may open that file.
"""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator

from .posix import where_supported

_turns: dict[tuple[int, str], object] = {}  # a record lock belongs to all of a process's threads


@contextlib.contextmanager
def locked(path: str, wait: float | None = None) -> Iterator[bool]:
    """Hold the lock on this file, which is created if need be. The holder may remove the file.

    Gives False where the file system has no locks; only this process's threads are kept out then.
    Raises `TimeoutError` if another holder keeps it for more than `wait` seconds.
    """
    deadline = None if wait is None else time.monotonic() + wait

    def pause() -> None:
        if deadline is not None and time.monotonic() >= deadline:
            raise TimeoutError(errno.ETIMEDOUT, "it is locked", path)
        time.sleep(0.005)

    place, ticket = (os.getpid(), os.path.realpath(path)), object()
    try:
        while _turns.setdefault(place, ticket) is not ticket:
            pause()
        while True:
            fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                held = _take(fd, None if wait is None else pause)
                if not held or _is_at(fd, path):
                    yield held
                    return
            finally:
                with contextlib.suppress(OSError):  # rclone says only now that it would refuse a write
                    os.close(fd)
    finally:
        if _turns.get(place) is ticket:
            del _turns[place]


def _take(fd: int, pause: Callable[[], None] | None) -> bool:
    with where_supported():
        while True:
            try:
                fcntl.lockf(fd, fcntl.LOCK_EX | (fcntl.LOCK_NB if pause else 0))
                return True
            except (BlockingIOError, PermissionError):  # POSIX allows either for "taken"
                if not pause:
                    raise
                pause()
    return False


def _is_at(fd: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False
