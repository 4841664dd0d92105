"""One dump after another, in the foreground or behind the training."""

import os
from collections.abc import Callable, Iterable

from ... import ranks
from ...accelerator import accelerator
from ...errors import UsageError
from ...garbage import collector_paused
from ...ranks import Team
from ..files.crypto import MasterKey, Secret, checked_secret
from ..storage.clients import may_draw
from ..storage.store import PathLike, store_at
from ..tree import Contents
from .background import BackgroundJob
from .layout import KnownFile
from .pipeline import DumpPipeline
from .previous import PreviousSnapshot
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
        self._previous = PreviousSnapshot()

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
        team = ranks.team("snapshot", background=background)
        with team.together():
            store, secret = store_at(path), checked_secret(key)
            with collector_paused():
                pipeline = DumpPipeline(store, team, contents)
            accelerator().synchronize(pipeline.devices)  # other threads copy on other streams
        master = self._agree_on_key(secret, team)
        previous = self._previous if link and master == self._previous.key else PreviousSnapshot()
        pipeline.share_out(previous)
        background = background and not may_draw(store.path)
        if background:
            with team.together():
                self._staging.stage(pipeline.needed)
                accelerator().synchronize(pipeline.devices)  # the copies to pinned memory

        def work() -> None:
            self._previous = pipeline.finish(previous, master, self._apart)
            with team.together(), team.unhurried():
                if then:
                    then()

        if background:
            self._job = BackgroundJob(work)
        else:
            work()

    def wait(self) -> None:
        """Block until the last write is durable, and raise its error."""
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
        last = self._previous.key
        if last and last.secret == secret and salt in (None, last.salt):
            return last
        return MasterKey.derive(secret, salt)

    def remember(self, files: Iterable[KnownFile], key: MasterKey | None) -> None:
        """Take note of a snapshot's files, in place of those known so far."""
        self._previous = PreviousSnapshot(files, key)

    def _agree_on_key(self, secret: Secret | None, team: Team) -> MasterKey | None:
        key = self.key_for(secret, None) if secret is not None and team.rank == 0 else None
        salt, proof = team.broadcast((key.salt, key.subkey("proof")) if key else (None, None))
        with team.together():
            if team.rank and salt and secret is not None:
                key = self.key_for(secret, salt)
            if (secret is None) != (salt is None) or (key and key.subkey("proof") != proof):
                raise UsageError("All ranks must dump with the same key, and this rank's is not rank 0's.")
        return key
