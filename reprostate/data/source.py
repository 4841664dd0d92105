"""What map-style and iterable data have in common: a place in a lap, and batches fetched ahead of it.

A lap is one pass over the data. It is an epoch, unless `batches_per_epoch` cuts the epochs otherwise.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING, Any

from ..accelerator import accelerator
from .device import delivered
from .fetch import Fetched
from .owned import Owned, differ
from .shard import Share
from .workers import Workers

if TYPE_CHECKING:
    from .loader import DataLoader

_RESTARTS = 3  # for as many batches in a row; after that, restarting the workers is too dear


class Source(ABC):
    """The place is `lap`, `taken` and what a subclass adds to `state`. Workers and prefetch are a cache."""

    restartable = True  # whether fetching may start again in mid-lap, at no cost to the order

    def __init__(self, loader: "DataLoader[Any]", password: str) -> None:
        self.loader, self.password = loader, password
        self.lap = 0
        self.taken = 0  # batches of this lap, by all the ranks that share its order
        self.share = Share()
        self.workers: Workers | None = None
        self._ahead: Iterator[Fetched] | None = None
        self._head: Fetched | None = None
        self._copied: tuple[Owned, list[Any]] | None = None  # the dataset as the workers got it
        self._restarts = 0

    def head(self, *, peeking: bool = False) -> Fetched | None:
        """The next batch, or None at the end of the lap."""
        if self._copied:
            self._follow_changes(*self._copied)
        if self._head is None:
            try:
                if self._ahead is None:
                    self.share = self.loader._share()
                    self._ahead = self._open()
                self._head = next(self._ahead, None)
            except BaseException:
                self.close()  # so that the next call starts again from the same place
                raise
        return self._head

    @abstractmethod
    def advance(self) -> None:
        """Count the head as received."""

    @abstractmethod
    def _open(self) -> Iterator[Fetched]:
        """The rest of this lap."""

    def passwords(self) -> Iterator[str]:
        """One for each batch of this rank, from the head on."""
        lap, share = f"{self.password} Epoch: {self.lap}", self.share
        return (f"{lap} Batch: {n}{share.suffix}" for n in count(self.taken + share.first, share.step))

    def next_lap(self) -> None:
        self.lap, self.taken = self.lap + 1, 0
        self.close(keep_workers=self.loader.persistent_workers)

    def leave(self) -> None:
        """Stop fetching, and leave the user's objects as this lap found them."""
        self.close(keep_workers=self.loader.persistent_workers and not self.lap)

    def start_over(self) -> None:
        """After `leave`."""
        self.lap = self.taken = 0

    def state(self) -> dict[str, Any]:
        return {"lap": self.lap, "taken": self.taken}

    def load(self, saved: dict[str, Any]) -> None:
        self.close()
        self.lap, self.taken = saved["lap"], saved["taken"]

    def reshard(self, saved: dict[str, Any]) -> bool:
        """After loading what rank 0 of another world size saved: whether the lap can go on."""
        return True

    def close(self, *, keep_workers: bool = False) -> None:
        self._ahead = self._head = None
        if self.workers and not keep_workers:
            self.workers.close()
            self.workers = self._copied = None

    def _fetch(self, fetcher: Any, tasks: Iterator[Any]) -> Iterator[Fetched]:
        loader = self.loader
        if not loader.num_workers:
            pin = loader.pin_memory and accelerator().is_available()
            return delivered(map(fetcher.__getitem__, tasks), loader._device, pin)
        if self.workers is None:
            on_cuda = loader._device is not None and loader._device.type == "cuda"
            lap = 0 if loader.persistent_workers else self.lap  # as if they had never been restarted
            password = f"{self.password} Epoch: {lap}{self.share.suffix}"
            self.workers = Workers(fetcher, loader, password, pin=loader.pin_memory or on_cuda)
        results = self.workers.run(tasks)
        owned = fetcher.draws.owned
        self._copied = owned, owned.values()
        return delivered(results, loader._device, pin=False)

    def _follow_changes(self, owned: Owned, copied: list[Any]) -> None:
        """A resumed run's workers would see what the script has changed in the dataset, so these must."""
        if not differ(copied, owned.values()):
            self._restarts = 0
        elif self._ahead is None or (self.restartable and self._restarts < _RESTARTS):
            self._restarts += self._ahead is not None
            self.close()
        else:
            self._copied = None
            self.loader._warn(
                "something that its dataset or collate_fn reads changes in mid-epoch, and the workers "
                "do not see that. Change it between epochs, or use num_workers=0"
            )
