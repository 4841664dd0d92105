"""Buffers, attributes and what is frozen: each pass starts from the same ones, and replica 0's are kept."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UsageError
from ..internals.modules import buffers_of
from ..internals.tensors import copy_all
from .exchange import Exchange
from .holdings import are_same
from .watch import is_unchanged

_PLAIN = (type(None), bool, int, float, str, bytes)
_ABSENT = object()


class Carried:
    """For one call. A table is a module's attributes or its buffers, by name."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        skips: Mapping[int, Callable[[str], bool]],
        parameters: Iterable[Tensor],
    ) -> None:
        self._trains = [(parameter, parameter.requires_grad) for parameter in parameters]
        self._toggled: list[int] = []  # the parameters that replica 0 froze or thawed
        self._skips = {path: skips[id(module)] for path, module in modules.items()}
        self._tables: list[tuple[str, dict[str, Any]]] = []
        buffers = {}
        for path, module in modules.items():
            own = buffers_of(module)
            buffers.update({id(it): (f"{path}.{key}", it) for key, it in own.items() if _is_writable(it)})
            if not isinstance(module, torch.jit.ScriptModule):
                self._tables += [(path, vars(module)), (path, own)]
        self._views = [table.values() for _, table in self._tables]
        self._values = list(chain.from_iterable(self._views))
        self._before = [table.copy() for _, table in self._tables]
        self._paths = [path for path, _ in buffers.values()]
        self.buffers = [buffer for _, buffer in buffers.values()]
        self._initial = self._kept = [buffer.clone() for buffer in self.buffers]
        self._described: list[Any] = []  # what replica 0 assigned: the table's number, the name, the value
        self._assigned: list[Tensor] = []  # the tensors in those values

    @property
    def has_assigned(self) -> bool:
        return bool(self._described or self._toggled)

    def end_pass(self, replica: int) -> None:
        toggled = [number for number, (it, was) in enumerate(self._trains) if it.requires_grad != was]
        self._toggle(toggled)
        if not are_same(self._values, list(chain.from_iterable(self._views))):
            described, tensors = self._undo_assignments()
            if replica == 0:
                self._described, self._assigned = described, [_own_copy(it) for it in tensors]
        for path, buffer, initial in zip(self._paths, self.buffers, self._initial, strict=True):
            if buffer.shape != initial.shape:
                raise UsageError(
                    f"A pass of state.accumulate resized {path}. Run one batch through the model during "
                    "set-up, so that it has its shape."
                )
        if replica == 0:
            self._kept, self._toggled = [buffer.clone() for buffer in self.buffers], toggled
        copy_all(self.buffers, self._initial)

    def finish(self, exchange: Exchange, any_assigned: bool) -> None:
        """Collective."""
        described, tensors, toggled = self._described, self._assigned, self._toggled
        if any_assigned:
            kinds = [(str(it.dtype).removeprefix("torch."), it.shape, it.device.type) for it in tensors]
            described, kinds, toggled = exchange.team.broadcast([described, kinds, toggled], exchange.first)
            if exchange.team.rank != exchange.first:
                tensors = [torch.empty(size, dtype=getattr(torch, it), device=on) for it, size, on in kinds]
        exchange.take_first(self._kept + tensors)
        copy_all(self.buffers, self._kept)
        self._toggle(toggled)
        for number, name, value in described:
            if value is None:
                del self._tables[number][1][name]
            else:
                self._tables[number][1][name] = _rebuild(value, tensors)

    def _toggle(self, numbers: list[int]) -> None:
        for parameter, _ in map(self._trains.__getitem__, numbers):
            parameter.requires_grad = not parameter.requires_grad

    def _undo_assignments(self) -> tuple[list[Any], list[Tensor]]:
        described: list[Any] = []
        tensors: list[Tensor] = []
        for number, ((path, table), before) in enumerate(zip(self._tables, self._before, strict=True)):
            if are_same(before.values(), table.values()):
                continue
            own = {name: it for name, it in table.items() if self._skips[path](name)}
            for name in (it for it in {**before, **table} if it not in own):
                value = table.get(name, _ABSENT)
                if not is_unchanged(before.get(name, _ABSENT), value):
                    new = None if value is _ABSENT else _describe(value, f"{path}.{name}", tensors)
                    described.append((number, name, new))
            table.clear()
            table.update(before | own)
        return described, tensors


def _is_writable(buffer: Tensor | None) -> bool:
    if buffer is None or buffer.layout is not torch.strided or buffer.is_inference() or buffer.is_meta:
        return False
    return buffer.is_contiguous() or 0 not in buffer.stride()  # no operation writes to an expanded tensor


def _own_copy(tensor: Tensor) -> Tensor:
    """Laid out as it will be on the ranks that receive it, since strides can change the bits."""
    return tensor.new_empty(tensor.shape).copy_(tensor)


def _describe(value: Any, path: str, tensors: list[Tensor]) -> list[Any]:
    if type(value) in _PLAIN and not (type(value) is int and value.bit_length() > 63):
        return ["plain", value]
    if type(value) is Tensor and value.layout is torch.strided and not value.is_quantized:
        tensors.append(value)
        return ["tensor", len(tensors) - 1]
    if type(value) in (tuple, list, torch.Size):
        return [type(value).__name__, [_describe(item, path, tensors) for item in value]]
    if type(value) is dict:
        return ["dict", [_describe(item, path, tensors) for item in value.items()]]
    raise UsageError(
        f"A pass of state.accumulate put a {type(value).__name__} in {path}, which cannot be sent to other "
        "processes. Set it outside the loop, or keep only numbers, text and tensors there. If the run does "
        "not depend on it, name it in register(..., skip=[...])."
    )


def _rebuild(described: list[Any], tensors: list[Tensor]) -> Any:
    kind, value = described
    if kind in ("plain", "tensor"):
        return value if kind == "plain" else tensors[value]
    build: Any = {"tuple": tuple, "list": list, "Size": torch.Size, "dict": dict}[kind]
    return build([_rebuild(item, tensors) for item in value])
