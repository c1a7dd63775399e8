"""Reads a small file on the event loop, if the kernel can give it from memory.

Handing a read to a thread costs several times what such a read does. Nothing here waits for a
disk: Linux refuses a read with `RWF_NOWAIT` that would, and the caller then uses a thread.
"""

import errno
import os
import stat

from tenure.core import limits

SMALL_BYTES = 64 * limits.KIB

# File systems that have no such reads. They may be remote, and then even opening a file is slow.
_unsupported_devices: set[int] = set()


def read_if_cached(path: str) -> bytes | None:
    """All of the file. None if it is large, is not in memory, or cannot be read for any reason."""
    if not hasattr(os, "RWF_NOWAIT"):
        return None
    try:
        status = os.lstat(path)
    except OSError:
        return None
    small = stat.S_ISREG(status.st_mode) and status.st_size <= SMALL_BYTES
    if not small or status.st_dev in _unsupported_devices:
        return None
    buffer = bytearray(status.st_size + 1)  # The extra byte shows if the file has grown.
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            size = os.preadv(descriptor, [buffer], 0, os.RWF_NOWAIT)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:
            _unsupported_devices.add(status.st_dev)
        return None
    return bytes(buffer[:size]) if size == status.st_size else None
