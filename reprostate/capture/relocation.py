"""A job that resumes may get other GPUs. What was on each saved one goes to the one that took its place."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..accelerator import accelerator
from ..errors import warn
from ..snapshot.tree import Contents, Stored, Tagged, Tree
from .names import plain_name


class Relocation:
    """Where the registered modules and tensors were, and are now, tells which GPU that is.

    If none is on a GPU, the one that the saved process had chosen gives way to this process's.
    """

    def __init__(self, saved: Contents, live: Mapping[str, Any]) -> None:
        pairs = list(dict.fromkeys(_moves(saved.objects, live))) if accelerator().is_started() else []
        chosen = saved.own.get("streams", {}).get("gpu")
        if not pairs and chosen is not None and accelerator().is_available():
            pairs = [(chosen, accelerator().chosen_index())]
        self._moves = dict(pairs)
        self._is_one_to_one = len(pairs) == len(set(self._moves.values()))
        before, after = set(self._moves), set(self._moves.values())
        self._moves.update(zip(sorted(after - before), sorted(before - after), strict=False))  # a swap

    def device(self, saved: torch.device | str) -> torch.device:
        device = torch.device(saved)
        if not accelerator().owns(device):
            return device
        if not accelerator().is_available():
            return torch.device("cpu")
        index = self._moves.get(device.index, device.index)
        if index is None or index >= accelerator().count():
            index = next(iter(self._moves.values()), accelerator().chosen_index())
        return torch.device("cuda", index)

    def stream(self, name: str, device: str) -> tuple[str, str]:
        """The key of a named stream."""
        is_numbered = device.startswith("cuda:") and accelerator().is_available()
        return name, str(self.device(device)) if is_numbered else device

    def streams(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The state of a GPU is None if no saved one has come to it."""
        if not self._is_one_to_one:
            warn("The model is divided among the GPUs in another way, so its random draws will differ.")
        moved = {self._moves.get(index, index): state for index, state in enumerate(saved["cuda"])}
        return saved | {
            "cuda": [moved.get(index) for index in range(max(moved, default=-1) + 1)],
            "named": {self.stream(*key): state for key, state in saved["named"].items()},
        }


def _moves(saved: Mapping[str, Tree], live: Mapping[str, Any]) -> Iterator[tuple[int, int]]:
    for name in sorted(saved.keys() & live.keys()):
        for stored, tensor in _counterparts(saved[name], live[name]):
            if not (isinstance(stored, Stored) and isinstance(tensor, torch.Tensor)):
                continue
            if accelerator().owns(stored.device) and accelerator().owns(tensor.device):
                yield torch.device(stored.device).index, tensor.device.index


def _counterparts(saved: Tree, live: Any) -> list[tuple[Any, Any]]:
    tree = saved.value if isinstance(saved, Tagged) else saved
    if isinstance(live, nn.Module) and isinstance(tree, dict):
        return [(tree.get(plain_name(live, key)), it) for key, it in live.named_parameters()]
    return [(tree, live)]
