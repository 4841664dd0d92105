"""Fetch only this rank's batches from an order that all ranks step through."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import compress, count, tee

from ..fetching.fetcher import Fetched, FetchTask, Unread


@dataclass
class Rota:
    """Of every `size` batches, those at the places in `own` are fetched. It never changes a batch."""

    own: range
    size: int
    turn: int = 0  # the place of the next batch

    def advance(self) -> None:
        self.turn = (self.turn + 1) % self.size

    def fetch(
        self, tasks: Iterator[FetchTask], fetch: Callable[[Iterator[FetchTask]], Iterator[Fetched]]
    ) -> Iterator[Fetched]:
        ahead, tasks = tee(tasks)
        wanted, due = tee(place % self.size in self.own for place in count(self.turn))
        return _spread(fetch(compress(ahead, wanted)), zip(tasks, due, strict=False))


def _spread(results: Iterator[Fetched], tasks: Iterator[tuple[FetchTask, bool]]) -> Iterator[Fetched]:
    for task, is_own in tasks:
        yield next(results) if is_own else Fetched(Unread(task))
    next(results, None)  # so that workers see the end
