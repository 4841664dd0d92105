"""A snapshot that rides in a training framework's own checkpoint. The integrations are built on this."""

from .carried import (
    KEY,
    dump_beside,
    dump_inside,
    has_snapshot_beside,
    is_checkpoint,
    load_beside,
    load_inside,
    open_carried,
)
from .demands import require_engine, require_loader
from .holdings import tensors_in, tensors_in_files
from .roster import Roster, frozen_parameters

__all__ = [
    "KEY",
    "Roster",
    "dump_beside",
    "dump_inside",
    "frozen_parameters",
    "has_snapshot_beside",
    "is_checkpoint",
    "load_beside",
    "load_inside",
    "open_carried",
    "require_engine",
    "require_loader",
    "tensors_in",
    "tensors_in_files",
]
