"""The folders of `save_state`: which is the newest, and accelerate's automatic naming."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from accelerate.utils import ProjectConfiguration

from ...errors import UsageError
from ...frameworks import UNFINISHED, is_being_replaced, on_first_rank
from ...snapshot import PathLike, normalise


def newest_checkpoint(folder: PathLike) -> Path | None:
    """`folder` if `save_state` wrote it, or else the newest whole checkpoint in it, or else None.

    Where names differ in a number alone, as `step_9` and `step_10` do, the highest is the newest.
    Otherwise it is the one that was written last.
    """
    folder = Path(normalise(folder))
    if _is_whole(folder):
        return folder
    found = [it for it in folder.glob("*") if _is_whole(it)]
    if len({re.sub(r"\d+", "0", it.name) for it in found}) == 1:
        return max(found, key=_numbers)
    return max(found, key=lambda it: it.stat().st_mtime_ns, default=None)


@contextmanager
def numbered(project: ProjectConfiguration) -> Iterator[tuple[Path, Path]]:
    """Yields the next folder, and where to prepare it. Collective.

    accelerate would delete the oldest checkpoints first, and a kill could then leave none.
    """
    root = Path(normalise(project.project_dir))
    folder = root / "checkpoints" / f"checkpoint_{project.iteration}"
    with on_first_rank() as first:
        if first and folder.exists():
            raise UsageError(
                f"{str(folder)!r} exists already. Resume from the newest checkpoint with "
                "accelerator.load_state(), or choose another project_dir."
            )
    project.automatic_checkpoint_naming = False
    try:
        yield folder, root
    finally:
        project.automatic_checkpoint_naming = True
    with on_first_rank() as first:
        if first and project.total_limit is not None:
            ours = (it for it in folder.parent.iterdir() if re.fullmatch(r"checkpoint_\d+", it.name))
            older = sorted((it for it in ours if _numbers(it) < _numbers(folder)), key=_numbers, reverse=True)
            for old in older[max(project.total_limit - 1, 0) :]:
                shutil.rmtree(old)


def _is_whole(folder: Path) -> bool:
    is_saved = is_being_replaced(folder) or (folder / "random_states_0.pkl").exists()
    return is_saved and not folder.name.startswith(UNFINISHED)


def _numbers(folder: Path) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", folder.name)]
