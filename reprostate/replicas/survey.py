"""All that is registered, sorted by the part that it plays in a pass."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..capture import Registry, keep_local
from ..data import DataLoader
from ..errors import UsageError
from ..seeds import GENERATORS
from .holdings import Holdings
from .refusals import require_fit


class Survey:
    def __init__(self) -> None:
        self.held: list[Holdings] = []
        self.modules: dict[str, nn.Module] = {}
        self.skips: dict[int, Callable[[str], bool]] = {}
        self.parameters: dict[str, torch.Tensor] = {}  # and other tensors that may get a gradient
        self.watched: dict[str, Any] = {}  # generators, arrays and loaders
        self._wrappers: list[DistributedDataParallel] = []
        self._lazy: list[str] = []

    def update(self, registry: Registry) -> None:
        """By name, so that the order is the same on all ranks."""
        known, held = {holdings.name: holdings for holdings in self.held}, []
        for name, root in sorted(registry.everything.items()):
            if name not in known or not known[name].is_current(root, registry.skipped(name)):
                known[name] = Holdings(name, root, registry.skipped(name))
                require_fit(known[name])
            held.append(known[name])
        if held != self.held:
            self.held = held
            self._sort()
        for wrapper in self._wrappers:  # a load or the script may have changed its flags
            keep_local(wrapper)

    def require_initialised(self) -> None:
        for path in self._lazy:
            if nn.parameter.is_lazy(self.parameters[path]):
                raise UsageError(
                    f"{path} is lazy, so each process would initialise it in another pass. Run one batch "
                    "through the model during set-up."
                )

    def _sort(self) -> None:
        objects = _once({path: it for holdings in self.held for path, it in holdings.objects.items()})
        self.modules = _once({path: it for holdings in self.held for path, it in holdings.modules.items()})
        self.skips = {key: it for holdings in reversed(self.held) for key, it in holdings.skips.items()}
        parameters = {path: it for path, it in objects.items() if isinstance(it, torch.Tensor) and it.is_leaf}
        for path, optimizer in objects.items():
            if isinstance(optimizer, torch.optim.Optimizer):  # whose lists may be too long for the walk
                trained = (it for group in optimizer.param_groups for it in group["params"])
                parameters |= {f"{path}[{index}]": it for index, it in enumerate(trained)}
        self.parameters = _once(parameters)
        self._lazy = [path for path, it in self.parameters.items() if nn.parameter.is_lazy(it)]
        kinds = (*GENERATORS, np.ndarray, DataLoader)
        self.watched = {path: it for path, it in objects.items() if isinstance(it, kinds)}
        wrappers = (it for holdings in self.held for _, it in holdings.wrappers)
        self._wrappers = [it for it in wrappers if isinstance(it, DistributedDataParallel)]


def _once(by_path: dict[str, Any]) -> dict[str, Any]:
    """Each object under its first path."""
    first: dict[int, str] = {}
    return {path: it for path, it in by_path.items() if first.setdefault(id(it), path) == path}
