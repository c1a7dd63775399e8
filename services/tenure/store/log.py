"""One handle on all that reads or writes sessions' logs."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing

from tenure import v1 as pb
from tenure.concurrency import never
from tenure.core.errors import TenureError, session_moved
from tenure.core.history import History
from tenure.store.append import Announce, Appender, Refusal
from tenure.store.commit import Commit
from tenure.store.contents import Contents
from tenure.store.database import Database
from tenure.store.events import Events
from tenure.store.links import Links
from tenure.store.sessions import Head, Sessions

INPUTS_AT_ONCE = 16  # Each may have 1 MiB, and an inbox a thousand of them.

Decide = Callable[[Head], Awaitable[Commit | None]]


class Log:
    """`announce` hears of what is committed. Reads of sessions gather while `is_busy`."""

    def __init__(
        self,
        database: Database,
        announce: Announce = lambda *_: None,
        is_busy: Callable[[], bool] = never,
    ) -> None:
        self._database = database
        self.sessions, self.events = Sessions(database, is_busy), Events(database)
        self.contents, self.links = Contents(database), Links(database)
        self.appender, self.announce = Appender(database, announce), announce

    async def fold(self, session: pb.Session) -> History:
        """From the last checkpoint, so that the cost does not grow with the session."""
        history = History()
        events = self.events.between(session, session.checkpoint_seq - 1, session.last_seq)
        async for event in events:
            if event.seq == session.checkpoint_seq and event.compaction_ended.carry.inbox_ids:
                waiting = list(event.compaction_ended.carry.inbox_ids)
                admissions: list[pb.Event] = []
                for start in range(0, len(waiting), INPUTS_AT_ONCE):
                    some = waiting[start : start + INPUTS_AT_ONCE]
                    admissions += await self.events.admissions(session, some)
                history.restore_inbox(admissions, session.arrival_seq)
            history.apply(event)
        return history

    async def extend(self, history: History, seq: int, session: pb.Session) -> bool:
        """Bring a fold that ends at `seq` up to `session`.

        Return False if a new fold is less to read, or if this is no longer the same log: a session
        may be deleted and made again, or lose its end to a forced move.
        """
        if not session.checkpoint_seq <= seq <= session.last_seq:
            return False
        async with aclosing(self.events.between(session, seq - 1, session.last_seq)) as events:
            last = await anext(events, None)
            if not last or last.id != history.last_event.id:
                return False
            async for event in events:
                history.apply(event)
        return True

    async def amend(
        self,
        session_id: str,
        project: str | None,
        decide: Decide,
        *,
        of_copies: bool = False,
        birth: int = 0,
    ) -> tuple[Head, pb.Session | None]:
        """Commit without a lease, deciding again if another commit gets in first.

        Returns what was last seen and, if anything was committed, the session after that. With
        `birth`, a later session that has the same id does not exist.
        """
        while True:
            head = await self.sessions.head(session_id, project, birth)
            if head.session.copy and not of_copies:
                raise session_moved(head.session)
            if (commit := await decide(head)) is None:
                await self._database.await_standby()  # This may be the repeat of a call.
                return head, None
            outcome = await self.appender.append(commit)
            if outcome is Refusal.DUPLICATE:
                message = "that input id was used for another prompt in this session"
                raise TenureError(pb.ERROR_REASON_INPUT_EXISTS, message)
            if not isinstance(outcome, Refusal):
                return head, outcome
