"""A run directory and its mirror that have each gone on without the other.

The one that went further is the run. The other's part is a *branch*, which is set aside, since the two may
have been trained with other settings.
"""

from typing import Any

from ...snapshot import newest_number, storage_errors, store_at
from .layout import STARTS, read_start, snapshot_numbers, start_numbers
from .rewinds import copy_record, move_snapshots


def set_branch_aside(behind: str, ahead: str, aside: str) -> bool:
    """Returns whether `behind` had one. It can be done again after a crash."""
    ours, theirs = _starts_apart(behind, ahead), _starts_apart(ahead, behind)
    firsts = [it.get("first_snapshot") for it in (*ours.values(), *theirs.values())]
    newest = newest_number(behind)
    parting = min((it for it in firsts if isinstance(it, int)), default=newest + 1)
    numbers = [it for it in snapshot_numbers(behind) if parting <= it <= newest]
    if not (numbers or ours):
        return False
    with storage_errors("set aside a branch of", behind):
        copy_record(behind, aside)
        move_snapshots(behind, aside, numbers)
        for number in ours:
            store_at(f"{behind}/{STARTS}").remove(f"{number}.json")
    return True


def _starts_apart(root: str, other: str) -> dict[int, dict[str, Any]]:
    """By number, the starts that came after the last one that both have."""
    found: dict[int, dict[str, Any]] = {}
    for number in reversed(start_numbers(root)):
        start = read_start(root, number)
        if start and start.get("began") == read_start(other, number).get("began"):
            return found
        found[number] = start
    return {}
