"""A second copy of a run directory, from which another machine resumes."""

import os
import secrets
from collections.abc import Iterator, Sequence

from ...errors import CorruptSnapshotError, MismatchError, SnapshotNotFoundError, UsageError, warn
from ...observers import observers
from ...snapshot import LOCK as DUMP_LOCK
from ...snapshot import (
    Secret,
    copy_snapshot,
    is_ours,
    is_url,
    newest_number,
    storage_errors,
    store_at,
)
from .branches import set_branch_aside
from .layout import (
    ABORT,
    ASIDE,
    BEST,
    DAMAGED,
    LOCK,
    PLACES,
    REWINDS,
    SNAPSHOTS,
    STARTS,
    TRAILS,
    RunSnapshot,
    is_out_of_reach,
    list_snapshots,
    read_starts,
    snapshot_numbers,
    snapshot_path,
    write_bytes,
    write_label,
)
from .pieces import GrowingCopy
from .rewinds import catch_up
from .rows import stream_of
from .tidying import Chores, remove_snapshot

# Snapshots, rewinds and trails reach the mirror in their own ways.
_LOCAL_ONLY = (ABORT, ASIDE, BEST, f"{BEST}.ATOMIC", DAMAGED, DUMP_LOCK, LOCK, REWINDS, SNAPSHOTS, TRAILS)
_ANY_SIZE = 1 << 62


class Mirror:
    def __init__(self, directory: str, url: str) -> None:
        for observer in observers():
            observer.before_writing(url, "mirrors its run to")
        if f"{url}/".startswith(f"{directory}/") or directory.startswith(f"{url}/"):
            raise UsageError(f"The mirror {url!r} and the run directory {directory!r} lie one in the other.")
        self.url, self._directory = url, directory
        self._sent: dict[str, object] = {}  # each file's stamp when it was last copied
        self._held: dict[int, RunSnapshot] = {}  # the snapshots that the mirror has
        self._growing: dict[str, GrowingCopy] = {}
        self._chores = Chores()
        self._is_ahead = False
        self.aside: str | None = None  # where `fetch_record` has put what was in the way

    def fetch_record(self) -> None:
        """Take all but the snapshots from the mirror, if the run has gone further there."""
        here, there = read_starts(self._directory), read_starts(self.url)
        if here and there and here[0].get("began") != there[0].get("began"):
            raise MismatchError(
                f"The mirror {self.url!r} holds another run than {self._directory!r}: they began "
                f"at {there[0].get('began')} and at {here[0].get('began')}. Name another mirror or directory."
            )
        catch_up(self.url, self._directory)
        self._is_ahead = (newest_number(self.url), len(there)) > (newest_number(self._directory), len(here))
        behind, ahead = (self._directory, self.url) if self._is_ahead else (self.url, self._directory)
        aside = f"{behind}/{ASIDE}/overtaken-{secrets.token_hex(4)}"
        if set_branch_aside(behind, ahead, aside):
            self.aside = aside
        if self._is_ahead:
            with storage_errors("fetch the run from", self.url):
                for name in _files(self.url):
                    if self._would_be_lost(name):
                        _copy(self._directory, aside, name)
                        self.aside = aside
                    _copy(self.url, self._directory, name)
                    self._sent[name] = store_at(self._directory).stamp(name)

    def _would_be_lost(self, name: str) -> bool:
        """Whether the local file, which someone may have edited, holds anything that the mirror's lacks."""
        is_record = name == PLACES or name.startswith(f"{STARTS}/") or stream_of(name) is not None
        if is_record or not os.path.isfile(f"{self._directory}/{name}"):
            return False
        ours, theirs = (store_at(root).read(name, _ANY_SIZE) for root in (self._directory, self.url))
        return not theirs.startswith(ours)

    def merge(self, local: list[RunSnapshot], key: Secret | None) -> list[RunSnapshot]:
        """The snapshots of both, oldest first. Of two copies, the local one comes last.

        Two machines may each have used a number, for different steps. The side that went further is right.
        """
        self._held = {entry.number: entry for entry in list_snapshots(self.url, key)}
        clashes = {
            entry.number
            for entry in local
            if (other := self._held.get(entry.number)) and len({entry.step, other.step} - {None}) > 1
        }
        if self._is_ahead:
            local = [entry for entry in local if entry.number not in clashes]
        else:
            self._held = {number: it for number, it in self._held.items() if number not in clashes}
        return sorted([*self._held.values(), *local], key=lambda entry: entry.number)

    def forget(self, number: int) -> None:
        """The mirror's snapshot of this number is of no use, and the next one will replace it."""
        self._held.pop(number, None)

    def send_record(self, whole: bool = False) -> None:
        """Send the files that have changed. Of metrics, only what is new goes, unless `whole`."""
        here = store_at(self._directory)
        with storage_errors("update the mirror", self.url):
            for name in _files(self._directory):
                stamp, growing = here.stamp(name), self._growing.get(name)
                if not stamp or (
                    self._sent.get(name) == stamp and not (whole and growing and growing.is_split)
                ):
                    continue
                if not os.access(path := f"{self._directory}/{name}", os.R_OK):
                    with self._chores.attempt("mirror", path):
                        raise PermissionError("it may not be read")
                elif stream_of(name) is None:
                    _copy(self._directory, self.url, name)
                else:
                    growing = self._growing.setdefault(name, GrowingCopy(self.url, name))
                    growing.update(here.read(name, _ANY_SIZE), whole)
                self._sent[name] = stamp

    def update(self, entries: Sequence[RunSnapshot], whole: bool = False) -> None:
        """Make the mirror hold these snapshots. The record goes first, since a snapshot points into it."""
        self.send_record(whole)
        for entry in reversed(entries):
            copy = entry._replace(path=snapshot_path(self.url, entry.number))
            if self._held.get(entry.number) == copy or is_out_of_reach(entry.path):
                continue
            try:
                if entry.number not in self._held:
                    like = self._held[max(self._held)].path if self._held else None
                    copy_snapshot(entry.path, copy.path, like)
            except (CorruptSnapshotError, SnapshotNotFoundError) as error:  # the others are still needed
                warn(f"A snapshot is not mirrored. {error}", RuntimeWarning)
                continue
            write_label(copy.path, copy)
            self._held[entry.number] = copy
        if not entries or entries[-1].number in self._held:
            for number in set(snapshot_numbers(self.url)).difference(entry.number for entry in entries):
                with self._chores.attempt("delete", folder := snapshot_path(self.url, number)):
                    remove_snapshot(folder)
                self.forget(number)


def _files(root: str) -> Iterator[str]:
    """What is mirrored besides snapshots, as paths below `root`."""
    import fsspec

    system, top = fsspec.core.url_to_fs(root) if is_url(root) else (fsspec.filesystem("file"), root)
    system.invalidate_cache()
    for name in set(store_at(root).names()).difference(_LOCAL_ONLY):
        for path in sorted(system.find(f"{top}/{name}")):  # the first start, which names the run, first
            parts = path[len(top) + 1 :].split("/")
            if not is_ours(parts[-1]) and not {"", ".", ".."}.intersection(parts):
                yield "/".join(parts)


def _copy(source: str, target: str, name: str) -> None:
    folder, base = os.path.split(f"{target}/{name}")
    try:
        data = store_at(source).read(name, _ANY_SIZE)
    except FileNotFoundError:  # a link to nowhere, or one of the user's files that has just gone
        return
    write_bytes(folder, base, data)
