"""Keeps what was read from files until they change.

Files are opened and parsed in a thread, so that a large or slow one holds up no other session.
Asking for what has not changed costs one `stat` for each file, and no thread.
"""

import asyncio
import os
import stat
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from cachetools import TTLCache

from tenure.core import limits

T = TypeVar("T")

KEPT_BYTES = 64 * limits.MIB
# A failure to read may pass without any change to the file.
KEPT_S = 60
# File times are coarse: a second change soon after the first can leave them as they were.
SETTLED_S = 2
# With more files than this, even the check is made in a thread.
CHECKS_ON_THE_LOOP = 256


class _Version(NamedTuple):
    inode: int
    modified_ns: int
    changed_ns: int
    size: int


class Watched:
    """The files that a result depends on. Add each one before reading it."""

    def __init__(self) -> None:
        self._versions: dict[str, _Version | None] = {}
        self.settled = True

    def add(self, path: str) -> bool:
        """Return whether there is anything at the path."""
        version = self._versions[path] = _version_of(path)
        if version and abs(time.time() - version.changed_ns / 1e9) < SETTLED_S:
            self.settled = False
        return version is not None

    def are_unchanged(self) -> bool:
        return all(_version_of(path) == version for path, version in self._versions.items())

    def __len__(self) -> int:
        return len(self._versions)

    def weight(self) -> int:
        sizes = (version.size for version in self._versions.values() if version)
        return min(KEPT_BYTES // 2, len(self) * limits.KIB + sum(sizes))


class FileCache:
    def __init__(self) -> None:
        # Its own threads, so that a turn never waits behind other sessions' searches.
        self._threads = ThreadPoolExecutor(8, "context")
        self._kept = TTLCache[Hashable, tuple[Watched, Any]](
            KEPT_BYTES, KEPT_S, getsizeof=lambda entry: entry[0].weight()
        )
        self._loading: dict[Hashable, asyncio.Future[Any]] = {}

    async def get(self, load: Callable[..., T], path: str, *arguments: Hashable) -> T | None:
        """What `load(path, watched, *arguments)` gives, or None if there is nothing at the path.

        `load` adds to `watched` any other files that it reads.
        """
        if _version_of(path) is None:
            return None
        loop, key = asyncio.get_running_loop(), (load, path, arguments)
        if under_way := self._loading.get(key):  # Many sessions may share a directory.
            await asyncio.wait([under_way])
        result: T
        if kept := self._kept.get(key):
            watched, result = kept
            if len(watched) > CHECKS_ON_THE_LOOP:
                if await loop.run_in_executor(self._threads, watched.are_unchanged):
                    return result
            elif watched.are_unchanged():
                return result
        watched = Watched()
        watched.add(path)
        self._loading[key] = loop.run_in_executor(self._threads, load, path, watched, *arguments)
        try:
            result = await self._loading[key]
        finally:
            self._loading.pop(key, None)
        if watched.settled:
            self._kept[key] = watched, result
        return result


def _version_of(path: str) -> _Version | None:
    """None if nothing is there. What cannot be looked at has a version too: its reader says why."""
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        return _Version(0, 0, 0, 0)
    if stat.S_ISLNK(status.st_mode):
        with suppress(OSError):
            status = os.stat(path)
    return _Version(status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size)
