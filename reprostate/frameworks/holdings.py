"""The tensors that a framework holds, in memory or in its files, found by their contents."""

import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..errors import CorruptSnapshotError, UsageError
from ..snapshot import PathLike, checksum, normalise, storage_errors

PICKLES = (".bin", ".ckpt", ".pt", ".pth")


def is_plain(value: object) -> bool:
    """Whether it is a tensor whose dtype, shape and bytes say all."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested)
    )


def tensors_in(held: Any) -> Iterator[torch.Tensor]:
    """The plain tensors in a nest of mappings, lists, tuples and iterators."""
    pending, seen = [held], {}
    while pending:
        value = pending.pop()
        if is_plain(value):
            yield value
        elif isinstance(value, Mapping | list | tuple | Iterator) and id(value) not in seen:
            seen[id(value)] = value  # kept alive, so that no id recurs
            pending += value.values() if isinstance(value, Mapping) else value


def read_pickle(file: PathLike) -> Any:
    """A file of `torch.save`, mapped into memory. No code of the file's is run."""
    with storage_errors("read", str(file)):
        try:
            return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            raise UsageError(
                f"{str(file)!r} holds objects other than tensors and plain values. Opening those could run "
                "code, so it was not opened."
            ) from error
        except RuntimeError as error:
            raise CorruptSnapshotError(f"{str(file)!r} is not a whole file of torch.save.") from error


def tensors_in_files(folder: PathLike, but: tuple[str, ...] = ()) -> Iterator[torch.Tensor]:
    """Those in a checkpoint's folder, `but` for files and folders whose names start so.

    A file that does not open holds none, as far as a reference goes.
    """
    root = Path(normalise(folder))
    for file in sorted(it for it in root.rglob("*") if not str(it.relative_to(root)).startswith(but)):
        with suppress(UsageError, CorruptSnapshotError, SafetensorError):
            if file.suffix == ".safetensors":
                yield from tensors_in(load_file(file))
            elif file.suffix in PICKLES:
                yield from tensors_in(read_pickle(file))


def view_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for tensors that are the same elements of the same memory."""
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()


class Holdings:
    """Looks tensors up by dtype, shape and checksum, and reads no more of them than it must."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._unseen = iter(tensors)
        self._unread: defaultdict[object, list[torch.Tensor]] = defaultdict(list)
        self._read: dict[object, torch.Tensor] = {}

    def find(self, dtype: object, shape: tuple[int, ...], wanted: bytes) -> torch.Tensor | None:
        for tensor in self._unseen:
            self._unread[tensor.dtype, tuple(tensor.shape)].append(tensor)
        unread = self._unread[dtype, shape]
        while (dtype, shape, wanted) not in self._read and unread:
            tensor = unread.pop()
            self._read[dtype, shape, checksum(tensor)] = tensor
        return self._read.get((dtype, shape, wanted))
