"""The batches of a map-style dataset."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ..fetching.device import move
from ..fetching.fetcher import Fetched, Fetcher, FetchTask
from ..fetching.set_epoch import EpochSetter
from ..randomness.search import GeneratorSearch
from ..spec import LoaderSpec
from . import order
from .rota import Unread
from .source import BatchSource


class IndexedSource(BatchSource):
    """In the built-in order."""

    def __init__(self, spec: LoaderSpec) -> None:
        super().__init__(spec)
        self._epochs = EpochSetter(spec.dataset, self.password)
        self._size: int | None = None  # the dataset's when the lap began, since it may grow

    def advance(self) -> None:
        self._head = None
        self.taken += self.share.step
        if self.rota:
            self.rota.advance()

    def read(self, head: Fetched) -> Any:
        if type(head.batch) is not Unread:
            return head.batch
        result = self._fetcher[head.batch.task]
        for note in result.notes:
            self.spec.warn(note)
        return move(result.batch, self.spec.device)

    def state(self) -> dict[str, Any]:
        size = self._size if self.taken else None
        return {**super().state(), "size": size, "dataset": self._epochs.state(self.lap)}

    def load(self, saved: dict[str, Any]) -> None:
        super().load(saved)
        self._size = saved["size"]
        self._epochs.load(saved["dataset"], self.lap)

    def speaks_for(self, owner: Any, name: str) -> bool:
        return self._epochs.speaks_for(owner, name)

    def next_lap(self) -> None:
        if self.taken and self._ahead is None:  # just loaded, and the next set_epoch may build on this one
            self._enter()
        super().next_lap()

    def _follow_changes(self, search: GeneratorSearch, copied: list[Any]) -> None:
        if self._ahead is not None:  # another loader over this dataset may have called set_epoch since
            self._fetcher.enter(self.lap)
        super()._follow_changes(search, copied)

    def _open(self) -> Iterator[Fetched]:
        self._enter()
        tasks = map(partial(FetchTask, self.lap), self.passwords(), self._indices())
        fetch = partial(self._fetch, self._fetcher)
        return self.rota.fetch(tasks, fetch) if self.rota else fetch(tasks)

    def _enter(self) -> None:
        spec = self.spec
        if self.workers is None:
            batched = spec.batch_sampler is not None
            self._fetcher = Fetcher(spec.dataset, spec.collate_fn, batched, self._epochs)
        self._fetcher.enter(self.lap)

    def _indices(self) -> Iterator[Any]:
        spec, share = self.spec, self.share
        if not self.taken or self._size is None:
            self._size = len(spec.dataset)
        width = spec.batch_size or 1
        total = self._size // width if spec.drop_last else -(-self._size // width)
        numbers = range(self.taken + share.first, total - (total - self.taken) % share.step, share.step)
        password = f"{self.password} Epoch: {self.lap}" if spec.shuffle else None
        single = spec.batch_size is None
        batches = order.batches(self._size, width, numbers, password)
        return (indices.item() if single else indices.tolist() for indices in batches)
