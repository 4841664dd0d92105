"""The folder of a replay: a copy of the run as it was at a snapshot. The run itself is only read."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from ...errors import CorruptSnapshotError, SnapshotNotFoundError, UsageError, WrongKeyError
from ...run import RunSnapshot, list_snapshots, read_parent, read_rewinds, read_starts
from ...run.context import Progress
from ...run.directory.layout import CONFIG, REWINDS, SEED, snapshot_path, write_label
from ...run.directory.rewinds import copy_files, copy_record
from ...snapshot import copy_snapshot, is_url, normalise
from ..curves import Curves
from ..keys import Keys
from ..opening import opened
from ..text import say

_IN_MID_STEP = ("failed", "interrupted", "left")  # how a start may end with its last step begun
_LOST = (CorruptSnapshotError, SnapshotNotFoundError)  # a run that is training may prune at any moment


def is_on_record(run: str, step: int, recorded: Curves, keys: Keys) -> bool:
    """False if only a start that was killed, or is still training, can have taken the step.

    Raises if none can. The step that a start died in counts, since that is the one to look at.
    """
    parent = read_parent(run) or {}
    if step < parent.get("step", 0):
        raise UsageError(
            f"The run {run!r} was forked at step {parent['step']}, so step {step} is its parent's. "
            f"Replay {parent.get('run') or 'the run that wrote ' + str(parent.get('snapshot'))!r}."
        )
    start = (read_starts(run) or [{}])[-1]
    if start.get("last_step") is None:
        dumped = next((at for at, _ in _newest_first(run, keys)), 0)
        return step < dumped or any(step <= max(curve) for curve in recorded.values())
    rewinds = [it for it in read_rewinds(run).values() if it.sets_aside and it.time > start["stopped"]]
    end = rewinds[-1].step if rewinds else start["last_step"] + (start.get("ended") in _IN_MID_STEP)
    if step >= end:
        raise UsageError(
            f"The run {run!r} has not taken step {step}."
            + (f" Steps count from 0, as in its metrics, and the last is --step {end - 1}." if end else "")
        )
    return True


def free_folder(given: str | None, run: str, step: int) -> str:
    if given is None:
        name = normalise(f"replay-{os.path.basename(run)}-{step}")
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        given = next(it for it in names if not os.path.lexists(it))
    if is_url(folder := normalise(given)):
        raise UsageError(f"A replay needs a local folder, and {folder!r} is a URL. Give another --into.")
    folder = os.path.realpath(folder)
    if not is_url(run) and Path(folder).is_relative_to(os.path.realpath(run)):
        raise UsageError(f"{folder!r} lies in the run, which a replay leaves alone. Give another --into.")
    if os.path.exists(folder) and (not os.path.isdir(folder) or os.listdir(folder) or folder == os.getcwd()):
        raise UsageError(f"{folder!r} is there already, and would be lost. Give a new folder as --into.")
    return folder


def prepare(run: str, step: int, folder: str, keys: Keys) -> str | None:
    """Copy the newest whole snapshot up to the step, and return its path; None to begin at the start."""
    copy_files(run, folder, [CONFIG, SEED])
    for entry in _candidates(run, step, keys):
        try:
            copy_snapshot(entry.path, copy := snapshot_path(folder, entry.number))
        except _LOST as error:
            say(f"Warning: {error} The replay begins earlier.", err=True)
            continue
        write_label(copy, entry)
        copy_record(run, folder)  # the script's start cuts the metrics back, as at any resume
        reopenings = [
            f"{number}.json"
            for number, it in read_rewinds(run).items()
            if it.done and it.reopens and it.snapshot == entry.number
        ]
        copy_files(f"{run}/{REWINDS}", f"{folder}/{REWINDS}", reopenings)
        return entry.path
    if parent := read_parent(run):
        raise SnapshotNotFoundError(
            f"The fork {run!r} has no snapshot at or before step {step}, and {parent.get('snapshot')!r}, "
            "which it began from, is gone. Give a later --step."
        )
    return None


def _candidates(run: str, step: int, keys: Keys) -> Iterator[RunSnapshot]:
    yield from (entry for at, entry in _newest_first(run, keys) if at <= step)
    if parent := read_parent(run):  # the fork's own copy may have been pruned
        entry = RunSnapshot(0, parent["snapshot"], parent["step"], None)
        if _step_of(entry, keys) == parent["step"]:
            yield entry


def _newest_first(run: str, keys: Keys) -> Iterator[tuple[int, RunSnapshot]]:
    for entry in reversed(list_snapshots(run)):
        if (at := _step_of(entry, keys)) is not None:
            yield at, entry


def _step_of(entry: RunSnapshot, keys: Keys) -> int | None:
    """The script has its own key. Ours is needed only where the label does not count what the run counts."""
    try:
        with opened(entry.path, keys, plain_too=True) as reader:
            return Progress.of(reader.header).step
    except WrongKeyError:
        if keys or not entry.step:
            raise
        return entry.step
    except _LOST:
        return None
