"""Opening a snapshot, alone or together with the other ranks."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from ... import ranks
from ...ranks import Team
from ..encoding.blobs import DataFile
from ..files.commit import replaced
from ..files.crypto import MasterKey, Secret, checked_secret
from ..files.manifest import Manifest, Share, check_key_use
from ..files.series import meant_by
from ..storage.names import MANIFEST
from ..storage.store import PathLike, Store, normalise, storage_errors, store_at
from ..writing.layout import KnownFile
from ..writing.writer import Writer
from .catalog import Catalog
from .held import HeldFiles
from .reader import Reader

_ATTEMPTS = 100  # to open a snapshot between two of its replacements


@contextlib.contextmanager
def open_snapshot(
    path: PathLike, *, key: Secret | None = None, writer: Writer | None = None, collective: bool = False
) -> Iterator[Reader]:
    """Open a snapshot. With `collective`, all ranks call this and see the same one.

    `writer` learns which files were checked, and need not write those again.
    """
    team = ranks.team("snapshot reading") if collective else Team()
    reader = open_reader(path, key, writer, team)
    with contextlib.closing(reader):
        yield reader
        held = reader.held
        if writer and held.checked:
            files = reader.catalog.share(team.rank if team.rank < reader.world_size else 0).files
            writer.remember(
                (KnownFile(file, reader.path, held.checked.get(file)) for file in files), held.key
            )


def open_reader(path: PathLike, secret: Secret | None, writer: Writer | None, team: Team) -> Reader:
    with team.together():
        path, secret = meant_by(path) if team.rank == 0 else normalise(path), checked_secret(secret)
    store = store_at(team.broadcast(path))
    derive = functools.cache(writer.key_for if writer else MasterKey.derive)
    for _ in range(_ATTEMPTS):
        # Rank 0 alone reads the manifest, whose size grows with the ranks, and hands each its share.
        shares: list[Share] = []
        summary, handouts = None, []
        with team.together(), storage_errors("read", store.path):
            if team.rank == 0:
                manifest = Manifest.read(store)
                check_key_use(store.path, manifest.salt, secret)
                header, shares = manifest.unlock(derive(secret, manifest.salt) if secret else None)
                summary = manifest.checksum, manifest.version, manifest.salt, header, len(shares), shares[0]
                handouts = [shares[rank] if 0 < rank < len(shares) else None for rank in range(team.size)]
        stamp, version, salt, header, world_size, first = team.broadcast(summary)
        mine = team.scatter(handouts)
        with team.together(), storage_errors("read", store.path):
            check_key_use(store.path, salt, secret)
            held = HeldFiles(store, stamp, derive(secret, salt) if secret else None)
            if team.rank:
                at_hand = {rank: _share(sent) for rank, sent in ((team.rank, mine), (0, first)) if sent}
            else:
                at_hand = dict(enumerate(shares))
            in_time = held.hold(file for share in at_hand.values() for file in share.files)
            fetch = functools.partial(_fetch, at_hand, store, stamp, held.key)
            catalog = Catalog(f"{store.path}/{MANIFEST}", header, world_size, fetch, bool(salt))
        if team.maximum([not in_time]) == [0]:
            return Reader(held, catalog, version)
        held.close()
    raise replaced(store.path)


def _share(sent: Any) -> Share:
    return Share(*sent[:-1], [DataFile(*file) for file in sent[-1]])  # type: ignore[call-arg]


def _fetch(at_hand: dict[int, Share], store: Store, stamp: bytes, key: MasterKey | None, rank: int) -> Share:
    if rank not in at_hand:
        with storage_errors("read", store.path):
            manifest = Manifest.read(store)
        if manifest.checksum != stamp:
            raise replaced(store.path)
        at_hand.update(enumerate(manifest.unlock(key)[1]))
    return at_hand[rank]


def is_encrypted(path: PathLike) -> bool:
    store = store_at(path)
    with storage_errors("read", store.path):
        return Manifest.read(store).salt is not None
