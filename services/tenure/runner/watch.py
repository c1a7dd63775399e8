"""The serving side of `Watch`: one stream, and the frames that its followers fill."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass

from tenure import v1 as pb
from tenure.concurrency import Background, Bell
from tenure.core import limits
from tenure.core.errors import TenureError, bad_request, session_not_found
from tenure.core.summary import birth_of
from tenure.runner.follower import Follower
from tenure.runner.hub import Hub
from tenure.store.events import Events
from tenure.store.incarnations import incarnation
from tenure.store.sessions import Head, Sessions

HEARTBEAT_S = 10
# Sessions go first: a frame is then made while they wait for Postgres or a model.
GIVE_WAY_S = 0.001
READS_AT_ONCE = 64
ECHOED_ID = 1000  # The characters that come back of an id that is refused as too long.


@dataclass(frozen=True)
class Sources:
    hub: Hub
    sessions: Sessions
    events: Events
    on_follow: Callable[[Head], None]


class WatchStream:
    def __init__(self, sources: Sources, project: str | None) -> None:
        self._sources = sources
        self._project = project
        self._followers: dict[tuple[str, int], Follower] = {}
        self._marked: dict[Follower, None] = {}  # In order, so that each gets its turn.
        self._news, self._urgent = Bell(), Bell()
        self._requests_ended = False
        self._refusal: TenureError | None = None  # The status that the call will end with.
        self.queued_bytes = 0

    def mark(self, follower: Follower, *, urgent: bool) -> None:
        if follower not in self._marked:
            self._marked[follower] = None
            self._news.ring()
        if urgent:
            self._urgent.ring()

    async def frames(
        self, requests: AsyncIterator[pb.WatchRequest]
    ) -> AsyncGenerator[pb.WatchResponse]:
        try:
            async with Background() as background:
                background.spawn(self._take_requests(requests))
                unfinished = False
                while self._followers or not self._requests_ended:
                    if not (self._marked or await self._news.wait(HEARTBEAT_S)):
                        yield pb.WatchResponse()
                        continue
                    if not unfinished:
                        await asyncio.sleep(GIVE_WAY_S)
                    await self._read_what_is_missing()
                    frame, unfinished = self._frame()
                    if frame.updates:
                        yield frame
                        if not unfinished:
                            await self._urgent.wait(limits.FRAME_S)
                if self._refusal:
                    raise self._refusal
        finally:
            self._drop_all()

    async def _take_requests(self, requests: AsyncIterator[pb.WatchRequest]) -> None:
        try:
            async for request in requests:
                for follow in request.follow:
                    self._follow(follow)
                for follow in request.unfollow:
                    self._drop(follow.session_id, follow.tag)
                if len(self._followers) > limits.FOLLOWS_PER_STREAM:
                    raise bad_request(
                        f"a stream follows at most {limits.FOLLOWS_PER_STREAM} sessions"
                    )
        except TenureError as refusal:
            self._refusal = refusal
            self._drop_all()
        finally:
            self._requests_ended = True
            self._news.ring()

    def _follow(self, follow: pb.Follow) -> None:
        self._drop(follow.session_id, follow.tag)
        self._refusal = None
        follower = self._followers[follow.session_id, follow.tag] = Follower(self, follow)
        self._sources.hub.add(follow.session_id, follower)
        self.mark(follower, urgent=True)

    def _drop(self, session_id: str, tag: int) -> None:
        if follower := self._followers.pop((session_id, tag), None):
            self._sources.hub.remove(session_id, follower)
            self._marked.pop(follower, None)
            self.queued_bytes -= sum(size for _, size in follower.queue)
            follower.queue.clear()

    def _drop_all(self) -> None:
        for session_id, tag in list(self._followers):
            self._drop(session_id, tag)

    async def _read_what_is_missing(self) -> None:
        if new := [follower for follower in self._marked if follower.birth is None]:
            await asyncio.gather(*map(self._admit, new))
        behind = [f for f in self._marked if f.birth and f.behind and not f.failure]
        if behind := behind[:READS_AT_ONCE]:
            size = limits.PAGE_BYTES // len(behind)
            await asyncio.gather(*(self._catch_up(follower, size) for follower in behind))

    async def _admit(self, follower: Follower) -> None:
        try:
            head = await self._sources.sessions.head(
                follower.session_id, self._project, follower.wanted_birth
            )
            if not -1 <= follower.seq <= head.session.last_seq:
                raise bad_request(f"session {follower.session_id} has no event {follower.seq}")
            follower.admit(birth_of(head.session), head.session.last_seq)
            self._sources.on_follow(head)
        except TenureError as error:
            follower.failure = error.failure

    async def _catch_up(self, follower: Follower, size: int) -> None:
        try:
            assert follower.birth is not None
            session = incarnation(follower.session_id, follower.birth)
            page = await self._sources.events.page(session, follower.seq, size=size)
            if not page:
                raise session_not_found(follower.session_id)
            if follower in self._marked:
                follower.enqueue(page)
        except TenureError as error:
            follower.failure = error.failure

    def _frame(self) -> tuple[pb.WatchResponse, bool]:
        """The next frame, and whether more is ready to follow it."""
        self._news.forget()
        self._urgent.forget()
        frame, room = pb.WatchResponse(), limits.PAGE_BYTES
        for follower in list(self._marked):
            if room <= 0:
                break
            if follower.failure:
                room -= self._end(follower, frame)
            if follower.failure or follower.birth is None:
                continue
            room = follower.fill(frame, room, self._sources.hub.live.get(follower.session_id))
            del self._marked[follower]
            if room <= 0 or follower.behind:
                self._marked[follower] = None
        return frame, bool(self._marked)

    def _end(self, follower: Follower, frame: pb.WatchResponse) -> int:
        """Return the size of the update that says so."""
        assert follower.failure is not None
        self._drop(follower.session_id, follower.tag)
        update = frame.updates.add(
            session_id=follower.session_id[:ECHOED_ID], tag=follower.tag, error=follower.failure
        )
        if not self._followers:
            self._refusal = TenureError.of(follower.failure)
        return update.ByteSize()
