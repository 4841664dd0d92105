"""One writer at a time in a run directory."""

import contextlib
import tempfile
from collections.abc import Iterator

import filelock

from ...errors import UsageError
from ...snapshot import is_snapshot, storage_errors, store_at
from .layout import LOCK, is_run, read_start, start_numbers

_LOCK_WAIT = 1.0  # for a holder that has been killed and is not quite gone


@contextlib.contextmanager
def hold(directory: str | None) -> Iterator[str]:
    """Lock the directory, or with None make a temporary one."""
    with contextlib.ExitStack() as stack:
        directory = directory or stack.enter_context(tempfile.TemporaryDirectory(prefix="reprostate-run-"))
        if is_snapshot(directory) and not is_run(directory):
            raise UsageError(
                f"{directory!r} is a snapshot, not a run directory. Load it with state.load before the run, "
                "and give the run a directory of its own."
            )
        lock = filelock.FileLock(f"{directory}/{LOCK}", timeout=_LOCK_WAIT, thread_local=False)
        with storage_errors("create the run", directory):
            store_at(directory).create()
            try:
                stack.enter_context(lock)
            except filelock.Timeout:
                start = read_start(directory, max(start_numbers(directory), default=0))
                raise UsageError(
                    f"The run {directory!r} is in use; it was last started by process {start.get('pid')} on "
                    f"{start.get('host')}. Stop that one, or use another directory."
                ) from None
        yield directory
