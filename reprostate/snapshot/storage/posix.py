"""File descriptors, on file systems that may lack a feature."""

import contextlib
import errno
import os
from collections.abc import Iterator

_ENOTSUPP = 524  # Linux's own code, which Lustre, DVS and NFS let through
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK, _ENOTSUPP)


@contextlib.contextmanager
def opened(path: str, flags: int) -> Iterator[int]:
    fd = os.open(path, flags, 0o666)
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def where_supported() -> Iterator[None]:
    """Some network and FUSE file systems have no locks, no direct I/O, or no sync for a directory."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
