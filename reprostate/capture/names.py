"""The names of a module's parts and of all registered parameters, as they are without any wrapper."""

from collections.abc import Iterator, Mapping

import torch
from torch import nn

from ..internals.modules import children_of, parameters_of, submodules, wrapped_name


def plain_name(root: nn.Module, name: str) -> str:
    """A `state_dict` key of `root`, less the parts that only wrappers add."""
    parts = []
    module: nn.Module | None = root
    for part in name.split("."):
        if module is None or part != wrapped_name(module):
            parts.append(part)
        module = None if module is None else children_of(module).get(part)
    return ".".join(parts)


def parameter_names(objects: Mapping[str, object]) -> dict[str, torch.Tensor]:
    """One name for each parameter of the registered objects, whatever the order of registration.

    A name that leads through a dict or list is the last choice, since training may put another module there.
    """
    found = [
        (isinstance(obj, (dict, list)), label, parameter)
        for name, obj in objects.items()
        for label, parameter in _parameters(name, obj)
    ]
    best: dict[int, tuple[str, torch.Tensor]] = {}
    for _, label, parameter in sorted(found, key=lambda entry: entry[:2]):
        best.setdefault(id(parameter), (label, parameter))
    return dict(best.values())


def _parameters(name: str, obj: object, inside: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(obj, nn.Module):
        for prefix, module in submodules(obj, f"{name}."):
            yield from (
                (prefix + key, value) for key, value in parameters_of(module).items() if value is not None
            )
    elif isinstance(obj, torch.Tensor):
        yield name, obj
    elif isinstance(obj, (dict, list)) and not inside:
        for key, value in obj.items() if isinstance(obj, dict) else enumerate(obj):
            if isinstance(value, nn.Module) or getattr(value, "requires_grad", False):
                yield from _parameters(f"{name}.{key}", value, inside=True)
