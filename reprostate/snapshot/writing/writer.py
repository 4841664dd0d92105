"""Dumping: encode, stage, hash, lay out, write, commit. One process is a team of one."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from ... import ranks
from ...accelerator import accelerator
from ...errors import UsageError
from ...ranks import Team
from ..encoding.blobs import Blob, DataFile
from ..encoding.encode import Encoder
from ..encoding.wire import pack
from ..files.commit import transaction
from ..files.crypto import MasterKey, Secret, checked_secret
from ..files.data import seen_damaged, write_file
from ..files.manifest import Share, check_size, pack_manifest
from ..storage.store import PathLike, Store, storage_errors, store_at
from ..tensors.dense import SMALL, checksum
from ..threads import CPU_THREADS, IO_THREADS, batches, in_parallel
from ..tree import Contents
from .background import BackgroundJob
from .layout import KnownFile, PlannedFile, divide, identity_of, lay_out
from .staging import Staging


class Writer:
    """Writes one snapshot after another, and remembers the last one's files so as not to write them again.

    With `apart`, each rank writes to a directory of its own, and the caller puts their files together.
    """

    def __init__(self, *, apart: bool = False) -> None:
        self._apart = apart
        self._process = os.getpid()
        self._job: BackgroundJob | None = None
        self._staging = Staging()
        self._key: MasterKey | None = None  # of the known files
        self._known: dict[bytes, KnownFile] = {}

    def write(
        self,
        path: PathLike,
        contents: Contents,
        *,
        key: Secret | None = None,
        background: bool = False,
        link: bool = True,
        then: Callable[[], None] | None = None,
    ) -> None:
        """Replace the snapshot at `path`, then call `then`. Collective.

        In the background, this returns once the tensors are copied. With `link=False` every file is new.
        """
        self.wait()
        team = ranks.team("snapshot")
        with team.together():
            store, secret = store_at(path), checked_secret(key)
            header, share, blobs = _encode(contents)
            if background:
                self._staging.stage(blobs)
            for device in share.devices:
                if accelerator().owns(device):  # other threads copy on other streams
                    accelerator().current_stream(device).synchronize()

        def work() -> None:
            self._dump(store, team, header, share, blobs, secret, link)
            with team.together():
                if then:
                    then()

        if background:
            self._job = BackgroundJob(work)
        else:
            work()

    def wait(self) -> None:
        """ShardBlock until the last write is durable, and raise its error."""
        if self._process != os.getpid():
            self._process = os.getpid()
            self._staging.abandon()
        if self._job:
            self._job.wait()

    def close(self) -> None:
        """Wait, and give back the staging memory."""
        try:
            self.wait()
        except Exception:
            self._staging.release()
            raise
        self._staging.release()

    def key_for(self, secret: Secret, salt: bytes | None) -> MasterKey:
        """The master key, without deriving it anew if it is the last one. Any salt will do for None."""
        if self._key and self._key.secret == secret and salt in (None, self._key.salt):
            return self._key
        return MasterKey.derive(secret, salt)

    def remember(self, files: Iterable[KnownFile], key: MasterKey | None) -> None:
        """Take note of a snapshot's files, in place of those known so far."""
        self._key = key
        self._known = {identity_of(known.file.owner, known.file.table): known for known in files}

    def _dump(
        self,
        store: Store,
        team: Team,
        header: bytes,
        share: Share,
        blobs: list[Blob],
        secret: Secret | None,
        link: bool,
    ) -> None:
        key = self._agree_on_key(secret, team)
        known = self._known if link and key == self._key else {}

        def provide(planned: PlannedFile) -> KnownFile:
            file, home, stamp = known.get(planned.identity) or (None, "", None)
            if not (file and stamp) or file.name in seen_damaged or not store.adopt(file.name, home, stamp):
                file = write_file(store, [blobs[number] for number in planned.numbers], planned.table, key)
                stamp = store.stamp(file.name)
            return KnownFile(file, store.path, stamp)

        @contextlib.contextmanager
        def phase() -> Iterator[None]:
            with team.together(), storage_errors("dump to", store.path):
                yield

        with contextlib.ExitStack() as stack:
            with phase():
                _hash(blobs)
                if team.rank == 0:
                    current = stack.enter_context(transaction(store))
            plan = lay_out(blobs, known, team)
            duties = sorted(divide(plan, known, team), key=lambda planned: -planned.nbytes)
            with phase():
                if team.rank and duties:
                    store.create()  # an NFS client may remember that it was not there
                provided = in_parallel(provide, duties, IO_THREADS)
                if team.rank and provided:
                    store.sync()  # rank 0's own sync may not reach this machine's cache
            written = {planned.identity: it.file for planned, it in zip(duties, provided, strict=True)}
            shares = _gather_shares(share, plan, written, team)
            with phase():
                if team.rank == 0:
                    files = written.values() if self._apart else (f for it in shares for f in it.files)
                    current.commit(pack_manifest(header, shares, key), {file.name for file in files})
                    stack.close()
        # What other ranks wrote is remembered too, so that all plan the next dump alike.
        others = (DataFile("", p.nbytes, b"", blobs[p.numbers[0]].owner, p.table) for p in plan)
        self.remember([*map(KnownFile, others), *provided], key)

    def _agree_on_key(self, secret: Secret | None, team: Team) -> MasterKey | None:
        key = self.key_for(secret, None) if secret is not None and team.rank == 0 else None
        salt, proof = team.broadcast((key.salt, key.subkey("proof")) if key else (None, None))
        with team.together():
            if team.rank and salt and secret is not None:
                key = self.key_for(secret, salt)
            if (secret is None) != (salt is None) or (key and key.subkey("proof") != proof):
                raise UsageError("All ranks must dump with the same key, and this rank's is not rank 0's.")
        return key


def _encode(contents: Contents) -> tuple[bytes, Share, list[Blob]]:
    """The packed header, this rank's share without its files, and the blobs to put in those."""
    encoder = Encoder()
    header = encoder.encode("header", contents.header)
    if encoder.blobs:
        raise UsageError("A snapshot's header holds no tensors or arrays.")
    encoder = Encoder()
    trees = [
        (section, name, encoder.encode(name, tree))
        for section, named in (("objects", contents.objects), ("own", contents.own))
        for name, tree in named.items()
    ]
    check_size(sum(len(tree) for _, _, tree in trees))
    return header, Share([str(device) for device in encoder.devices], trees, b"", []), encoder.blobs


def _gather_shares(
    share: Share, plan: list[PlannedFile], written: dict[bytes, DataFile], team: Team
) -> list[Share]:
    """Collective. On rank 0, every rank's share with its files, whoever wrote them."""
    places, identities = pack([file.numbers for file in plan]), [file.identity for file in plan]
    reports = team.gather((share.devices, share.trees, places, identities, written))
    files = {identity: DataFile(*file) for *_, theirs in reports for identity, file in theirs.items()}
    return [
        Share(devices, trees, places, [files[identity] for identity in identities])
        for devices, trees, places, identities, _ in reports
    ]


def _hash(blobs: Sequence[Blob]) -> None:
    def hash_all(batch: Iterable[Blob]) -> None:
        for blob in batch:
            blob.checksum = checksum(blob.data)

    hash_all(blob for blob in blobs if blob.nbytes < SMALL)
    large = (blob for blob in blobs if blob.nbytes >= SMALL)
    in_parallel(hash_all, list(batches(large, lambda blob: blob.nbytes)), CPU_THREADS)
