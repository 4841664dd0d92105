"""A step as a fixed number of replicas, each with one batch, on however many processes there are.

A process makes one pass for each replica in its share. Outside the passes all processes hold the same
state and run the same code, so any one of them stands for the run.
"""

from .runner import Replicas

__all__ = ["Replicas"]
