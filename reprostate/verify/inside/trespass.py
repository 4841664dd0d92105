"""Stop a script whose own code is about to change a folder that it must leave alone."""

import os
import sys
from pathlib import Path
from typing import Any

from ...snapshot import is_url
from .journal import Journal

_WRITING = os.O_WRONLY | os.O_RDWR
# Python's audit events that change a path: which argument is the path, and which its folder's descriptor.
_CHANGES: dict[str, list[tuple[int, int | None]]] = {
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.truncate": [(0, None)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
    "shutil.rmtree": [(0, None)],
}


def forbid_writing(folder: str, journal: Journal) -> None:
    """Python reports what goes through its own functions, and not what a C library opens by itself."""
    if is_url(folder):
        return
    root = Path(folder).resolve()

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & _WRITING:
            paths = [arguments[0]]
        elif event in _CHANGES:
            paths = [arguments[it] for it, at in _CHANGES[event] if at is None or arguments[at] in (-1, None)]
        else:
            return
        for path in (Path(os.path.realpath(os.fsdecode(it))) for it in paths if not isinstance(it, int)):
            is_idle = "__pycache__" in path.parts or (event == "os.mkdir" and path.exists())
            is_hit = path.is_relative_to(root) or (event == "shutil.rmtree" and root.is_relative_to(path))
            if is_hit and not is_idle:
                journal.require_inside(path, "writes to")

    sys.addaudithook(check)
