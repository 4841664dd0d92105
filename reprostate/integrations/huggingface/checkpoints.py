"""Which of the `Trainer`'s checkpoints to resume from."""

import json
import re
import zipfile
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME

from ... import ranks
from ...errors import SnapshotNotFoundError
from ...frameworks import on_first_rank
from ...snapshot import PathLike, normalise


def chosen(request: PathLike | bool | None, output_dir: str) -> str | None:
    """The folder for `resume_from_checkpoint`, or None to start afresh. Collective.

    True means the newest whole checkpoint. So does the path of the newest, whole or not, which is what
    `get_last_checkpoint` gives.
    """
    choice = None
    with on_first_rank() as first:
        if first and request:
            folders = _newest_first(Path(output_dir))
            if request is not True and [folder := Path(normalise(request))] != folders[:1]:
                folders = [folder]
                if not _is_whole(folder):
                    raise SnapshotNotFoundError(
                        f"{str(folder)!r} is not a whole checkpoint. To take the newest that is, pass "
                        "resume_from_checkpoint=True."
                    )
            if whole := next(filter(_is_whole, folders), None):
                _remove_torn_streams(whole)
                choice = str(whole)
    return ranks.team("state").broadcast(choice)  # type: ignore[no-any-return]


def begin_saving(folder: Path) -> None:
    """The `Trainer` overwrites a checkpoint in place, which must not pass for whole. Collective."""
    with on_first_rank() as first:
        if first:
            (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)


def _newest_first(output_dir: Path) -> list[Path]:
    folders = (it for it in Path(normalise(output_dir)).glob("*") if re.fullmatch(r"checkpoint-\d+", it.name))
    return sorted(folders, key=lambda it: -int(it.name.partition("-")[2]))


def _is_whole(folder: Path) -> bool:
    """This file is the last that rank 0 writes."""
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return True


def _remove_torn_streams(folder: Path) -> None:
    """Rank 0 does not wait for the other ranks to write these. The snapshot has their streams too."""
    for file in folder.glob("rng_state_*.pth"):
        if not zipfile.is_zipfile(file):
            file.unlink()
