"""The calling side of `Watch`: any number of follows on one stream."""

import asyncio
import itertools
from collections.abc import AsyncIterable, AsyncIterator, Callable

import grpc

from tenure import v1 as pb
from tenure.concurrency import Background, Bell
from tenure.core.errors import TenureError
from tenure.rpc import decode_error

Open = Callable[[AsyncIterator[pb.WatchRequest]], AsyncIterable[pb.WatchResponse]]
Deliver = Callable[[pb.Update], None]


class FollowStream:
    """Opens with the first follow. If it breaks, every follow ends with an error update."""

    def __init__(self, open_call: Open, address: str, background: Background) -> None:
        self._open_call = open_call
        self._address = address
        self._background = background
        self._tags = itertools.count(1)
        self._follows: dict[int, Deliver] = {}
        self._unsent = pb.WatchRequest()
        self._changed = Bell()
        self._reader: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._follows)

    def follow(
        self, session_id: str, after_seq: int, deliver: Deliver, birth: int = 0
    ) -> pb.Follow:
        """With `birth`, the follow ends if the id has passed to a later session."""
        follow = pb.Follow(session_id=session_id, after_seq=after_seq, tag=next(self._tags))
        if birth:
            follow.create_time.FromMicroseconds(birth)
        self._follows[follow.tag] = deliver
        self._unsent.follow.append(follow)
        self._changed.ring()
        self._reader = self._reader or self._background.spawn(self._read())
        return follow

    def unfollow(self, follow: pb.Follow) -> None:
        if self._follows.pop(follow.tag, None):
            self._unsent.unfollow.append(follow)
            self._changed.ring()

    async def _requests(self, changed: Bell) -> AsyncIterator[pb.WatchRequest]:
        while await changed.wait() and changed is self._changed:
            request, self._unsent = self._unsent, pb.WatchRequest()
            yield request

    async def _read(self) -> None:
        error = TenureError(pb.ERROR_REASON_SERVICE_UNAVAILABLE, f"{self._address} ended the watch")
        try:
            async for frame in self._open_call(self._requests(self._changed)):
                for update in frame.updates:
                    take = self._follows.pop if update.HasField("error") else self._follows.get
                    if deliver := take(update.tag, None):
                        deliver(update)
        except grpc.aio.AioRpcError as broken:
            error = decode_error(broken, self._address)
        except (asyncio.CancelledError, grpc.aio.UsageError):
            error = TenureError(pb.ERROR_REASON_INTERNAL, "the connection was closed at this end")
        finally:
            ended, self._follows = self._follows, {}
            changed, self._changed = self._changed, Bell()
            self._unsent, self._reader = pb.WatchRequest(), None
            changed.ring()
            for deliver in ended.values():
                deliver(pb.Update(error=error.failure))
