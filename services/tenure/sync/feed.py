"""The sending side of `History`. Sessions take turns, so a long log holds up no other."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from datetime import timedelta

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.errors import TenureError, session_not_found
from tenure.core.files import stored_by
from tenure.core.formats import FORMAT, check_may_receive
from tenure.core.moves import is_forced
from tenure.rpc import is_transient
from tenure.store.exchange import Exchange, Tip
from tenure.store.incarnations import incarnation
from tenure.store.log import Log

SESSIONS_AT_ONCE = 128
EVENTS_AT_ONCE = 4000
PIECES_AT_ONCE = 16
POLL_S = 0.03
HEARTBEAT_S = 1
# A commit is dated by its start. One that takes longer than this is found by the next survey.
SLOW_COMMIT = timedelta(seconds=1)
SURVEY_S = 30
# Content is sent again after this long, well before the receiver's staging lets go of it.
REMEMBERED_S = 600
REMEMBERED_HASHES = 100_000
NEVER = 2**62


async def forced_moves(
    log: Log, exchange: Exchange, session: pb.Session
) -> list[pb.HistoryResponse]:
    """Each alone, oldest first. One is enough to make an old owner stop."""
    forks = await log.events.latest(session, "session_forked", 1)
    born = forks[0].seq if forks else 0
    frames = []
    for event in reversed(await log.events.latest(session, "session_moved")):
        if is_forced(event) and event.seq > born:
            previous_id = await exchange.event_id(session, event.seq - 1)
            frames.append(
                pb.HistoryResponse(batches=[pb.Batch(events=[event], previous_id=previous_id)])
            )
    return frames


class Feed:
    def __init__(self, log: Log, exchange: Exchange, project: str, request: pb.HistoryRequest):
        self._log, self._exchange, self._project, self._request = log, exchange, project, request
        self._only = set(request.session_ids)
        self._sent = dict(request.known)  # The last seq, by session,
        self._behind: dict[str, int] = {}  # and how many events follow it.
        self._events_behind = 0
        self._births: dict[str, int] = {}  # Which session of this project each id stands for.
        self._splits: dict[tuple[str, int], bool] = {}  # Whether each has been told.
        self._contents: set[str] = set()
        self._contents_since = time.monotonic()
        self._frame, self._room = pb.HistoryResponse(), limits.PAGE_BYTES

    async def frames(self) -> AsyncGenerator[pb.HistoryResponse]:
        since, _ = await self._exchange.changed(self._project, None)
        await self._survey()
        surveyed_at = polled_at = time.monotonic()
        spoke_at = 0.0
        while True:
            async for frame in self._round():
                spoke_at = time.monotonic()
                yield frame
            if not self._behind:
                if not self._request.follow:
                    return
                if time.monotonic() - spoke_at > HEARTBEAT_S:
                    spoke_at = time.monotonic()
                    yield pb.HistoryResponse()
                await asyncio.sleep(polled_at + POLL_S - time.monotonic())
            if self._request.follow and time.monotonic() >= polled_at + POLL_S * 0.9:
                polled_at = time.monotonic()
                since, changed = await self._exchange.changed(self._project, since - SLOW_COMMIT)
                self._note(tip for tip in changed if not self._only or tip.session_id in self._only)
                if polled_at > surveyed_at + SURVEY_S:
                    await self._survey()
                    surveyed_at = time.monotonic()

    async def _survey(self) -> None:
        async for tips in self._exchange.tips(self._project, list(self._only)):
            self._note(tips)

    def _note(self, tips: Iterable[Tip]) -> None:
        for session_id, last_seq, own_seq, split_seq, birth in tips:
            if self._births.setdefault(session_id, birth) != birth:
                self._start_over(session_id, birth)
            end, sent = (
                own_seq if self._request.own_only else last_seq,
                self._sent.get(session_id, -1),
            )
            if end > sent:
                self._events_behind += end - sent - self._behind.get(session_id, 0)
                self._behind[session_id] = end - sent
            # The reader's events from a forced move on may not be ours, so it is shown those moves.
            if 0 < split_seq <= end:
                self._splits.setdefault((session_id, split_seq), sent < 0)

    def _start_over(self, session_id: str, birth: int) -> None:
        """The id has passed to a new session, of which the reader has nothing."""
        self._births[session_id] = birth
        self._advance(session_id, -1, self._behind.get(session_id, 0))
        self._splits = {key: told for key, told in self._splits.items() if key[0] != session_id}

    def _session(self, session_id: str) -> pb.Session:
        return incarnation(session_id, self._births[session_id])

    async def _round(self) -> AsyncIterator[pb.HistoryResponse]:
        untold = [split for split, told in self._splits.items() if not told]
        self._splits.update(dict.fromkeys(untold, True))
        for session_id, _ in untold:
            for frame in await forced_moves(self._log, self._exchange, self._session(session_id)):
                if frame.batches[0].events[0].seq <= self._sent[session_id]:
                    frame.events_behind = self._events_behind
                    yield frame

        turn = list(itertools.islice(self._behind.items(), SESSIONS_AT_ONCE))
        size = limits.PAGE_BYTES // max(len(turn), 1)
        batches = await asyncio.gather(
            *(self._read(each, self._sent.get(each, -1), count, size) for each, count in turn)
        )
        for (session_id, _), batch in zip(turn, batches, strict=True):
            if batch is None:
                continue
            try:
                async for piece in self._pieces(session_id, batch):
                    if full := self._make_room(len(piece.data)):
                        yield full
                    self._frame.contents.append(piece)
            except TenureError as error:
                self._give_up(session_id, error)
                continue
            if full := self._make_room(batch.ByteSize()):
                yield full
            self._frame.batches.append(batch)
            self._advance(session_id, batch.events[-1].seq, len(batch.events))
        if self._frame.batches or self._frame.problems:
            yield self._take_frame()

    async def _read(self, session_id: str, after: int, count: int, size: int) -> pb.Batch | None:
        session = self._session(session_id)
        try:
            events, previous_id = await asyncio.gather(
                self._log.events.page(session, after, min(count, EVENTS_AT_ONCE), size),
                self._exchange.event_id(session, after),
            )
            if not events:
                raise session_not_found(session_id)
            check_may_receive(events, self._request.format or FORMAT, "the receiving deployment")
        except TenureError as error:
            self._give_up(session_id, error)
            return None
        return pb.Batch(events=events, previous_id=previous_id)

    async def _pieces(self, session_id: str, batch: pb.Batch) -> AsyncIterator[pb.ContentPiece]:
        now, read = time.monotonic(), self._log.contents.piece
        if now > self._contents_since + REMEMBERED_S or len(self._contents) > REMEMBERED_HASHES:
            self._contents, self._contents_since = set(), now
        hashes = [*{each for event in batch.events for each in stored_by(event)} - self._contents]
        for start in range(0, len(hashes), PIECES_AT_ONCE):
            some = hashes[start : start + PIECES_AT_ONCE]
            firsts = await asyncio.gather(*(read(session_id, each, 0) for each in some))
            for content_hash, first in zip(some, firsts, strict=True):
                yield pb.ContentPiece(hash=content_hash, data=first.data)
                for offset in range(len(first.data), first.size_bytes, limits.PAGE_BYTES):
                    data = (await read(session_id, content_hash, offset)).data
                    yield pb.ContentPiece(hash=content_hash, offset=offset, data=data)
                self._contents.add(content_hash)

    def _advance(self, session_id: str, seq: int, count: int) -> None:
        self._sent[session_id] = seq
        self._events_behind -= count
        if left := self._behind.pop(session_id, count) - count:
            self._behind[session_id] = left

    def _give_up(self, session_id: str, error: TenureError) -> None:
        if is_transient(error):
            raise error
        self._advance(session_id, NEVER, self._behind.get(session_id, 0))
        self._frame.problems.add(session_id=session_id, error=error.failure)

    def _make_room(self, size: int) -> pb.HistoryResponse | None:
        """The frame so far, if it must go first."""
        full = self._take_frame() if self._room < min(size, limits.PAGE_BYTES) else None
        self._room -= size
        return full

    def _take_frame(self) -> pb.HistoryResponse:
        frame, self._frame, self._room = self._frame, pb.HistoryResponse(), limits.PAGE_BYTES
        frame.events_behind = self._events_behind
        return frame
