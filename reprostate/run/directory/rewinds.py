"""Going back to an older snapshot, with everything later set aside.

Rewind k is decided once `rewinds/<k>.json` is written. The rest can be done again any number of times, so the
next start finishes it after a crash, and does it in a run directory or a mirror that has missed it.
"""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

from ...errors import CorruptSnapshotError
from ...snapshot import (
    PathLike,
    copy_snapshot,
    is_committed,
    is_reserved,
    is_url,
    normalise,
    numbers_in,
    storage_errors,
    store_at,
)
from .layout import (
    ASIDE,
    BEST,
    CONFIG,
    LABEL,
    LATEST,
    PARENT,
    PLACES,
    REWINDS,
    SNAPSHOTS,
    STARTS,
    RunSnapshot,
    read_json,
    read_starts,
    snapshot_numbers,
    snapshot_path,
    start_numbers,
    write_bytes,
    write_json,
    write_label,
)
from .links import link_target, point
from .pieces import read_whole
from .rows import file_name, streams_in
from .tidying import remove_snapshot


@dataclass(frozen=True)
class Rewind:
    """The record of one. `snapshot` is the highest number that stays, and `step` is where the run goes on."""

    snapshot: int
    step: int
    time: str
    reopens: RunSnapshot | None = None  # a snapshot that had ended the run
    sets_aside: bool = True  # false if nothing came after it
    done: bool = False


def read_rewinds(run: PathLike) -> dict[int, Rewind]:
    """By number, oldest first. What rewind k set aside is a run directory of its own, `aside/<k>`."""
    folder, found = f"{normalise(run)}/{REWINDS}", {}
    for number in numbers_in(folder, ".json"):
        match read_json(folder, f"{number}.json"):
            case {"snapshot": int(last), "step": int(step), "reopens": None | [_, _, _] as label, **rest}:
                reopens = RunSnapshot(last, "", *label) if label else None
                flags = bool(rest.get("sets_aside", True)), bool(rest.get("done"))
                found[number] = Rewind(last, step, str(rest.get("time")), reopens, *flags)
            case _:
                raise CorruptSnapshotError(f"'{folder}/{number}.json' is no record of a rewind. Restore it.")
    return found


def catch_up(*roots: str) -> dict[int, Rewind]:
    """Have each copy of the run finish every rewind that any of them knows of, and return them all."""
    known = {root: read_rewinds(root) for root in roots}
    every = dict(sorted({number: it for own in known.values() for number, it in own.items()}.items()))
    for number, rewind in every.items():
        for root in roots:
            if not (own := known[root].get(number)) or not own.done:
                _carry_out(root, number, own or rewind)
    if latest := _contested(known, max(every, default=0)):
        every[number := max(every) + 1] = latest
        for root in roots:
            _carry_out(root, number, latest)
    return every


def _contested(known: dict[str, dict[int, Rewind]], number: int) -> Rewind | None:
    """Of two rewinds that two copies made under one number, the later, unless the run has gone on since."""
    made = {own[number].time: own[number] for own in known.values() if number in own}
    if len(made) < 2:
        return None
    began = (str(start.get("began")) for root in known for start in read_starts(root))
    return made[max(made)] if max(began, default="") < max(made) else None


def go_back(rewind: Rewind, *roots: str) -> int:
    """Carry it out in each copy of the run, in the order given, and return its number."""
    number = max(catch_up(*roots), default=-1) + 1
    for root in roots:
        _carry_out(root, number, rewind)
    return number


def _carry_out(root: str, number: int, rewind: Rewind) -> None:
    aside = f"{root}/{ASIDE}/{number}"
    _write(root, number, replace(rewind, done=False))
    with storage_errors("set aside the later part of", root):
        if rewind.sets_aside and start_numbers(root):
            copy_record(root, aside)  # the metrics are cut back only when the rewind is done
        move_snapshots(root, aside, [it for it in snapshot_numbers(root) if it > rewind.snapshot])
        if is_committed(newest := snapshot_path(root, rewind.snapshot)):
            if rewind.reopens:
                write_label(newest, rewind.reopens._replace(stopped=False))
            if not is_url(root):
                point(root, LATEST, rewind.snapshot, ())
    _write(root, number, replace(rewind, done=True))


def move_snapshots(root: str, aside: str, numbers: list[int]) -> None:
    for name in () if is_url(root) else (LATEST, BEST):
        if os.path.basename(link_target(f"{root}/{name}") or "") in map(str, numbers):
            point(root, name, None, ())
    for it in numbers:
        (_move_remote if is_url(root) else _move)(snapshot_path(root, it), snapshot_path(aside, it))
    if numbers and not is_url(root):
        store_at(f"{aside}/{SNAPSHOTS}").sync()
        store_at(f"{root}/{SNAPSHOTS}").sync()


def _write(root: str, number: int, rewind: Rewind) -> None:
    label = rewind.reopens and rewind.reopens[2:]
    write_json(f"{root}/{REWINDS}", f"{number}.json", asdict(rewind) | {"reopens": label})


def copy_record(root: str, target: str) -> None:
    """A run's config, lineage, metrics and starts."""
    names = [CONFIG, PARENT, PLACES, *map(file_name, streams_in(root))]
    copy_files(root, target, names)
    copy_files(f"{root}/{STARTS}", f"{target}/{STARTS}", [f"{it}.json" for it in start_numbers(root)])


def copy_files(source: str, target: str, names: Iterable[str]) -> None:
    """Those that are there."""
    for name in names:
        with storage_errors("copy", f"{source}/{name}"), contextlib.suppress(FileNotFoundError):
            write_bytes(target, name, read_whole(source, name))


def _move_remote(source: str, target: str) -> None:
    names = [LABEL]
    try:
        if is_committed(source):  # or a killed dump left it, or an earlier attempt has copied it
            copy_snapshot(source, target)
    except CorruptSnapshotError:
        names = [it for it in store_at(source).names() if it == LABEL or is_reserved(it)]
    copy_files(source, target, names)
    remove_snapshot(source)


def _move(source: str, target: str) -> None:
    store_at(os.path.dirname(target)).create()
    if os.path.islink(source):  # to another disk, perhaps by a relative path
        if not os.path.lexists(target):
            os.symlink(os.path.realpath(source), target)
        os.unlink(source)
        return
    mode = os.stat(source).st_mode
    if is_read_only := not os.access(source, os.W_OK):  # moving a folder rewrites its entry ".."
        os.chmod(source, mode | 0o200)
    os.rename(source, target)
    if is_read_only:
        os.chmod(target, mode)
