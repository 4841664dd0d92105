"""A snapshot's directory at an fsspec URL. An object appears whole, and is durable once it has."""

import contextlib
import tempfile
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, BinaryIO
from urllib.parse import urlsplit

from ...errors import ReprostateError, UsageError
from .clients import file_system
from .store import is_url

_PART = 8 << 20
_MOST_PARTS = 9000  # S3 takes 10,000
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "LastModified", "mtime", "created")


class RemoteStore:
    """A `Store`."""

    def __init__(self, url: str) -> None:
        self.path = url
        self._service = urlsplit(url)[:2] if "::" not in url else url
        try:
            self._fs, self._root = file_system(url)
        except (ImportError, ValueError) as error:
            raise UsageError(f"Cannot use {url!r}: {error}") from error

    def create(self) -> None:
        if "s3" not in self._fs.protocol:  # there it would create a bucket for a misspelt name
            with _os_errors():
                self._fs.makedirs(self._root, exist_ok=True)

    def lock(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def names(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError), _os_errors():
            self._fs.invalidate_cache(self._root)
            return [path.rpartition("/")[2] for path in self._fs.ls(self._root, detail=False)]
        return []

    def stamp(self, name: str) -> Hashable | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return _stamp(self._info(name))
        return None

    def read(self, name: str, limit: int) -> bytes:
        end = limit if self._info(name)["size"] > limit else None
        with _os_errors():
            return bytes(self._fs.cat_file(self._at(name), end=end))

    def open(self, name: str) -> tuple[BinaryIO, Hashable]:
        """Download to a nameless file, so that the bytes that are checked are the bytes that are loaded."""
        info = self._info(name)
        with contextlib.ExitStack() as on_failure, _os_errors():
            file = on_failure.enter_context(tempfile.TemporaryFile())
            for start in range(0, info["size"], _PART):
                end = min(start + _PART, info["size"])
                file.write(self._fs.cat_file(self._at(name), start=start, end=end))
            file.flush()
            on_failure.pop_all()
        return file, _stamp(info)

    def write(self, name: str, size: int, chunks: Iterable[memoryview]) -> None:
        with _os_errors():
            file = self._fs.open(self._at(name), "wb", block_size=max(_PART, size // _MOST_PARTS))
            try:
                for chunk in chunks:
                    file.write(chunk)
                file.close()
            except BaseException:
                with contextlib.suppress(Exception):
                    file.discard()  # or the parts that arrived would be kept, and billed, unseen
                with contextlib.suppress(Exception):
                    file.closed = True  # or it would try to finish the upload when collected
                raise

    def adopt(self, name: str, home: str, stamp: Hashable, known_as: str | None = None) -> Hashable | None:
        known_as = known_as or name
        if (home, known_as) == (self.path, name):
            return stamp if self.stamp(name) == stamp else None
        # A file that is here under this name may belong to the snapshot that is being replaced.
        if not is_url(home) or self.stamp(name) is not None:
            return None
        source = RemoteStore(home)
        if source._service != self._service or source.stamp(known_as) != stamp:
            return None
        try:
            with _os_errors():
                self._fs.cp_file(source._at(known_as), self._at(name))
            if source.stamp(known_as) == stamp:
                return self.stamp(name)
        except OSError:  # the store does not copy, or it was deleted just now: sending it will do
            pass
        self.remove(name)
        return None

    def publish(self, name: str, data: bytes) -> None:
        with _os_errors():
            self._fs.pipe_file(self._at(name), data)

    def sync(self) -> None:
        pass

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), _os_errors():
            self._fs.rm_file(self._at(name))

    def vacate(self) -> None:
        if "/" in self._root.strip("/") and not self.names():  # never a bucket
            with contextlib.suppress(Exception):
                self._fs.rmdir(self._root)

    def _info(self, name: str) -> Any:
        with _os_errors():
            self._fs.invalidate_cache(self._at(name))
            return self._fs.info(self._at(name))

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}"


def _stamp(info: Any) -> Hashable:
    return tuple(info.get(field) for field in _VERSION_FIELDS)


@contextlib.contextmanager
def _os_errors() -> Iterator[None]:
    """Each back end has exceptions of its own, for credentials, connections and the like."""
    try:
        yield
    except (OSError, MemoryError, ReprostateError):
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error
