"""Other libraries, one file each. The trackers for `Run(trackers=...)` are exported here.

A new tracker is one class with the three methods of `Tracker`; `wandb.py` is the shortest example. It calls
`extras.require` when it is made, imports its library in `start`, and has an extra in setup.cfg.

The other files are imported by their own names, as in `reprostate.integrations.nauka`, since each
imports its library.
"""

from ..run import RunInfo, Tracker
from .mlflow import MLflow
from .tensorboard import TensorBoard
from .wandb import WandB

__all__ = ["MLflow", "RunInfo", "TensorBoard", "Tracker", "WandB"]
