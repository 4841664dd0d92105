"""Work on another thread whose failure is never lost, not even at the interpreter's exit."""

import atexit
import contextlib
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable

_unclaimed: "set[BackgroundJob]" = set()


class BackgroundJob:
    def __init__(self, work: Callable[[], None]) -> None:
        self._error: BaseException | None = None
        self._process = os.getpid()
        self._done = threading.Event()
        try:
            _watch_exit()
            threading.Thread(target=self._run, args=(work,), name="reprostate-dump", daemon=False).start()
        except RuntimeError:  # the interpreter is already exiting, and nobody would wait
            work()
            self._done.set()
        else:
            _unclaimed.add(self)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = error
        finally:
            self._done.set()

    def wait(self) -> None:
        """Block until the work is done, and raise its error, once. In a forked child, do neither."""
        if self._process == os.getpid():
            self._done.wait()
            _unclaimed.discard(self)
            error, self._error = self._error, None
            if error:
                raise error


def _watch_exit() -> None:
    # These hooks run last first, and before `atexit`'s. Ours must precede the one that shuts down
    # executors, which fsspec's event loop needs; and `multiprocessing` children run no others.
    import concurrent.futures.thread  # noqa: F401

    if not threading.main_thread().is_alive():
        raise RuntimeError
    if _at_exit not in threading._threading_atexits:  # type: ignore[attr-defined]
        threading._register_atexit(_at_exit)  # type: ignore[attr-defined]


def _at_exit() -> None:
    failed = False
    for job in list(_unclaimed):
        try:
            job.wait()
        except Exception:
            print("reprostate: the last background dump failed.", file=sys.stderr)
            traceback.print_exc()
            failed = True
    if failed:  # an exit hook has no other way to change the exit status
        if multiprocessing.parent_process() is None:
            atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)
