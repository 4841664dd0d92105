"""The training loop and the run directory. docs/runs.md describes both."""

from .arguments.retention import EarlyStopping, KeepBest, KeepLast, KeepLog
from .directory.layout import RunSnapshot, is_run, list_snapshots, newest_snapshot, read_config, read_starts
from .directory.record import recorded_seed
from .experiment import Experiment
from .run import Run
from .trackers import RunInfo, Tracker
from .trainable import Trainable

__all__ = [
    "EarlyStopping",
    "Experiment",
    "KeepBest",
    "KeepLast",
    "KeepLog",
    "Run",
    "RunInfo",
    "RunSnapshot",
    "Tracker",
    "Trainable",
    "is_run",
    "list_snapshots",
    "newest_snapshot",
    "read_config",
    "read_starts",
    "recorded_seed",
]
