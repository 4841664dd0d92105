"""All that the package asks of a GPU. Nothing else calls `torch.cuda`, so a test can stand in for one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

Device = torch.device | str


class Accelerator:
    """CUDA. It starts on first use, which is slow and rules out forking, so few methods start it."""

    def owns(self, device: Device) -> bool:
        return torch.device(device).type == "cuda"

    def is_available(self) -> bool:
        return torch.cuda.is_available()

    def is_started(self) -> bool:
        return bool(torch.cuda.is_initialized())

    def start(self) -> None:
        torch.cuda.init()

    def count(self) -> int:
        return torch.cuda.device_count()

    def current_index(self) -> int:
        return torch.cuda.current_device()

    def name(self, index: int | None = None) -> str:
        return torch.cuda.get_device_name(index)

    def selected(self, device: Device) -> AbstractContextManager[Any]:
        """Make the device the current one inside the block."""
        return torch.cuda.device(device)

    def generators(self) -> Sequence[torch.Generator]:
        """One for each device. Until CUDA starts there are none, since they are all at their seed."""
        return torch.cuda.default_generators if self.is_started() else ()

    def seed(self, seed: int) -> None:
        """Seed every device's generator, now or when CUDA starts."""
        if torch.backends.cuda.is_built():
            torch.cuda.manual_seed_all(seed)

    def new_stream(self, device: Device) -> torch.cuda.Stream:
        return torch.cuda.Stream(device)

    def current_stream(self, device: Device) -> torch.cuda.Stream:
        return torch.cuda.current_stream(device)

    def on_stream(self, stream: torch.cuda.Stream) -> AbstractContextManager[Any]:
        return torch.cuda.stream(stream)

    def synchronize(self, device: Device) -> None:
        """Wait for all the device's streams."""
        torch.cuda.synchronize(device)

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor in pinned memory: itself if it is there already."""
        return tensor.pin_memory()

    def pin_region(self, address: int, size: int) -> Callable[[], object]:
        """Pin memory where it is. Returns the call that unpins it."""
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(address, size, 1))
        return partial(runtime.cudaHostUnregister, address)


_accelerator = Accelerator()


def accelerator() -> Accelerator:
    return _accelerator


@contextmanager
def replaced(stand_in: Accelerator) -> Iterator[None]:
    global _accelerator
    real, _accelerator = _accelerator, stand_in
    try:
        yield
    finally:
        _accelerator = real
