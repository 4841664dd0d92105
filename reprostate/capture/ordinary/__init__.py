"""Ordinary attributes: a snapshot holds those that training changed, and set-up supplies the rest.

`survey` finds the objects that a registered one leads to, and a `holder` notes what each of them holds.
Together those notes are a `baseline`. `changes` turns what differs from it into a tree, and back.
`setup` keeps the baselines, and knows when to take them.
"""

from .setup import SetUp
from .skipping import as_paths, as_patterns, is_skipped
from .survey import Baseline

__all__ = ["Baseline", "SetUp", "as_paths", "as_patterns", "is_skipped"]
