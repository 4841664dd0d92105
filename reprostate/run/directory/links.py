"""`snapshot/latest` and `best`. They are for people and scripts: a resume goes by the numbered folders.

Where a file system or a copy has no links, each is a small file that holds what the link would, as in git.
"""

import contextlib
import os
import re
from collections.abc import Iterable

from ...snapshot import LOCK, is_reserved, is_snapshot, store_at
from .layout import BEST, LABEL, LATEST, SNAPSHOTS, read_json, snapshot_numbers, snapshot_path, write_bytes
from .tidying import remove_snapshot, set_aside

_TARGET = re.compile(rf"({SNAPSHOTS}/)?[0-9]+")


def link_target(link: str) -> str | None:
    """What a link, or the file that stands for one, points to."""
    if os.path.islink(link):
        return os.readlink(link)
    with contextlib.suppress(OSError):
        text = store_at(os.path.dirname(link)).read(os.path.basename(link), 64).decode(errors="replace")
        return text.strip() if _TARGET.fullmatch(text.strip()) else None
    return None


def original_of(path: str) -> str | None:
    """The run's snapshot that `path` repeats, in a copy of the run that followed its links."""
    for name in (BEST, LATEST):
        if path.endswith(f"/{name}") and (files := _files(path)):
            run = path.removesuffix(f"/{name}")
            folders = (snapshot_path(run, number) for number in snapshot_numbers(run))
            alike = (it for it in folders if _files(it) == files)  # as are all between which nothing changed
            return next((it for it in alike if read_json(it, LABEL) == read_json(path, LABEL)), None)
    return None


def broken_link(link: str) -> str | None:
    """What is wrong with a link that should lead to a snapshot."""
    if target := link_target(link):
        path = os.path.join(os.path.dirname(link), target)
        if not (os.path.exists(path) and is_snapshot(path)):
            return f"{link!r} points to {target!r}, which is gone or holds no snapshot"
    return None


def point(directory: str, name: str, number: int | None, snapshots: Iterable[str]) -> None:
    """Make `LATEST` or `BEST` lead to a snapshot, or with None to nothing. `snapshots` are the run's."""
    link, target = f"{directory}/{name}", f"{SNAPSHOTS}/{number}" if name == BEST else str(number)
    folder, new, known = os.path.dirname(link), f"{link}.ATOMIC", list(snapshots)
    if number is None:
        if link_target(link):
            os.unlink(link)
        return
    if os.path.islink(link) and os.readlink(link) == target:
        return
    for path in (link, new):
        if os.path.lexists(path) and not link_target(path):
            _make_way(directory, path, known, reserved=name == LATEST or path == new)
    store_at(folder).remove(os.path.basename(new))
    try:
        os.symlink(target, new)
    except OSError:  # file systems without links say so in many ways; a real fault fails the next line too
        write_bytes(folder, os.path.basename(link), f"{target}\n".encode())
    else:
        os.replace(new, link)
        store_at(folder).sync()  # before the old target is removed


def drop_hollow_links(directory: str) -> None:
    """A zip archive has an empty folder for each link. `LATEST` tells that from a `BEST` of the user's."""
    with contextlib.suppress(OSError):
        os.rmdir(f"{directory}/{LATEST}")
        os.rmdir(f"{directory}/{BEST}")


def _make_way(directory: str, path: str, snapshots: list[str], reserved: bool) -> None:
    """A copy of the run that followed its links has a second copy of a snapshot here."""
    copied = os.path.isfile(f"{path}/{LABEL}") and is_snapshot(path)
    if not (copied or reserved):
        raise FileExistsError("something that the run did not write has that name. Move it, to get the link.")
    if copied and _files(path) in map(_files, snapshots):
        remove_snapshot(path)
    if os.path.lexists(path):
        set_aside(directory, path)


def _files(folder: str) -> dict[str, int]:
    """A data file's name is drawn at random, and its contents never change."""
    with contextlib.suppress(OSError):
        return {
            it.name: it.stat().st_size
            for it in os.scandir(folder)
            if is_reserved(it.name) and it.name != LOCK
        }
    return {}
