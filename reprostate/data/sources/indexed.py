"""The batches of a map-style dataset."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ...accelerator import accelerator
from ...layout import layout
from ..fetching.device import delivered
from ..fetching.fetcher import Fetched, Fetcher, FetchTask, Unread
from ..fetching.set_epoch import EpochSetter
from ..fetching.watch import DatasetWatch
from ..spec import LoaderSpec
from . import order
from .source import BatchSource


class IndexedSource(BatchSource):
    """In the built-in order."""

    def __init__(self, spec: LoaderSpec) -> None:
        super().__init__(spec)
        self._epochs = EpochSetter(spec.dataset, self.password)
        self._size: int | None = None  # the dataset's when the lap began, since it may grow
        self._total = 0  # batches in the lap, if that is known

    def advance(self) -> None:
        self._head = None
        self.taken += self.share.step
        if self.rota:
            self.rota.advance()

    def read(self, head: Fetched) -> Any:
        if type(head.batch) is not Unread:
            return head.batch
        pin = self.spec.pin_memory and accelerator().is_available()
        (result,) = delivered(iter([self._fetcher[head.batch.task]]), self.spec.device, pin)
        for note in result.notes:
            self.spec.warn(note)
        return result.batch

    def state(self) -> dict[str, Any]:
        size = self._size if self.taken else None
        return {**super().state(), "size": size, "dataset": self._epochs.state(self.lap)}

    def extras(self) -> dict[str, Any]:
        return self._epochs.extras(self.lap)

    def load(self, saved: dict[str, Any]) -> None:
        super().load(saved)
        self._size = saved["size"]
        self._epochs.load(saved["dataset"], saved.get("extras", {}), self.lap)

    def speaks_for(self, owner: Any, name: str) -> bool:
        return self._epochs.speaks_for(owner, name)

    def next_lap(self) -> None:
        if self.taken and self._ahead is None:  # just loaded, and the next set_epoch may build on this one
            self._enter()
        super().next_lap()

    def _follow_changes(self, watch: DatasetWatch) -> str | None:
        if self._ahead is not None:  # another loader over this dataset may have called set_epoch since
            self._fetcher.enter(self.lap)
        return super()._follow_changes(watch)

    def _is_at_last_batch(self) -> bool:
        return self.taken + self.share.step <= self._total < self.taken + 2 * self.share.step

    def _open(self) -> Iterator[Fetched]:
        self._enter()
        tasks = map(partial(FetchTask, self.lap), self.passwords(), self._indices())
        if not self.spec.num_workers:  # nothing is read early, so a batch sees all that came before it
            return (Fetched(Unread(task)) for task in tasks)
        fetch = partial(self._fetch, self._fetcher)
        return self.rota.fetch(tasks, fetch) if self.rota else fetch(tasks)

    def _enter(self) -> None:
        spec = self.spec
        if self.workers is None:
            batched = spec.batch_sampler is not None
            self._fetcher = Fetcher(spec.dataset, spec.collate_fn, batched, self._epochs)
            if spec.name is not None:
                self._fetcher.check_history(saved=not layout().replicas)
        self._fetcher.enter(self.lap)

    def _indices(self) -> Iterator[Any]:
        spec, share = self.spec, self.share
        if not self.taken or self._size is None:
            self._size = len(spec.dataset)
        width = spec.batch_size or 1
        self._total = total = self._size // width if spec.drop_last else -(-self._size // width)
        numbers = range(self.taken + share.first, total - (total - self.taken) % share.step, share.step)
        password = f"{self.password} Epoch: {self.lap}" if spec.shuffle else None
        single = spec.batch_size is None
        batches = order.batches(self._size, width, numbers, password)
        return (indices.item() if single else indices.tolist() for indices in batches)
