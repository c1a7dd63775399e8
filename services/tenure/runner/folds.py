"""What makes a prompt quick: histories are kept after an execution, and read ahead of a lease.

None is trusted. An event's id stands for the log up to it, so a history is used only if it ends
with the event that its lease names, or else with one that the log has.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from cachetools import TTLCache

from tenure import v1 as pb
from tenure.concurrency import Background
from tenure.core import limits
from tenure.core.history import History
from tenure.core.summary import birth_of
from tenure.llm.request import TurnRequests
from tenure.store.log import Log

KEPT_BYTES = 64 * limits.MIB
KEPT_S = 1800


class Fold(NamedTuple):
    session: pb.Session
    history: History
    requests: TurnRequests

    def weight(self) -> int:
        """Roughly: its text is held as messages and encoded, each with some overhead."""
        messages, latest = self.history.messages, self.requests.latest
        encoded, size = (latest.encoded, latest.size) if latest else (0, 0)
        for message in messages[encoded:]:
            if 3 * size > KEPT_BYTES:  # It will not be kept, however much more there is.
                break
            size += message.ByteSize()
        return 3 * size + 2 * limits.KIB * (8 + len(messages))


class Folds:
    def __init__(self, log: Log, workspace: str, background: Background) -> None:
        self._log, self._workspace, self._background = log, workspace, background
        self._kept = TTLCache[str, Fold](KEPT_BYTES, KEPT_S, getsizeof=Fold.weight)
        self._reading: dict[str, asyncio.Task[None]] = {}
        self._in_use: set[str] = set()

    @contextmanager
    def in_use(self, session_id: str) -> Iterator[None]:
        """By an execution, whose lease may come before it has been asked for."""
        self._in_use.add(session_id)
        try:
            yield
        finally:
            self._in_use.discard(session_id)

    def keep(self, fold: Fold) -> None:
        with suppress(ValueError):  # It is over the limit by itself.
            self._kept[fold.session.id] = fold

    def read_ahead(self, session: pb.Session) -> None:
        """While its lease is being asked for."""
        needless = session.id in self._reading or session.id in self._in_use
        if session.workspace == self._workspace and not needless:
            self._reading[session.id] = self._background.spawn(self._read_and_keep(session))

    async def take(self, lease: pb.Lease) -> Fold | None:
        """The fold of the log as it was when the lease was granted, if that is at hand."""
        await self._reading_ended(lease.session_id)
        kept = self._kept.get(lease.session_id)
        if kept and lease.last_event_id and kept.history.last_event.id == lease.last_event_id:
            return self._kept.pop(lease.session_id, None)
        return None

    async def read(self, session: pb.Session) -> Fold:
        await self._reading_ended(session.id)
        return await self._read(session)

    async def _reading_ended(self, session_id: str) -> None:
        if reading := self._reading.get(session_id):
            await asyncio.wait([reading])

    async def _read(self, session: pb.Session) -> Fold:
        kept = self._kept.pop(session.id, None)
        same = kept and birth_of(kept.session) == birth_of(session)
        if kept and same and await self._log.extend(kept.history, kept.session.last_seq, session):
            return kept._replace(session=session)
        return Fold(session, await self._log.fold(session), TurnRequests(session.id))

    async def _read_and_keep(self, session: pb.Session) -> None:
        with suppress(Exception):  # The execution reads it again, and deals with the failure.
            self.keep(await self._read(session))
        del self._reading[session.id]
