"""A progress bar, for a terminal only."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_REFRESH_SECONDS = 0.2


def _is_terminal(stream: object) -> bool:
    return bool(getattr(stream, "isatty", bool)())


@contextmanager
def progress_bar(
    title: str | None, done: int, total: Callable[[], int | None]
) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes the count of steps. It runs no thread, since loaders fork."""
    if title is None or not _is_terminal(sys.stderr):
        yield lambda done: None
        return

    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=_is_terminal(sys.stdout),  # or what the script prints would miss its file
    )
    task = bar.add_task("".join(filter(str.isprintable, title)), total=total(), completed=done)
    shown = time.monotonic()

    def show(count: int) -> None:
        nonlocal done, shown
        done = count
        if time.monotonic() - shown >= _REFRESH_SECONDS:
            bar.update(task, completed=done, refresh=True)
            shown = time.monotonic()

    with bar:
        try:
            yield show
        finally:
            bar.update(task, completed=done)
