"""Loading: check the files that are needed, and only then copy from them."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from ...accelerator import accelerator
from ...errors import MismatchError, UsageError
from ...ranks import Team
from ..encoding.blobs import DataFile, Extent
from ..encoding.decode import Composite, ShardBlock
from ..encoding.wire import parsing
from ..storage.store import is_url, storage_errors
from ..tensors.allocation import allocate, row_major
from ..tensors.composite import put_together
from ..tensors.dense import CPU, Dense, checksum, fill
from ..tensors.stacks import unstack
from ..threads import cpu_threads, in_parallel
from ..tree import Contents, Shard, Stored, Target, Tree, Unstacked
from .catalog import Catalog, stored_in
from .downloads import download_together
from .held import HeldFiles, Progress


class Listing(NamedTuple):
    """What is known of a leaf without reading it. Equal checksums mean equal bytes."""

    key: str
    nbytes: int
    checksum: str


class _Copy(NamedTuple):
    """The bytes at `extent` are a block of `shape`, whose first element belongs at `origin` of `target`."""

    extent: Extent
    shape: tuple[int, ...]
    origin: Sequence[int]
    target: Any


class _Rows(NamedTuple):
    """As a target: a stack is read whole, and its rows are then copied out."""

    dtype: Any
    into: Unstacked


class Reader:
    """One snapshot, as it was when opened."""

    def __init__(self, held: HeldFiles, catalog: Catalog, version: int) -> None:
        self.held, self.catalog = held, catalog
        self.path = held.store.path
        self.version = version  # of the format that it was written in
        self.header = catalog.header
        self.world_size = catalog.world_size

    def contents(self, rank: int = 0) -> Contents:
        """What that rank dumped, with a `Stored` for each tensor or array. Each call gives the same trees."""
        if not 0 <= rank < self.world_size:
            raise UsageError(f"The snapshot {self.path!r} has {self.world_size} ranks, so no rank {rank}.")
        return self.catalog.contents(rank)

    def listing(self, stored: Stored) -> Listing:
        extents = self.catalog.extents(stored)
        source, key, summary = self.catalog.sources[stored], extents[0].key, extents[0].checksum
        if isinstance(source, Composite):
            key = key.rpartition("@")[0].rstrip(".") or extents[0].file.owner
            summary = xxhash.xxh3_128_digest(repr((source[:2], [p.checksum for p in extents])).encode())
        elif len(extents) > 1:
            blocks = self.catalog.blocks(stored, [0] * len(stored.shape), stored.shape)
            summary = xxhash.xxh3_128_digest(repr([(b.offset, b.extent.checksum) for b in blocks]).encode())
        return Listing(key, sum(extent.nbytes for extent in extents), summary.hex())

    def fetch(self, wanted: Mapping[Stored, Target], team: Team) -> None:
        """Collective, and optional. At a URL, download once what several ranks need for these targets."""
        if team.size > 1 and is_url(self.path):
            with team.together(), storage_errors("read", self.path):
                files = self._files(wanted)
            download_together(self.held, files, team)

    def check(
        self, what: Iterable[Tree] | Mapping[Stored, Target] | None = None, progress: Progress | None = None
    ) -> None:
        """Check the files that hold these trees, that reading into these targets needs, or all.

        Of a sharded tensor, a tree stands for every block. `progress(done, total)` is told of bytes.
        """
        catalog = self.catalog
        with storage_errors("read", self.path):
            if what is None:
                for rank in range(self.world_size):
                    catalog.contents(rank)
                files = {file for rank in range(self.world_size) for file in catalog.share(rank).files}
            else:
                wanted = what if isinstance(what, Mapping) else dict.fromkeys(stored_in(what), CPU)
                files = self._files(wanted)
            self.held.check(files, what is not None, progress)

    def read(self, wanted: Mapping[Stored, Target]) -> dict[Stored, Any]:
        """Read each leaf into its target, and return the targets or the new tensors and arrays.

        No target changes before all that is needed has been checked.
        """
        self.check(wanted)
        copies: dict[DataFile, list[_Copy]] = {}
        results = {stored: self._plan(stored, target, copies) for stored, target in wanted.items()}
        tensors = [c.target for some in copies.values() for c in some if isinstance(c.target, torch.Tensor)]
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        devices |= {it.device for it in wanted.values() if type(it) is Unstacked and it.device.type == "cuda"}

        def copy(file: DataFile) -> None:
            with self.held.opened(file, keep=True) as opened:
                read = opened.reader()
                for extent, shape, origin, target in copies[file]:
                    if isinstance(target, _Rows):
                        block = allocate(target.dtype, shape, row_major(shape), CPU)
                        fill(block, read, extent.start, shape, origin)
                        unstack(block, target.into)
                    else:
                        fill(target, read, extent.start, shape, origin)

        accelerator().synchronize(devices)  # other threads copy on other streams
        files = sorted(copies, key=lambda file: -file.size)
        with storage_errors("read", self.path):
            in_parallel(copy, files, cpu_threads() if files and files[0].size > 1 << 20 else 1)
        accelerator().synchronize(devices)  # a copy into a strided tensor returns before it is done
        torch.autograd.graph.increment_version([tensor for tensor in tensors if not tensor.is_inference()])
        for stored, target in wanted.items():
            source = self.catalog.sources[stored]
            if isinstance(source, Composite):
                with parsing(self.catalog.file):
                    whole = put_together(*source[:2], results[stored], stored.dtype, stored.shape)
                results[stored] = whole.to(target)  # type: ignore[arg-type]
            elif isinstance(source, Extent) and isinstance(target, torch.Tensor | np.ndarray):
                _check_expanded(target, source)
        return results

    def _files(self, wanted: Mapping[Stored, Target]) -> set[DataFile]:
        return {extent.file for pair in wanted.items() for extent in self._extents(*pair)}

    def _extents(self, stored: Stored, target: Target) -> list[Extent]:
        _check_target(stored, target)
        if stored.sharded and isinstance(target, Shard):
            return [block.extent for block in self.catalog.blocks(stored, target.offset, target.local.shape)]
        return self.catalog.extents(stored)

    def _plan(self, stored: Stored, target: Target, copies: dict[DataFile, list[_Copy]]) -> Any:
        source = self.catalog.sources[stored]
        if isinstance(source, Composite):
            return [self._plan(part, CPU, copies) for part in source.parts]
        if isinstance(target, Unstacked) and isinstance(source, Extent):
            copy = _Copy(source, stored.shape, (0,) * len(stored.shape), _Rows(stored.dtype, target))
            copies.setdefault(source.file, []).append(copy)
            return target
        result: Any = target
        if isinstance(target, torch.device):
            with parsing(self.catalog.file) if 0 in stored.shape else contextlib.nullcontext():
                result = allocate(stored.dtype, stored.shape, stored.strides, target)
        zero = (0,) * len(stored.shape)
        local, offset = (result.local, result.offset) if isinstance(result, Shard) else (result, zero)
        if isinstance(source, ShardBlock):
            found = self.catalog.blocks(stored, offset, local.shape)
            blocks = [(block.extent, block.local.shape, block.offset) for block in found]
        else:
            blocks = [(source, stored.shape, zero)] if source.nbytes else []
        for extent, shape, start in blocks:
            origin = zero if start == offset else [a - b for a, b in zip(start, offset, strict=True)]
            copies.setdefault(extent.file, []).append(_Copy(extent, shape, origin, local))
        return result

    def close(self) -> None:
        self.held.close()


def _check_target(stored: Stored, target: Target) -> None:
    """Bytes go straight to the target's memory, so it must be what it is taken for."""
    if isinstance(target, torch.device):
        return
    if isinstance(target, Unstacked):
        if not stored.dense or stored.sharded or stored.shape[:1] != (len(target.items),):
            raise MismatchError(f"A saved {stored.shape} is no stack of {len(target.items)} items.")
        return
    local = target.local if isinstance(target, Shard) else target
    if isinstance(local, np.ndarray):
        usable = isinstance(stored.dtype, np.dtype) and local.flags.writeable
    else:
        plain = type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout == torch.strided
        plain = plain and isinstance(stored.dtype, torch.dtype)
        usable = plain and not local.is_meta and (local.untyped_storage().nbytes() > 0 or not local.nbytes)
    if isinstance(target, Shard) and local.nbytes:
        edges = zip(target.offset, local.shape, target.shape, strict=True)
        usable = usable and all(0 <= start <= end - size for start, size, end in edges)
    if not (usable and stored.dense and local.dtype == stored.dtype and tuple(target.shape) == stored.shape):
        raise MismatchError(
            f"A saved {stored.dtype} {stored.shape} cannot be read into a {type(local).__name__} of "
            f"{local.dtype} {tuple(target.shape)}: it must be dense, writable, and of that dtype and shape."
        )


def _check_expanded(target: Dense, extent: Extent) -> None:
    strides = target.strides if isinstance(target, np.ndarray) else target.stride()
    if 0 in strides and checksum(target) != extent.checksum:
        raise MismatchError(
            f"{extent.file.owner}.{extent.key} is expanded, so it cannot hold the saved values, which differ "
            "from each other. Give it memory of its own, with clone() or copy()."
        )
