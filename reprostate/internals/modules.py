"""What an `nn.Module` holds itself, and the modules that only wrap another, such as DDP."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")  # by torch.compile and activation checkpointing


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """The live table, like the next two. Use `items()`: a TorchScript module's tables cannot be iterated."""
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or buffer not in module._non_persistent_buffers_set


def loads_itself(module: nn.Module) -> bool:
    """Whether code other than torch's runs when it is given a `state_dict`."""
    methods = type(module).load_state_dict, type(module)._load_from_state_dict
    overrides = any(not method.__module__.startswith("torch.nn.modules.") for method in methods)
    return overrides or bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def with_entries(state: dict[str, Any], entries: dict[str, Any]) -> dict[str, Any]:
    """A `state_dict` with some entries replaced. It keeps the versions that torch has hung on it."""
    copy = OrderedDict(state | entries)
    vars(copy).update(getattr(state, "__dict__", {}))
    return copy


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def wrapped_name(module: nn.Module) -> str | None:
    """The name of the child that `module` wraps, if it is a wrapper."""
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return "module"
    return next((name for name in _WRAPPED if name in module._modules), None)


def unwrap(module: nn.Module) -> nn.Module:
    while name := wrapped_name(module):
        module = module.get_submodule(name)
    return module


def submodules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each submodule under each of its prefixes. A wrapper comes before its module, with the same prefix."""
    yield prefix, module
    wrapped = wrapped_name(module)
    for name, child in module._modules.items():
        if child is not None:
            yield from submodules(child, prefix if name == wrapped else f"{prefix}{name}.")
