"""A run's snapshots over time. Every rank knows them all, and rank 0 alone touches links and old ones."""

import os
from collections.abc import Callable

from ...errors import CorruptSnapshotError, SnapshotNotFoundError, StorageError, UsageError, warn
from ...observers import Load
from ...snapshot import copy_snapshot, is_snapshot, may_draw, storage_errors
from ..arguments.retention import kept_by, ranked
from ..context import RunContext
from . import rewinds
from .layout import (
    ASIDE,
    BEST,
    LATEST,
    Notes,
    RunSnapshot,
    list_snapshots,
    snapshot_numbers,
    snapshot_path,
    write_label,
)
from .links import broken_link, drop_hollow_links, link_target, point
from .mirror import Mirror
from .record import StartRecord, now
from .tidying import Chores, remove_snapshot, set_aside


class History:
    def __init__(self, context: RunContext, mirror: Mirror | None, record: StartRecord | None) -> None:
        self._engine, self._team, self._options, self.directory = context
        self._mirror, self._record, self._housekeeping = mirror, record, context.housekeeping
        self._latest = f"{self.directory}/{LATEST}"
        self.entries: dict[int, RunSnapshot] = {}  # oldest first; a background dump adds to it
        self._chores = Chores()
        self._blocked: list[int] = []  # the numbers of damaged snapshots that could not be set aside

    @property
    def newest(self) -> RunSnapshot | None:
        return next(reversed(self.entries.values()), None)

    @property
    def best(self) -> RunSnapshot | None:
        order = ranked(self._scores(), self._options.mode) if self._options.mode else []
        return self.entries[order[0]] if order else None

    def resume(self, load_from: Callable[[RunSnapshot], Load]) -> Notes | None:
        """Load the newest whole snapshot and return its notes, or None if there never was one."""
        with self._housekeeping():
            found = self._find() if self._team.rank == 0 else []
        candidates = [RunSnapshot(*entry) for entry in self._team.broadcast(found)]
        self.entries = {entry.number: entry for entry in candidates}
        failures: list[str] = []
        for entry in reversed(candidates):
            local = snapshot_path(self.directory, entry.number)
            try:
                with self._housekeeping():
                    if self._team.rank == 0 and entry.path != local:
                        copy_snapshot(entry.path, local)
                    elif self._team.rank == 0:
                        is_snapshot(local)  # raises with the cause, if it is out of reach
                load = load_from(entry._replace(path=local))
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
        number = max([*self.entries, *self._blocked], default=-1) + 1
        path = snapshot_path(self.directory, number)
        entry = RunSnapshot(number, path, engine.clock.steps_done, notes.score, notes.stopped)
        then = None if options.reload else lambda: self.publish(entry)
        engine.dump(
            path,
            background=options.background and not may_draw(options.mirror or ""),
            key=options.key,
            link=options.link,
            notes=notes._asdict(),
            then=then,
        )
        if options.reload and self._team.broadcast(is_snapshot(path)):
            engine.load(path, key=options.key)  # before older snapshots make way for this one
            engine.clock.go_on()
            with self._housekeeping():
                self.publish(entry)

    def publish(self, entry: RunSnapshot) -> None:
        """Label the newest snapshot, point the links, then apply the retention."""
        self.entries[entry.number] = entry
        kept = kept_by(self._options.keep, self._scores())
        self.entries = {number: it for number, it in self.entries.items() if number in kept}
        if self._record:
            self._point_at(entry)
            self._record.note_snapshot()
            self._prune()
            try:
                self.update_mirror()
            except StorageError as error:
                warn(f"{error}\nThe run goes on, and tries again with its next snapshot.", RuntimeWarning)

    def set_aside_after(self, number: int, step: int) -> str | None:
        """Training goes back to this step. Rank 0 returns the folder that has what came later."""
        aside = None
        if self._record:
            # The mirror comes first: an update would prune what it had missed.
            roots = [self._mirror.url, self.directory] if self._mirror else [self.directory]
            self._record.note_first_snapshot(number + 1)
            aside = f"{self.directory}/{ASIDE}/{rewinds.go_back(rewinds.Rewind(number, step, now()), *roots)}"
        for later in [it for it in self.entries if it > number]:
            del self.entries[later]
            if self._mirror:
                self._mirror.forget(later)
        return aside

    def update_mirror(self, whole: bool = False) -> None:
        if self._mirror:
            self._mirror.update(list(self.entries.values()), whole)

    def _prune(self) -> None:
        with self._chores.attempt("list the snapshots of", self.directory):
            for number in set(snapshot_numbers(self.directory)).difference(self.entries, self._blocked):
                with self._chores.attempt("delete", folder := snapshot_path(self.directory, number)):
                    remove_snapshot(folder)

    def _scores(self) -> dict[int, float | None]:
        return {number: entry.score for number, entry in self.entries.items()}

    def _find(self) -> list[RunSnapshot]:
        """Oldest first; and of two copies of a snapshot, the one to try first comes last."""
        drop_hollow_links(self.directory)
        first = snapshot_path(self.directory, 0)
        if (
            not snapshot_numbers(self.directory)
            and os.path.isdir(self._latest)
            and not os.path.islink(self._latest)
        ):
            with storage_errors("rename", self._latest):  # someone copied the newest snapshot alone
                os.rename(self._latest, first)
        found = list_snapshots(self.directory, self._options.key)
        self._require_order(found)
        if self._mirror:
            found = self._mirror.merge(found, self._options.key)
        if lost := broken_link(self._latest):
            if not found:
                raise SnapshotNotFoundError(
                    f"{lost}, and there is no other. Restore it, or remove the link to start over."
                )
            warn(f"{lost}. The run goes on from the newest whole snapshot.")
        return found

    def _require_order(self, found: list[RunSnapshot]) -> None:
        """A copy of an old snapshot under a high number would pass for the newest, and outlive the others."""
        target = link_target(self._latest)
        latest = next((it for it in found if str(it.number) == target), None)
        if latest and found[-1].step is not None and found[-1].step < (latest.step or 0):
            raise UsageError(
                f"{found[-1].path!r} has the run's highest number, but is from step {found[-1].step}, and "
                f"the run has reached step {latest.step}. Give that folder a name that is no number. To go "
                "back to an earlier step, use `reprostate rewind`."
            )

    def _go_back_to(self, entry: RunSnapshot) -> None:
        """Newer snapshots are damaged. They are set aside, so that their numbers are free again."""
        newer = [number for number in self.entries if number > entry.number]
        self.entries = {number: it for number, it in self.entries.items() if number < entry.number}
        self.entries[entry.number] = entry
        blocked = []
        with self._team.together():
            if self._team.rank == 0:
                self._point_at(entry)
                blocked = [number for number in newer if not self._set_aside(number)]
        self._blocked = self._team.broadcast(blocked)

    def _set_aside(self, number: int) -> bool:
        """Whether the number is free now."""
        if self._mirror:
            self._mirror.forget(number)
        if os.path.lexists(path := snapshot_path(self.directory, number)):
            with self._chores.attempt("set aside", path):
                set_aside(self.directory, path)
        return not os.path.lexists(path)

    def _point_at(self, entry: RunSnapshot) -> None:
        with self._chores.attempt("label", entry.path):
            write_label(entry.path, entry)
        here = {
            number: it.path for number, it in self.entries.items() if it.path.startswith(f"{self.directory}/")
        }
        best = self.best.number if self.best and self.best.number in here else None
        for name, number in ((LATEST, entry.number), (BEST, best)):
            with self._chores.attempt("link", f"{self.directory}/{name}"):
                point(self.directory, name, number, here.values())
