"""Following a copy of a session, which may never change again."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

from tenure import v1 as pb
from tenure.core.following import unfollowed

QUIET_S = 1


async def next_of_copy(
    updates: AsyncIterator[pb.Update], last_seq: int, look: Callable[[], Awaitable[pb.Session]]
) -> pb.Update:
    """Raises if the copy ends at `last_seq` and is not followed, since no update would come."""
    coming = asyncio.ensure_future(anext(updates))
    try:
        while True:
            await asyncio.wait([coming], timeout=QUIET_S)
            if coming.done():
                return coming.result()
            session = await look()
            if session.unfollowed and session.last_seq <= last_seq and not coming.done():
                raise unfollowed(session)
    finally:
        if coming.cancel():
            await asyncio.wait([coming])
