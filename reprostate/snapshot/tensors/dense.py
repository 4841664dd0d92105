"""The bytes of dense tensors and arrays, in row-major order whatever their strides and device."""

import contextlib
import ctypes
import itertools
import math
import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from ..tree import Stack

Dense = torch.Tensor | np.ndarray[Any, Any]
Source = Dense | Stack | memoryview  # what has bytes to write
Box = tuple[slice, ...]
ReadInto = Callable[[memoryview, int], None]  # fills the view with the bytes at an offset

CPU = torch.device("cpu")
SLAB = 4 << 20  # the most that one thread copies aside at a time
SMALL = 64 << 10  # below this, releasing the GIL costs more than it gives
_HUGE_PAGE = 2 << 20
_SAMPLES = 256
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# `Tensor.numpy()` would do, but it leaves the user's storage unresizable for good.
_view_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200
_other_devices = threading.Lock()  # only the CPU and CUDA are relied on to take copies from several threads


def flat(data: Source) -> memoryview | None:
    """The memory of `data`, if its bytes lie there in order. Valid only while `data` is alive."""
    if isinstance(data, memoryview):
        return data
    if isinstance(data, Stack):
        return None
    if not (nbytes := data.nbytes):
        return memoryview(bytearray())
    if isinstance(data, np.ndarray):
        return data.reshape(-1).view(np.uint8).data if data.flags.c_contiguous else None
    if data.is_cpu and data.is_contiguous() and not (data.is_conj() or data.is_neg()):
        view: memoryview = _view_at(data.data_ptr(), nbytes, _WRITABLE)
        return view
    return None


def gpu_of(data: Source) -> torch.device | None:
    first = data.items[0] if isinstance(data, Stack) else data
    return first.device if isinstance(first, torch.Tensor) and first.is_cuda else None


def aligned(size: int) -> memoryview:
    """New memory that begins on a page, as direct I/O demands."""
    memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    if size >= _HUGE_PAGE:  # far fewer faults, and the disk gets it in fewer requests
        with contextlib.suppress(AttributeError, OSError):  # only Linux has these, and not every build
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)[:size]


def move(target: memoryview, source: memoryview) -> None:
    if len(source) < SMALL:
        target[:] = source
    else:
        np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))  # without the GIL


def shaped(buffer: memoryview, like: Dense, shape: Sequence[int]) -> Dense:
    """The start of `buffer` as a tensor or array of the type of `like`."""
    if isinstance(like, np.ndarray):
        return np.ndarray(shape, like.dtype, buffer)
    raw = torch.frombuffer(buffer, dtype=torch.uint8, count=math.prod(shape) * like.itemsize)
    return raw.view(like.dtype).view(tuple(shape))


def assign(target: Any, source: Any, non_blocking: bool = False) -> None:
    """Copy bits between two tensors, or two arrays, of one dtype and shape."""
    if isinstance(target, np.ndarray):
        opaque = np.dtype((np.void, target.itemsize))  # takes a record's padding along
        np.copyto(target.view(opaque), source.view(opaque))
        return
    thread_safe = (target.is_cpu or target.is_cuda) and (source.is_cpu or source.is_cuda)
    with torch.inference_mode(), contextlib.nullcontext() if thread_safe else _other_devices:
        lazy = target.is_conj() or target.is_neg() or source.is_conj() or source.is_neg()
        if not lazy and (integer := _INTEGERS.get(target.itemsize)):  # not every dtype has a copy kernel
            target, source = target.view(integer), source.view(integer)
        for dim, stride in enumerate(target.stride()):
            if stride == 0:  # torch refuses to write to an expanded tensor
                target, source = target.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
        target.copy_(source, non_blocking)


