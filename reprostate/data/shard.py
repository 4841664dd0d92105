"""Which batches are this rank's."""

from numbers import Integral
from typing import Any, Literal, NamedTuple, cast

from ..errors import UsageError

ShardOption = Literal["auto", False] | tuple[int, int]


class RankShare(NamedTuple):
    """This rank takes batch `first` of every `step`."""

    first: int = 0
    step: int = 1
    rank: int | None = None  # set where the ranks divide the data by themselves, and so must draw apart

    @property
    def suffix(self) -> str:
        return f" Rank: {self.rank}" if self.rank else ""

    def owned_suffix(self, origin: int | None) -> str:
        """For a generator that may decide which samples are this rank's. See `seeder.origins`."""
        return self.suffix if self.rank is None or origin is None else f" Origin: {origin}"


def as_shard(shard: Any, iterable: bool) -> ShardOption:
    if shard is False or shard == "auto":
        return cast(ShardOption, shard)
    pair = isinstance(shard, tuple | list) and len(shard) == 2 and all(isinstance(n, Integral) for n in shard)
    if not pair or not 0 <= shard[0] < shard[1]:
        raise UsageError(f'shard is "auto", False or (index, count) with 0 <= index < count, not {shard!r}.')
    if iterable:
        raise UsageError("An IterableDataset shards itself, so it takes no shard=(index, count).")
    return int(shard[0]), int(shard[1])
