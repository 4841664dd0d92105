"""A blob is the bytes of one dense tensor or array. A data file's table says which blobs it holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..tensors.dense import Source
from .wire import pack, require, unpack

BlobEntry = tuple[str, str, tuple[int, ...], int, bytes]  # key, safetensors dtype, shape, size, checksum


@dataclass(slots=True, eq=False)
class Blob:
    """One entry of a safetensors file."""

    number: int  # in the order in which the rank's trees take their blobs
    owner: str
    key: str
    code: str
    shape: tuple[int, ...]
    nbytes: int
    data: Source
    checksum: bytes = b""  # until it is hashed
    sample: bytes = b""  # unequal for unequal bytes, more often than not


class DataFile(NamedTuple):
    name: str
    size: int
    checksum: bytes  # of the bytes as stored, so it can be checked without a key
    owner: str = ""
    table: bytes = b""  # its entries, packed, in the order of their bytes


class Extent(NamedTuple):
    """Where the bytes of a dense leaf are."""

    file: DataFile
    start: int
    nbytes: int
    key: str
    checksum: bytes


def entry_of(blob: Blob) -> BlobEntry:
    return blob.key, blob.code, blob.shape, blob.nbytes, blob.checksum


def extents_in(file: DataFile, size: int) -> list[Extent]:
    """`size` is the file's, without encryption."""
    entries = unpack(file.table)
    start = size - sum(entry[3] for entry in entries)
    require(start >= 8, "a file is smaller than its tensors")
    extents = []
    for key, _, _, nbytes, checksum in entries:
        if not (type(key) is str and type(nbytes) is int and nbytes >= 0 and type(checksum) is bytes):
            raise ValueError("a malformed entry")
        extents.append(Extent(file, start, nbytes, key, checksum))
        start += nbytes
    return extents


def table_of(blobs: Sequence[Blob]) -> bytes:
    return pack([entry_of(blob) for blob in blobs])
