"""What makes a prompt quick: a history is kept after its execution, or read ahead of its lease.

Neither is trusted. A kept history must end with an event that the log has, and one that was read
ahead with the event that the log ended with when its lease was granted.
"""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from cachetools import TTLCache

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.history import History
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
        size += sum(message.ByteSize() for message in messages[encoded:])
        return 3 * size + 2 * limits.KIB * (8 + len(messages))


class Folds:
    def __init__(self, log: Log, workspace: str) -> None:
        self._log, self._workspace = log, workspace
        self._kept = TTLCache[str, Fold](KEPT_BYTES, KEPT_S, getsizeof=Fold.weight)
        self._ahead: dict[str, asyncio.Task[Fold | None]] = {}

    async def read(self, session: pb.Session) -> Fold:
        kept = self._kept.pop(session.id, None)
        if kept and await self._log.extend(kept.history, kept.session.last_seq, session):
            return kept._replace(session=session)
        return Fold(session, await self._log.fold(session), TurnRequests(session.id))

    def keep(self, fold: Fold) -> None:
        """Only an idle session's. Those that wait may be many, and are to cost no memory."""
        if fold.session.status == pb.STATUS_IDLE:
            with suppress(ValueError):  # It is over the limit by itself.
                self._kept[fold.session.id] = fold

    @contextmanager
    def reading_ahead(self, sessions: Iterable[pb.Session]) -> Iterator[None]:
        """For the executions that begin within the block. There is one block at a time."""
        for session in sessions:
            if session.workspace == self._workspace:
                self._ahead[session.id] = asyncio.create_task(self._try_to_read(session))
        try:
            yield
        finally:
            while self._ahead:
                self._ahead.popitem()[1].cancel()

    def claim(self, session_id: str) -> asyncio.Task[Fold | None] | None:
        return self._ahead.pop(session_id, None)

    async def _try_to_read(self, session: pb.Session) -> Fold | None:
        with suppress(Exception):  # The execution reads it again, and deals with the failure.
            return await self.read(session)
        return None
