"""What one page of a long read has built, kept for the pages that follow.

Without it, each page of a request's body or of a context would build all of it again.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from cachetools import TTLCache

from tenure.core import limits

T = TypeVar("T")

KEPT_BYTES = 128 * limits.MIB
KEPT_S = 30


class PagedReads(Generic[T]):
    """A key must stand for one value for good, and so include the session's birth."""

    def __init__(self, size_of: Callable[[T], int]) -> None:
        self._size_of = size_of
        self._kept = TTLCache[Hashable, tuple[T, int]](
            KEPT_BYTES, KEPT_S, getsizeof=lambda kept: kept[1]
        )
        self._builders: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    async def get(self, key: Hashable, build: Callable[[], Awaitable[T]]) -> T:
        """Readers of the same thing share one build, and must not change what they get."""
        async with self._builders.setdefault(key, asyncio.Lock()):
            if kept := self._kept.get(key):
                return kept[0]
            value = await build()
            size = await asyncio.to_thread(self._size_of, value)
            # One that is over the limit by itself takes the place of all others.
            self._kept[key] = value, min(size + limits.KIB, KEPT_BYTES)
            asyncio.get_running_loop().call_later(KEPT_S + 1, self._kept.expire)
            return value

    def forget(self, key: Hashable) -> None:
        self._kept.pop(key, None)
