"""A writer's view of one log: the folds, and what it has learnt but not yet committed."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import TypeVar

import psycopg

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.core.history import History
from tenure.core.phases import Phase
from tenure.store.append import Refusal
from tenure.store.commit import Claim, Commit
from tenure.store.log import Log

T = TypeVar("T")


class LeaseLost(BaseException):
    """Not an `Exception`, so that no handler of ordinary failures can carry on after it."""


class Journal:
    def __init__(self, log: Log, session_id: str, claim: Claim) -> None:
        self._log = log
        self._claim = claim
        self.session = pb.Session(id=session_id)
        self.history = History()
        self.uncommitted: list[pb.Event] = []
        self._contents: list[bytes] = []

    async def load(self) -> None:
        self.session = await self.read_session()
        self.history = await patiently(lambda: self._log.fold(self.session))

    async def catch_up(self) -> None:
        """Take in what clients have added."""
        session = await self.read_session()

        async def read() -> list[pb.Event]:
            events = self._log.events.between(session, self.session.last_seq, session.last_seq)
            return [event async for event in events]

        if missed := await patiently(read):
            for event in missed:
                self.history.apply(event)
            self._log.announce(session, missed)
        self.session = session

    def record(self, event: pb.Event, contents: Sequence[bytes] = ()) -> None:
        """Add something that has happened, whatever else has. The next commit takes it along."""
        self.history.apply(event)
        self.uncommitted.append(event)
        self._contents += contents

    async def commit(
        self,
        decided: Sequence[pb.Event],
        phase: Phase,
        *,
        contents: Sequence[bytes] = (),
        finishes_turn: bool = False,
    ) -> bool:
        """Return False, having caught up, if the log had grown: the decision must be made anew."""
        commit = Commit(
            self.session,
            [*self.uncommitted, *decided],
            claim=self._claim,
            phase=phase,
            contents=[*self._contents, *contents],
            finishes_turn=finishes_turn,
        )
        try:
            outcome = await patiently(lambda: self._log.appender.append(commit))
        except psycopg.Error as error:
            if not self._contents:
                raise
            raise self._forget_outputs(error) from error
        if outcome is Refusal.STALE:
            await self.catch_up()
            return False
        if isinstance(outcome, Refusal):
            raise LeaseLost
        self.session, self.uncommitted, self._contents = outcome, [], []
        for event in decided:
            self.history.apply(event)
        return True

    async def stored(self, hashes: Collection[str]) -> dict[str, bytes]:
        return await patiently(lambda: self._log.contents.by_hash(self.session.id, hashes))

    async def read_session(self) -> pb.Session:
        head = await patiently(lambda: self._log.sessions.head(self.session.id))
        if not head.lease or Claim(head.lease.execution_id, head.lease.owner_id) != self._claim:
            raise LeaseLost
        return head.session

    def _forget_outputs(self, error: psycopg.Error) -> TenureError:
        """Keep the results but not what they store, so that the failure can be committed."""
        self._contents = []
        for event in self.uncommitted:
            if event.HasField("tool_ended"):
                event.tool_ended.result.ClearField("full_output")
                event.tool_ended.result.ClearField("files")
                event.tool_ended.ClearField("changes")
        message = f"a tool's output could not be stored: {error.diag.message_primary}"
        return TenureError(pb.ERROR_REASON_TOOL_OUTPUT_NOT_STORED, message)


async def patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    """Wait out Postgres. The lease bounds the wait: when it ends, the execution is cancelled."""
    while True:
        try:
            return await attempt()
        except TenureError as error:
            if error.reason == pb.ERROR_REASON_SESSION_NOT_FOUND:
                raise LeaseLost from None
            if error.reason != pb.ERROR_REASON_DATABASE_UNAVAILABLE:
                raise
