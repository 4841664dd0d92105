"""What `State` does, for the parts of the package that need more of it than its public methods."""

from .clock import Clock
from .determinism import Deterministic
from .engine import Engine

__all__ = ["Clock", "Deterministic", "Engine"]
