"""The loop over epochs, which goes on from wherever a load has put the loader."""

from collections.abc import Iterator
from typing import Any

from ..errors import warn
from ..observers import Dump, Observer, subscribed
from .engine import LoaderEngine


class _LastDump(Observer):
    def __init__(self, engine: LoaderEngine) -> None:
        self._engine = engine
        self.place: tuple[int, int] | None = None

    def after_dump(self, engine: Any, dump: Dump) -> None:
        self.place = self._engine.place


def remaining_epochs(engine: LoaderEngine, total: int) -> Iterator[int]:
    """An epoch that the loop's body leaves unfinished is ended, unless a load has just moved the loader."""
    last_dump = _LastDump(engine)
    with subscribed(last_dump):
        while (epoch := engine.epochs.ended) < total:
            loads = engine.loads
            yield epoch
            cursor = engine.current()
            if engine.epochs.ended != epoch or (engine.loads != loads and not cursor.in_loop):
                continue
            if cursor.in_loop and last_dump.place == engine.place and cursor.head(peeking=True):
                warn(
                    f"{engine.spec.title} was left at batch {cursor.position} of epoch {epoch}, but a resume "
                    "from the last dump would go on with that epoch. Call end_epoch() before that dump."
                )
            cursor.end_epoch()
