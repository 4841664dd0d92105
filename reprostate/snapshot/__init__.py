"""Value tree <-> files. docs/format.md describes what is stored."""

from .catalog import stored_in
from .commit import copy_snapshot, delete_snapshot, is_snapshot
from .crypto import Secret, checked_secret
from .digest import digest
from .memory import checksum
from .names import LOCK, is_ours
from .reader import Listing, Reader, open_snapshot
from .store import PathLike, Store, is_url, normalise, storage_errors, store_at
from .tree import Contents, Shard, Stored, Tagged, Target, Tree
from .view import Snapshot
from .writer import Writer

__all__ = [
    "LOCK",
    "Contents",
    "Listing",
    "PathLike",
    "Reader",
    "Secret",
    "Shard",
    "Snapshot",
    "Store",
    "Stored",
    "Tagged",
    "Target",
    "Tree",
    "Writer",
    "checked_secret",
    "checksum",
    "copy_snapshot",
    "delete_snapshot",
    "digest",
    "is_ours",
    "is_snapshot",
    "is_url",
    "normalise",
    "open_snapshot",
    "storage_errors",
    "store_at",
    "stored_in",
]
