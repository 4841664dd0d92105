"""Copying a whole snapshot, without sending what the destination's storage has already."""

import contextlib
from collections.abc import Hashable

from ...errors import CorruptSnapshotError, SnapshotNotFoundError, UsageError
from ..encoding.blobs import DataFile
from ..storage.store import PathLike, Store, storage_errors, store_at
from ..threads import IO_THREADS, in_parallel
from .commit import open_file, transaction
from .data import OpenFile, seen_damaged
from .manifest import Manifest

_REMEMBERED = 8  # destinations
# The stamps that the last copies' files had when they were made.
_whole: dict[str, dict[DataFile, Hashable]] = {}


def copy_snapshot(source: PathLike, destination: PathLike, like: PathLike | None = None) -> None:
    """Copy a snapshot byte for byte, checking it on the way, and commit it as a dump would. Needs no key.

    `like` is an earlier copy on the destination's storage. Files that it has too are linked from there,
    or copied by the server.
    """
    origin, target = store_at(source), store_at(destination)
    with storage_errors(f"copy {origin.path!r} to", target.path):
        manifest = Manifest.read(origin)
        earlier = store_at(like) if like else None
        twins = _files_by_contents(earlier) if earlier else {}

        def copy(file: DataFile) -> Hashable:
            if target.stamp(file.name) is not None:  # from an earlier copy, or the source is the target
                if stamp := _adopt_if_whole(target, file, target, file):
                    return stamp
            elif earlier and (twin := twins.get((file.size, file.checksum))):
                with contextlib.suppress(OSError):  # sending it will do
                    if stamp := _adopt_if_whole(target, file, earlier, twin):
                        return stamp
            with contextlib.closing(open_file(origin, file, manifest.checksum)) as opened:
                if target.stamp(file.name) is not None:
                    opened.check(lambda count: None)  # before the only other copy goes
                    target.remove(file.name)
                target.write(file.name, file.size, opened.chunks())
            return target.stamp(file.name)

        _whole.pop(target.path, None)  # copying again checks every file, and so mends the copy
        with transaction(target) as current:
            names = {file.name for file in manifest.files}
            current.listed |= names
            stamps = in_parallel(copy, manifest.files, IO_THREADS)
            current.commit(manifest.data, names)
    _whole[target.path] = dict(zip(manifest.files, stamps, strict=True))
    for path in list(_whole)[:-_REMEMBERED]:
        _whole.pop(path, None)


def _files_by_contents(store: Store) -> dict[tuple[int, bytes], DataFile]:
    with contextlib.suppress(SnapshotNotFoundError, CorruptSnapshotError, UsageError, OSError):
        return {(file.size, file.checksum): file for file in Manifest.read(store).files}
    return {}


def _adopt_if_whole(target: Store, file: DataFile, home: Store, twin: DataFile) -> Hashable | None:
    """A twin that this process did not make, or that has been touched since, is read and checked first."""
    stamp = _whole.get(home.path, {}).get(twin)
    if stamp is None or twin.name in seen_damaged or stamp != home.stamp(twin.name):
        try:
            with contextlib.closing(OpenFile(home, twin, None)) as opened:
                opened.check(lambda count: None)
        except CorruptSnapshotError:
            return None
        stamp = opened.stamp
    return target.adopt(file.name, home.path, stamp, twin.name)
