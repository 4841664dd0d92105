"""`export`: one object's tensors as a file that needs nothing but safetensors to open."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from rich.filesize import decimal

from ..errors import MismatchError, StorageError, UnsupportedStateError, UsageError, columns
from ..snapshot import (
    COLUMNS,
    Reader,
    Stored,
    Tagged,
    Tree,
    is_reserved,
    is_url,
    normalise,
    storage_errors,
    store_at,
)
from .keys import Keys
from .opening import locate, opened, row_major
from .text import counted, say
from .values import brief, kind_of, unwrapped

_SHOWN = 8  # refused entries


def export_object(given: str, name: str, file: str, rank: int, keys: Keys) -> None:
    target = _target(file)
    with opened(locate(given).snapshot(), keys) as reader:
        objects = reader.contents(rank).objects
        if name not in objects:
            raise MismatchError(f"The snapshot {reader.path!r} holds no {name!r}. It holds {list(objects)}.")
        entries = _entries(name, objects[name], objects)
        _require_flat(name, objects[name], entries)
        tensors = _read(reader, entries)
        unlike = _unlike_on_other_ranks(reader, name, entries)
    _write(tensors, target)
    size = decimal(os.path.getsize(target))
    say(f"Wrote {counted(len(tensors), 'tensor')} ({size}) of {name!r} from {reader.path} to {target}")
    if unlike:
        say(f"These are rank {rank}'s. Other ranks differ in {brief(unlike)}; see --rank.", err=True)


def _target(file: str) -> str:
    path = normalise(file)
    if is_url(path):
        raise UsageError(f"export writes a local file, and {path!r} is a URL.")
    path = os.path.realpath(path)
    if file.endswith(os.sep) or (os.path.exists(path) and not os.path.isfile(path)):
        raise UsageError(f"{file!r} is a directory or a device. Name a file, such as model.safetensors.")
    if is_reserved(os.path.basename(path)):
        raise UsageError(f"{file!r} is named like one of a snapshot's own files. Choose another name.")
    with storage_errors("write", path), contextlib.suppress(FileNotFoundError), open(path, "rb") as old:
        if (head := old.read(9)) and head[7:] != b"\0{":  # the end of the header's length, then its JSON
            raise UsageError(f"{file!r} is not a safetensors file, and would be lost. Choose another name.")
    return path


def _entries(name: str, tree: Tree, objects: Mapping[str, Tree]) -> dict[Any, Tree]:
    value = _value(tree, objects)
    if isinstance(value, Mapping):
        return {key: _value(item, objects) for key, item in value.items()}
    return {name: value}


def _value(tree: Tree, objects: Mapping[str, Tree]) -> Tree:
    """Without tags. A link stands for the registered object of that name."""
    tree = unwrapped(tree)
    if isinstance(tree, Tagged) and tree.kind == "link":
        tree = objects.get(tree.value, tree)
    return tree.value if isinstance(tree, Tagged) and tree.kind not in ("link", COLUMNS) else tree


def _require_flat(name: str, tree: Tree, entries: dict[Any, Tree]) -> None:
    faults = [(str(key), fault) for key, value in entries.items() if (fault := _fault(key, value))]
    if faults or not entries:
        more = [("...", f"and {len(faults) - _SHOWN:,} more")] if len(faults) > _SHOWN else []
        raise UnsupportedStateError(
            f"The {kind_of(tree)} {name!r} does not fit a safetensors file, which holds dense tensors by "
            f"name and nothing else.\n{columns(faults[:_SHOWN] + more) if faults else '  It is empty.'}\n"
            f"To get all of it in Python, use rs.Snapshot(path).read({name!r})."
        )


def _fault(key: Tree, value: Tree) -> str | None:
    if type(key) is not str or key == "__metadata__" or key != key.encode(errors="replace").decode():
        return "cannot be a name there"
    if not (isinstance(value, Stored) and value.dense):
        return f"is not a dense tensor: {brief(value)}"
    return None if _is_supported(value.dtype) else f"has a dtype that safetensors lacks: {value.dtype}"


@functools.cache
def _is_supported(dtype: Any) -> bool:
    """Releases of safetensors differ in this, and in what they raise."""
    try:
        sample = torch.as_tensor(row_major(Stored(dtype, (2,), (1,), "cpu")))
        return safetensors.torch.load(safetensors.torch.save({"x": sample}))["x"].dtype == sample.dtype
    except (KeyError, TypeError, ValueError, safetensors.SafetensorError):
        return False


def _read(reader: Reader, entries: dict[str, Stored]) -> dict[str, torch.Tensor]:
    """Each further name of a tied weight gets a copy, since safetensors has no shared memory."""
    leaves = reader.read({leaf: row_major(leaf) for leaf in dict.fromkeys(entries.values())})
    tensors, used = {}, set()
    for key, leaf in entries.items():
        tensor = torch.from_numpy(leaves[leaf]) if isinstance(leaf.dtype, np.dtype) else leaves[leaf]
        tensors[key] = tensor.clone() if leaf in used else tensor
        used.add(leaf)
    return tensors


def _unlike_on_other_ranks(reader: Reader, name: str, entries: dict[str, Stored]) -> list[str]:
    def checksums(entries: dict[str, Tree]) -> set[tuple[str, str]]:
        whole = {key: it for key, it in entries.items() if isinstance(it, Stored) and not it.sharded}
        return {(key, reader.listing(leaf).checksum) for key, leaf in whole.items()}

    ours, unlike = checksums(entries), set()
    for rank in range(reader.world_size):
        objects = reader.contents(rank).objects
        unlike |= {key for key, _ in ours ^ checksums(_entries(name, objects.get(name, {}), objects))}
    return sorted(unlike, key=str)


def _write(tensors: dict[str, torch.Tensor], target: str) -> None:
    folder = os.path.dirname(target)
    with storage_errors("write", target):
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
            # safetensors gives its file mode 0600. This one gets the old file's, or the usual one.
            open(temporary := f"{scratch}/new", "x").close()
            mode = os.stat(target if os.path.exists(target) else temporary).st_mode
            try:
                safetensors.torch.save_file(tensors, temporary, {"format": "pt"})
            except safetensors.SafetensorError as error:
                raise StorageError(f"Cannot write {target!r}: {error}") from error
            with open(temporary, "rb") as written:
                os.fsync(written.fileno())
            os.chmod(temporary, mode)
            os.replace(temporary, target)
        store_at(folder).sync()
