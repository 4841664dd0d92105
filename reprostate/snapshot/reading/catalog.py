"""What a manifest says: each rank's trees, and where the bytes of each `Stored` are."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from ...garbage import collector_paused
from ..encoding.blobs import DataFile, Extent, extents_in
from ..encoding.decode import Composite, Decoder, ShardBlock, Source
from ..encoding.wire import MAPPINGS, NATIVE, SEQUENCES, parsing, require, unpack
from ..files.crypto import plain_size
from ..files.manifest import Share
from ..tensors.dense import overlap
from ..tree import Contents, Stored, Tagged, Tree


class Catalog:
    """A rank's share is fetched and decoded when it is first needed."""

    def __init__(
        self, file: str, header: bytes, world_size: int, share: Callable[[int], Share], sealed: bool
    ) -> None:
        self.file, self.world_size, self.share = file, world_size, share
        self._sealed = sealed
        self._contents: dict[int, Contents] = {}
        self._extents: dict[DataFile, list[Extent]] = {}
        self._blocks: dict[tuple[str, str, str], list[Stored]] = {}
        self.sources: dict[Stored, Source] = {}
        with parsing(file):
            self.header: dict[str, Tree] = Decoder().decode("", "header", header)
            require(type(self.header) is dict, "a malformed header")

    def contents(self, rank: int) -> Contents:
        if rank not in self._contents:
            share = self.share(rank)
            contents = Contents(self.header, {}, {})
            with parsing(self.file), collector_paused():
                decoder = Decoder(share.devices, self._extents_of(share))
                for section, name, tree in share.trees:
                    require(type(name) is str, "a malformed name")
                    named = {"objects": contents.objects, "own": contents.own}[section]
                    named[name] = decoder.decode(section, name, tree)
            self.sources.update(decoder.sources)
            for shared, stored in decoder.blocks.items():
                self._blocks.setdefault(shared, []).append(stored)
            self._contents[rank] = contents
        return self._contents[rank]

    def _extents_of(self, share: Share) -> list[Extent]:
        require(len({file.name for file in share.files}) == len(share.files), "a rank lists a file twice")
        extents: dict[int, Extent] = {}
        for file, numbers in zip(share.files, unpack(share.places), strict=True):
            if file not in self._extents:
                self._extents[file] = extents_in(file, plain_size(file.size) if self._sealed else file.size)
            extents.update(zip(numbers, self._extents[file], strict=True))
        return [extents[number] for number in range(len(extents))]

    def blocks(self, stored: Stored, offset: Sequence[int], shape: Sequence[int]) -> list[ShardBlock]:
        """Blocks that cover this part of a sharded tensor exactly: the rank's own, if that is enough."""
        own = self.sources[stored]
        assert isinstance(own, ShardBlock)
        volume = math.prod(shape)
        if not volume:
            return []
        if _covered(own, offset, shape) == volume:
            return [own]
        for rank in range(self.world_size):
            self.contents(rank)
        blocks: dict[tuple[tuple[int, ...], tuple[int, ...]], ShardBlock] = {}  # replicas count once
        with parsing(self.file):
            for other in (stored, *self._blocks[own.name]):
                block = self.sources[other]
                assert isinstance(block, ShardBlock)
                require(
                    (other.dtype, other.shape) == (stored.dtype, stored.shape), "ranks disagree on a shape"
                )
                if _covered(block, offset, shape):
                    blocks.setdefault((block.offset, block.local.shape), block)
            found = sum(_covered(block, offset, shape) for block in blocks.values())
            require(found == volume, f"the shards of {'.'.join(own.name[1:])!r} do not add up to it")
        return sorted(blocks.values(), key=lambda block: block.offset)

    def extents(self, stored: Stored) -> list[Extent]:
        """Of all of a leaf's bytes."""
        source = self.sources[stored]
        if isinstance(source, Extent):
            return [source]
        if isinstance(source, Composite):
            return list(itertools.chain.from_iterable(map(self.extents, source.parts)))
        blocks = self.blocks(stored, [0] * len(stored.shape), stored.shape)
        return [block.extent for block in blocks or [source]]


def _covered(block: ShardBlock, offset: Sequence[int], shape: Sequence[int]) -> int:
    origin = [start - corner for start, corner in zip(block.offset, offset, strict=True)]
    box = overlap(origin, block.local.shape, shape)
    return 0 if box is None else math.prod(edge.stop - edge.start for edge in box)


def stored_in(trees: Iterable[Tree], untag: Callable[[Tagged], Tree] | None = None) -> Iterator[Stored]:
    """Each `Stored` in the trees, once, in order. `untag` gives what to search in place of a `Tagged`."""
    seen: dict[int, Tree] = {}  # alive to the end, so that no id recurs
    stack = list(trees)[::-1]
    while stack:
        value = stack.pop()
        kind = type(value)
        if kind in NATIVE or id(value) in seen:
            continue
        seen[id(value)] = value
        if kind is Stored:
            yield value
        elif kind is Tagged:
            stack += (untag(value),) if untag else (value.extra, value.value)
        elif kind in MAPPINGS:
            stack += [*value, *value.values()][::-1]
        elif kind in SEQUENCES:
            stack += list(value)[::-1]