def slabs(shape: Sequence[int], itemsize: int) -> Iterator[Box]:
    """Cut a shape into boxes of at most `SLAB` bytes (or one element) that follow each other in memory."""
    whole = tuple(slice(0, size) for size in shape)
    inner, dim = itemsize, len(shape)
    while dim and inner * shape[dim - 1] <= SLAB:
        dim -= 1
        inner *= shape[dim]
    if not dim:
        yield whole
        return
    step, length = max(1, SLAB // inner), shape[dim - 1]
    for outer in itertools.product(*map(range, shape[: dim - 1])):
        for start in range(0, length, step):
            rows = slice(start, min(start + step, length))
            yield (*(slice(index, index + 1) for index in outer), rows, *whole[dim:])


def pieces(data: Source) -> Iterator[memoryview]:
    """The bytes of `data`. A piece is valid until the next is asked for."""
    if isinstance(data, Stack):
        data = (
            np.array(data.items, data.dtype, order="C")
            if isinstance(data.dtype, np.dtype)
            else torch.stack(data.items)
        )
    if (view := flat(data)) is not None:
        yield view
        return
    assert not isinstance(data, memoryview)
    buffer = _scratch(data.nbytes, data.itemsize)
    for box in slabs(data.shape, data.itemsize):
        part = _cut(data, box)
        assign(shaped(buffer, data, part.shape), part)
        yield buffer[: part.nbytes]


def checksum(data: Source) -> bytes:
    if data.nbytes < SMALL and (view := flat(data)) is not None:
        return xxhash.xxh3_128_digest(view)
    hasher = xxhash.xxh3_128()
    for piece in pieces(data):
        hasher.update(piece)
    return hasher.digest()


def sample(data: Dense | Stack) -> bytes:
    """A checksum of a few evenly spread parts of `data`. If it has changed, so has `data`."""
    if isinstance(data, Stack):
        return checksum(Stack(data.items[:: len(data.items) // 2 or 1]))
    if (view := flat(data)) is not None:
        return xxhash.xxh3_128_digest(view[:: -(len(view) // _SAMPLES | 1)].tobytes())
    box, wanted = [], _SAMPLES
    for dim, size in enumerate(data.shape, 1):
        count = min(size, wanted if dim == data.ndim else math.isqrt(wanted))
        box.append(slice(None, None, -(-size // count)))
        wanted //= count
    return checksum(_cut(data, tuple(box)))


def fill(target: Dense, read: ReadInto, start: int, shape: tuple[int, ...], origin: Sequence[int]) -> None:
    """Copy into `target` its overlap with a block of `shape` whose bytes begin at `start`.

    `origin` is where the block's first element lies, counted from the target's.
    """
    if target.shape == shape and not any(origin) and (view := flat(target)) is not None:
        read(view, start)
        return
    buffer = _scratch(math.prod(shape) * target.itemsize, target.itemsize)
    for box in slabs(shape, target.itemsize):
        corner = [edge.start + shift for edge, shift in zip(box, origin, strict=True)]
        sizes = [edge.stop - edge.start for edge in box]
        nbytes = math.prod(sizes) * target.itemsize
        if (here := overlap(corner, sizes, target.shape)) is not None:
            there = tuple(slice(e.start - c, e.stop - c) for e, c in zip(here, corner, strict=True))
            read(buffer[:nbytes], start)
            assign(_cut(target, here), _cut(shaped(buffer, target, sizes), there))
        start += nbytes


def overlap(origin: Sequence[int], sizes: Sequence[int], shape: Sequence[int]) -> Box | None:
    """The part of `shape` that a block of `sizes` at `origin` covers, if any."""
    edges = zip(origin, sizes, shape, strict=True)
    box = tuple(slice(max(start, 0), min(start + size, end)) for start, size, end in edges)
    return box if all(edge.start < edge.stop for edge in box) else None


def _scratch(nbytes: int, itemsize: int) -> memoryview:
    return np.empty(min(nbytes, max(SLAB, itemsize)), np.uint8).data


def _cut(data: Dense, box: Box) -> Dense:
    return data[box] if box else data  # NumPy would turn an array of no dimensions into a scalar
