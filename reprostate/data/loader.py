"""`rs.DataLoader`: its arguments, its loops, and what `State` asks of it."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch.utils.data import (
    BatchSampler,
    Dataset,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from .. import ranks
from ..errors import MismatchError, UsageError, columns, warn
from ..live import current_seed
from ..seeds import Seed, as_seed, password
from .cursor import END, Cursor, Loop
from .indexed import Indexed
from .sampled import Sampled
from .shard import Shard, Share, as_shard, share
from .source import Source
from .streamed import Streamed

T_co = TypeVar("T_co", covariant=True)
_RANDOM = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's `DataLoader`, made to resume at the very batch, with the very same random draws.

    For a map-style dataset, each batch depends on the seed, the registered name and the batch's
    place alone: not on the workers, and not on what else the program draws.

    Register the loader that you train on. One that is not registered starts over at each loop,
    with the same batches, which suits validation.

    Args:
        dataset: As in torch, like the other arguments that are not listed. `generator` is accepted
            and never drawn from; `in_order=False` is refused.
        device: Where to deliver the batches. On CUDA they are copied ahead, on a side stream.
        batch_transform: Applied to each batch after the move, with its draws seeded for that batch.
        batches_per_epoch: The length of an epoch on each rank. The next epoch goes on where this
            one stopped, and the data starts again whenever it runs out.
        seed: Takes the place of the State's seed.
        shard: `"auto"` deals a registered loader's batches out to the ranks. `(index, count)` takes
            every count-th batch, and `False` leaves the division to the sampler or dataset.
    """

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        *args: Any,
        device: torch.device | str | int | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        batches_per_epoch: int | None = None,
        seed: Seed | None = None,
        shard: Shard = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(dataset, batch_size, shuffle, sampler, batch_sampler, *args, **kwargs)
        if not getattr(self, "in_order", True):
            raise UsageError("in_order=False makes the order depend on timing, so no run could be repeated.")
        if batches_per_epoch is not None and not (
            isinstance(batches_per_epoch, Integral) and batches_per_epoch > 0
        ):
            raise UsageError(f"batches_per_epoch is a positive int or None, not {batches_per_epoch!r}.")
        if batch_transform is not None and not callable(batch_transform):
            raise UsageError(f"batch_transform is a function of the batch, not {batch_transform!r}.")
        self._iterable = isinstance(dataset, IterableDataset)
        self._shuffle = bool(shuffle)
        self._custom = sampler is not None or batch_sampler is not None
        self._shard = as_shard(shard, self._iterable)
        self._seed = None if seed is None else as_seed(seed)
        self._device = None if device is None else torch.device(device)
        self._batch_transform = batch_transform
        self._batches_per_epoch = None if batches_per_epoch is None else int(batches_per_epoch)
        self._warned: set[str] = set()
        self._name: str | None = None
        self._epochs_ended: int
        self._cursor: Cursor | None = None
        self._unbind()

    @property
    def epoch(self) -> int:
        """How many loops have run to their end. Set it to go on from another tool's checkpoint."""
        return self._epochs_ended

    @epoch.setter
    def epoch(self, number: int) -> None:
        if type(number) is not int or number < 0:
            raise UsageError(f"An epoch is an int, 0 or more, not {number!r}.")
        place = self.state_dict()
        if place["position"] or place["taken"]:
            raise UsageError(f"{self._title} is in mid-pass over its data. Set its epoch before the loop.")
        self.load_state_dict(place | {"epoch": number, "lap": number})

    @property
    def position(self) -> int:
        """How many batches of this epoch the loop has received. Prefetched ones do not count."""
        return self._cursor.position if self._cursor else 0

    def __len__(self) -> int:
        """The batches in a whole epoch of this rank, however many of them are left."""
        return self._batches_per_epoch or super().__len__() // self._share().step

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """The rest of the current epoch."""
        if self._name is not None and self._current().in_loop:
            raise UsageError(
                f"{self._title} is at batch {self.position} of an unfinished loop, and a new one would not "
                "start over. Call end_epoch() to drop the rest of the epoch, peek() to see a batch "
                "without consuming it, or take batches from forever()."
            )
        return Loop(self, self._for_loop(), endless=False)

    def forever(self) -> Iterator[Any]:
        """The rest of this epoch and all the epochs after it. Any number of these share one place."""
        return Loop(self, self._for_loop(), endless=True)

    def peek(self) -> Any:
        """A copy of the batch that comes next in this epoch, which is not consumed."""
        cursor = self._new_cursor() if self._name is None else self._current()
        batch = cursor.peek()
        if self._name is None:
            cursor.source.leave()
            cursor.source.close()
        if batch is END:
            raise UsageError(f"{self._title} has no batch left in this epoch. Call end_epoch() first.")
        return batch

    def end_epoch(self) -> None:
        """Drop the rest of the epoch, as after a `break`. Does nothing between two epochs."""
        if self._cursor and self._cursor.position:
            self._cursor.end_epoch()

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that the loop received."""
        cursor = self._current()
        place = {"epoch": self.epoch, "position": cursor.position, "world_size": ranks.world_size()}
        return {**place, **self._settings(), **cursor.source.state()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Go to a saved place. Live iterators follow."""
        if misfits := self._misfits(saved):
            rows = columns([(self._name or "loader", misfit) for misfit in misfits])
            raise MismatchError(f"The saved state does not fit the loader; nothing was changed.\n{rows}")
        cursor = self._current()
        self._epochs_ended = saved["epoch"]
        cursor.position, cursor.in_loop, self._loaded = saved["position"], False, True
        cursor.source.load(saved)
        if self._is_resharded(saved) and saved["taken"] and not cursor.source.reshard(saved):
            (cursor.source.next_lap if self._batches_per_epoch else cursor.end_epoch)()
            warn(
                f"{self._title} skips the rest of this pass over its data: its sampler or dataset divides "
                "the data by itself, so on another number of ranks samples would repeat."
            )

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not registered and has no workers."""
        return vars(self) | {"_name": None, "_cursor": None, "_epochs_ended": 0, "_loaded": False}

    def _bind(self, name: str) -> None:
        if self._name not in (None, name):
            raise UsageError(f"{self._title} cannot also be registered as {name!r}: its name seeds it.")
        if self._name is None:
            self._unbind()
            self._name = name
            try:
                self._share()
                self._current()
            except BaseException:
                self._unbind()
                raise

    def _unbind(self) -> None:
        if self._cursor:
            self._cursor.source.close()
        self._name = None
        self._cursor = None
        self._epochs_ended = 0
        self._loaded = False

    def _misfits(self, saved: Any) -> list[str]:
        if not isinstance(saved, dict) or not {"epoch", "position", "lap", "taken"} <= saved.keys():
            return ["what was saved is not the state of an rs.DataLoader"]
        self._current()
        return [
            f"{key}: saved {saved.get(key)!r}, live {live!r}"
            for key, live in self._settings().items()
            if saved.get(key) != live and not (key == "shard" and self._is_resharded(saved))
        ]

    def _is_resharded(self, saved: dict[str, Any]) -> bool:
        return bool(saved.get("world_size") != ranks.world_size())

    def _settings(self) -> dict[str, Any]:
        """All that gives a place its meaning."""
        builtin = "shuffled" if self._shuffle else "sequential"
        return {
            "seed": str(self._live_seed()),
            "order": "iterable" if self._iterable else "sampler" if self._custom else builtin,
            "dataset_length": self._length,
            "batch_size": self.batch_sampler.batch_size if type(self.batch_sampler) is BatchSampler else None,
            "drop_last": self.drop_last,
            "batches_per_epoch": self._batches_per_epoch,
            "shard": str(self._shard),
            # Each worker of an iterable dataset has a place of its own.
            "persistent_workers": self.persistent_workers if self._iterable else None,
            "num_workers": self.num_workers if self._iterable else None,
        }

    @property
    def _title(self) -> str:
        return "The loader" if self._name is None else f"The loader {self._name!r}"

    def _warn(self, note: str) -> None:
        if note not in self._warned:
            self._warned.add(note)
            warn(f"{self._title} cannot repeat its batches: {note}.")

    def _live_seed(self) -> Seed:
        seed = current_seed() if self._seed is None else self._seed
        if seed is None:
            raise UsageError(f"{self._title} has no seed: create rs.State(seed) first, or pass seed=.")
        return seed

    def _password(self) -> str:
        return password(self._live_seed(), "Loader" if self._name is None else f"Loader: {self._name}")

    def _share(self) -> Share:
        return share(self._shard, self._name, iterable=self._iterable, custom_sampler=self._custom)

    def _current(self) -> Cursor:
        if self._cursor is None:
            sized = not self._iterable and hasattr(self.dataset, "__len__")
            self._length = len(self.dataset) if sized else None  # type: ignore[arg-type]
            self._cursor = self._new_cursor()
        return self._cursor

    def _new_cursor(self) -> Cursor:
        kind: type[Source] = Streamed if self._iterable else Sampled if self._custom else Indexed
        proxy = weakref.proxy(self)  # no cycle, so the workers go when the loader does
        return Cursor(proxy, kind(proxy, self._password()))

    def _for_loop(self) -> Cursor:
        previous, loaded, self._loaded = self._cursor, self._loaded, False
        if self._name is None and previous and not loaded:
            if self._is_shuffled() and (previous.position or self.epoch):
                warn(
                    "This shuffled loader is not registered, so each loop over it gives the same batches. "
                    "To train on it, use state.register(name, loader)."
                )
            if previous.lent or previous.source.password != self._password():
                self._cursor = self._new_cursor()
            else:
                previous.start_over()
        return self._current()

    def _is_shuffled(self) -> bool:
        sampler = getattr(self.batch_sampler, "sampler", self.sampler)
        return isinstance(sampler, _RANDOM) or getattr(sampler, "shuffle", None) is True
