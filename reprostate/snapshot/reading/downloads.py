"""Download each file once for all the ranks that need it."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...errors import CorruptSnapshotError
from ...ranks import Team
from ..encoding.blobs import DataFile
from ..files.commit import open_file
from ..files.data import OpenFile
from ..storage.store import storage_errors
from ..tensors.dense import SLAB, aligned
from ..threads import IO_THREADS, in_parallel
from ..writing.layout import assign
from .held import HeldFiles, room


def download_together(held: HeldFiles, files: Iterable[DataFile], team: Team) -> None:
    """Collective. Hold a local copy of each of these files that another rank needs too.

    One rank downloads it, and it goes to the others down a binary tree. Each checks its own copy later.
    """
    wanted = {file.name: file for file in sorted(set(files)) if not held.holds(file)}
    needs = team.gather([(name, file.size) for name, file in wanted.items()][: room()])
    routes = team.scatter(_routes(needs))

    def download(name: str) -> OpenFile:
        return held.keep(wanted[name], open_file(held.store, wanted[name], held.checksum, held.key))

    mine = [name for name, parent, _ in routes if parent is None]
    with team.together(), storage_errors("read", held.store.path):
        originals = dict(zip(mine, in_parallel(download, mine, IO_THREADS), strict=True))
    failures: list[Exception] = []

    @contextlib.contextmanager
    def deferred() -> Iterator[None]:
        """A rank goes on passing bytes after its own failure, or the others would wait for it."""
        try:
            yield
        except (OSError, CorruptSnapshotError) as error:
            failures.append(error)

    buffer = aligned(SLAB)
    for name, parent, children in routes:  # in one order on all ranks, so none waits in a circle
        file, copy = wanted[name], None
        if parent is not None:
            with deferred():
                copy = tempfile.TemporaryFile()  # noqa: SIM115
                held.keep(file, OpenFile(held.store, file, held.key, copy))
        for start in range(0, file.size, SLAB):
            piece = buffer[: file.size - start]
            if parent is None:
                with deferred():
                    originals[name].read_stored(piece, start)
            else:
                team.receive(piece, parent)
            for child in children:
                team.send(piece, child)
            if copy and not failures:
                with deferred():
                    copy.write(piece)
                    copy.flush()
    with team.together(), storage_errors("read", held.store.path):
        if failures:
            raise failures[0]


def _routes(needs: Sequence[Sequence[Any]]) -> list[list[tuple[str, int | None, list[int]]]]:
    """For each rank its files, with the rank that it gets each from and the ranks that it gives it to."""
    needers: dict[str, list[int]] = {}
    for rank, theirs in enumerate(needs):
        for name, _ in theirs:
            needers.setdefault(name, []).append(rank)
    offers = [[(name, size, False) for name, size in theirs if needers[name][1:]] for theirs in needs]
    roots = {name: rank for rank, names in enumerate(assign(offers)) for name in names}
    routes: list[list[tuple[str, int | None, list[int]]]] = [[] for _ in needs]
    for name, root in roots.items():
        tree = [root, *(rank for rank in needers[name] if rank != root)]
        for at, rank in enumerate(tree):
            routes[rank].append((name, tree[(at - 1) // 2] if at else None, tree[2 * at + 1 : 2 * at + 3]))
    return routes
