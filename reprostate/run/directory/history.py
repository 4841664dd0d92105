"""A run's snapshots over time. Every rank knows them all, and rank 0 alone touches links and old ones."""

import contextlib
import os
import tempfile

from ...errors import CorruptSnapshotError, SnapshotNotFoundError, StorageError, warn
from ...snapshot import copy_snapshot, is_snapshot, storage_errors, store_at
from ..arguments.retention import kept_by, ranked
from ..context import RunContext
from .layout import (
    BEST,
    LATEST,
    SNAPSHOTS,
    Notes,
    RunSnapshot,
    broken_link,
    list_snapshots,
    place_aside,
    remove_snapshots,
    snapshot_path,
    write_label,
)
from .mirror import Mirror
from .record import StartRecord


class History:
    def __init__(self, context: RunContext, mirror: Mirror | None, record: StartRecord | None) -> None:
        self._engine, self._team, self._options, self.directory = context
        self._mirror, self._record = mirror, record
        self._latest = f"{self.directory}/{LATEST}"
        self.entries: dict[int, RunSnapshot] = {}  # oldest first; a background dump adds to it

    @property
    def newest(self) -> RunSnapshot | None:
        return next(reversed(self.entries.values()), None)

    @property
    def best(self) -> RunSnapshot | None:
        order = ranked(self._scores(), self._options.mode) if self._options.mode else []
        return self.entries[order[0]] if order else None

    def resume(self) -> Notes | None:
        """Load the newest whole snapshot and return its notes, or None if there never was one."""
        with self._team.together():
            found = self._find() if self._team.rank == 0 else []
        candidates = [RunSnapshot(*entry) for entry in self._team.broadcast(found)]
        self.entries = {entry.number: entry for entry in candidates}
        failures: list[str] = []
        for entry in reversed(candidates):
            local = snapshot_path(self.directory, entry.number)
            try:
                with self._team.together():
                    if self._team.rank == 0 and entry.path != local:
                        copy_snapshot(entry.path, local)
                load = self._engine.load(local, key=self._options.key, reshard=self._options.reshard)
            except CorruptSnapshotError as error:
                failures.append(str(error))
                continue
            for failure in failures:
                warn(f"{failure}\nThe run goes on from {entry.path!r}, at step {load.header['steps_done']}.")
            self._go_back_to(entry._replace(path=local, step=load.header["steps_done"]))
            return Notes.of(load.header)
        if failures:
            raise CorruptSnapshotError(
                f"No snapshot of the run {self.directory!r} is whole. To start over, use another "
                "directory.\n" + "\n".join(failures[:3])
            )
        return None

    def write(self, notes: Notes) -> None:
        """Dump the next snapshot. The last one must have been waited for."""
        engine, options = self._engine, self._options
        number = max(self.entries, default=-1) + 1
        path = snapshot_path(self.directory, number)
        entry = RunSnapshot(number, path, engine.clock.steps_done, notes.score, notes.stopped)
        then = None if options.reload else lambda: self.publish(entry)
        engine.dump(
            path,
            background=options.background,
            key=options.key,
            link=options.link,
            notes=notes._asdict(),
            then=then,
        )
        if options.reload and self._team.broadcast(is_snapshot(path)):
            engine.load(path, key=options.key)  # before older snapshots make way for this one
            engine.clock.go_on()
            with engine.streams.preserved():  # an object store's client may draw from `random`
                self.publish(entry)

    def publish(self, entry: RunSnapshot) -> None:
        """Label the newest snapshot, point the links, then apply the retention."""
        self.entries[entry.number] = entry
        kept = kept_by(self._options.keep, self._scores())
        self.entries = {number: it for number, it in self.entries.items() if number in kept}
        if self._record:
            self._point_at(entry)
            self._record.note_snapshot()
            remove_snapshots(self.directory, self.entries)
            try:
                self.update_mirror()
            except StorageError as error:
                warn(f"{error}\nThe run goes on, and tries again with its next snapshot.", RuntimeWarning)

    def update_mirror(self) -> None:
        if self._mirror:
            self._mirror.update(list(self.entries.values()))

    def _scores(self) -> dict[int, float | None]:
        return {number: entry.score for number, entry in self.entries.items()}

    def _find(self) -> list[RunSnapshot]:
        """Oldest first; and of two copies of a snapshot, the one to try first comes last."""
        found = list_snapshots(self.directory, self._options.key)
        if self._mirror:
            found = self._mirror.merge(found, self._options.key)
        if lost := broken_link(self._latest):
            if not found:
                raise SnapshotNotFoundError(
                    f"{lost}, and there is no other. Restore it, or remove the link to start over."
                )
            warn(f"{lost}. The run goes on from the newest whole snapshot.")
        return found

    def _go_back_to(self, entry: RunSnapshot) -> None:
        """Newer snapshots are damaged. They are set aside, so that their numbers are free again."""
        newer = [number for number in self.entries if number > entry.number]
        self.entries = {number: it for number, it in self.entries.items() if number < entry.number}
        self.entries[entry.number] = entry
        with self._team.together(), storage_errors("tidy", self.directory):
            if self._team.rank == 0:
                self._point_at(entry)
                for number in newer:
                    self._set_aside(number)

    def _set_aside(self, number: int) -> None:
        if self._mirror:
            self._mirror.forget(number)
        if os.path.isdir(path := snapshot_path(self.directory, number)):
            os.replace(path, place_aside(self.directory, number))

    def _point_at(self, entry: RunSnapshot) -> None:
        write_label(entry.path, entry)
        with storage_errors("link", self._latest):
            _link(str(entry.number), self._latest)
            if self.best and self.best.path.startswith(f"{self.directory}/"):
                _link(f"{SNAPSHOTS}/{self.best.number}", f"{self.directory}/{BEST}")
            elif os.path.islink(f"{self.directory}/{BEST}"):  # the best is on the mirror alone
                os.unlink(f"{self.directory}/{BEST}")


def _link(target: str, name: str) -> None:
    if os.path.exists(name) and not os.path.islink(name):  # a copy of the run that followed its links
        os.replace(name, tempfile.mkdtemp(prefix=f"{os.path.basename(name)}.", dir=os.path.dirname(name)))
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{name}.ATOMIC")
    os.symlink(target, f"{name}.ATOMIC")
    os.replace(f"{name}.ATOMIC", name)
    store_at(os.path.dirname(name)).sync()  # before the old target is removed
