"""What a writer remembers of the last snapshot, so as not to write its files again."""

from collections.abc import Iterable
from functools import cached_property

from ..encoding.blobs import Blob
from ..encoding.wire import unpack
from ..files.crypto import MasterKey
from ..tensors.dense import SMALL
from .layout import KnownFile, identity_of


class PreviousSnapshot:
    """Of one that was loaded there are no `blobs`, and so no samples of the large ones."""

    def __init__(
        self, files: Iterable[KnownFile] = (), key: MasterKey | None = None, blobs: Iterable[Blob] = ()
    ) -> None:
        self.key = key
        self.files = {identity_of(known.file.owner, known.file.table): known for known in files}
        self._sampled: dict[tuple[str, str], bytes | None] = {
            (blob.owner, blob.key): blob.sample for blob in blobs
        }

    def may_hold(self, blob: Blob) -> bool:
        """Only a full checksum can tell that it does."""
        return self._samples.get((blob.owner, blob.key), b"") in (blob.sample, None)

    @cached_property
    def _samples(self) -> dict[tuple[str, str], bytes | None]:
        return self._sampled or {
            (file.owner, key): checksum if nbytes < SMALL else None
            for file, _, _ in self.files.values()
            for key, _, _, nbytes, checksum in unpack(file.table)
        }
