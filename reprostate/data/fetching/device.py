"""Move batches to a device, one batch ahead on a side stream where the device has streams."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ...accelerator import accelerator
from ...internals.data import pinned_batch
from .fetcher import Fetched


def delivered(results: Iterator[Fetched], device: torch.device | None, pin: bool) -> Iterator[Fetched]:
    """The same results, on the device. An error is raised in its turn, not when it is prefetched."""
    if pin:
        results = (result._replace(batch=pinned_batch(result.batch)) for result in results)
    if device is None:
        return results
    if not is_accelerated(device):
        return (result._replace(batch=move(result.batch, device)) for result in results)
    return _ahead(results, device)


def is_accelerated(device: torch.device | None) -> bool:
    return device is not None and accelerator().owns(device)


def current_device(device: torch.device | None) -> AbstractContextManager[Any]:
    """Make a CUDA device the current one, whose stream `Seeder` seeds."""
    return accelerator().selected(device) if device and is_accelerated(device) else nullcontext()


def move(batch: Any, device: torch.device | None) -> Any:
    if device is None:
        return batch
    return _map(batch, lambda value: value.to(device))


def _ahead(results: Iterator[Fetched], device: torch.device) -> Iterator[Fetched]:
    side = accelerator().new_stream(device)

    def send(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_cpu and value.layout is torch.strided:
            value = accelerator().pinned(value)
            with accelerator().on_stream(side):
                return value.to(device, non_blocking=True)
        return value  # moved on delivery: it may be in use on the caller's stream, or hide its tensors

    def receive(value: Any) -> Any:
        value = value.to(device)
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            value.record_stream(accelerator().current_stream(device))
        return value

    def start() -> Fetched | Exception | None:
        try:
            result = next(results, None)
            return result and result._replace(batch=_map(result.batch, send))
        except Exception as error:
            return error

    coming = start()
    while coming is not None:
        if isinstance(coming, Exception):
            raise coming
        accelerator().current_stream(device).wait_stream(side)  # before the next copy is queued behind it
        ready = coming._replace(batch=_map(coming.batch, receive))
        coming = start()
        yield ready


def _map(batch: Any, change: Callable[[Any], Any]) -> Any:
    """A batch of the same types, with `change` applied to its tensors and all else that has `to`."""
    if isinstance(batch, torch.Tensor):
        return change(batch)
    if isinstance(batch, MutableMapping):
        clone = copy.copy(batch)
        for key, value in batch.items():
            clone[key] = _map(value, change)
        return clone
    if callable(getattr(batch, "to", None)):  # a PackedSequence keeps its batch sizes on the CPU
        return change(batch)
    if isinstance(batch, Mapping):
        return {key: _map(value, change) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [_map(item, change) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, _map(getattr(batch, field.name), change))
        return record
    return batch
