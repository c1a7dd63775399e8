"""Clients' changes to sessions. Each is one commit, and then word to whoever runs the session."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakValueDictionary

from tenure import v1 as pb
from tenure.core import commands, plan
from tenure.core.errors import TenureError
from tenure.core.summary import ACTIVE, STOPPED, summarize
from tenure.hosting.telemetry import stamp, traceparent_of
from tenure.runner.dispatch import Dispatcher
from tenure.store.append import Commit, Refusal
from tenure.store.journal import Log
from tenure.store.sessions import Head

INTERRUPT_WAIT_S = 2
# What a prompt that is only being repeated may run into.
REFUSED_REPEAT = {
    pb.ERROR_REASON_INPUT_EXISTS,
    pb.ERROR_REASON_INBOX_FULL,
    pb.ERROR_REASON_TOO_MUCH_PINNED,
}


class Control:
    def __init__(self, log: Log, dispatcher: Dispatcher) -> None:
        self._log = log
        self._dispatcher = dispatcher
        self._queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def create(self, session_id: str, created: pb.SessionCreated) -> pb.Session:
        nothing = pb.Session(id=session_id, last_seq=-1)
        outcome = await self._log.appender.append(
            _commit(nothing, [pb.Event(session_created=created)])
        )
        if not isinstance(outcome, Refusal):
            return outcome
        first = await self._log.events.page(session_id, -1, items=1)
        if not first or first[0].session_created != created:
            message = f"there is already a session {session_id!r}, with other settings"
            raise TenureError(pb.ERROR_REASON_SESSION_EXISTS, message)
        return (await self._log.sessions.head(session_id)).session

    async def change(
        self, session_id: str, project: str | None, decide: Callable[[pb.Session], list[pb.Event]]
    ) -> pb.Session:
        """Commit what `decide` asks for, deciding again if another commit gets in first."""
        async with self._turn_at(session_id):
            while True:
                head = await self._log.sessions.head(session_id, project)
                if not (events := decide(head.session)):
                    return head.session
                if after := await self._apply(head, _commit(head.session, events)):
                    return after

    async def prompt(
        self,
        session_id: str,
        project: str | None,
        prompt: pb.Input,
        *,
        wake: bool,
        pinned_room: Callable[[str], int],
    ) -> pb.PromptResponse:
        events: list[pb.Event] = []

        def admit(session: pb.Session) -> list[pb.Event]:
            events[:] = commands.admit(
                session,
                prompt,
                wake=wake,
                pinned_room=pinned_room(session.model) if prompt.pinned else 0,
            )
            return events

        try:
            session = await self.change(session_id, project, admit)
        except TenureError as error:
            if error.reason not in REFUSED_REPEAT:
                raise
            events[:] = await self._log.events.admissions(session_id, [prompt.id])
            if not (events and commands.same_content(events[0].input_admitted.input, prompt)):
                raise
            session = (await self._log.sessions.head(session_id)).session
        return pb.PromptResponse(input_id=prompt.id, seq=events[0].seq, session=session)

    async def answer(
        self, session_id: str, project: str | None, answer: pb.ApprovalAnswered
    ) -> pb.Session:
        try:
            return await self.change(
                session_id, project, lambda session: commands.answer_approval(session, answer)
            )
        except TenureError as error:
            if error.reason != pb.ERROR_REASON_APPROVAL_NOT_OPEN:
                raise
            earlier = await self._log.events.approval_answers(session_id)
            given = next((e for e in earlier if e.approval_id == answer.approval_id), None)
            if given is None or given.approved != answer.approved:
                raise
            return (await self._log.sessions.head(session_id)).session

    async def interrupt(self, session_id: str, project: str | None) -> pb.Session:
        async with self._turn_at(session_id):
            session = None
            while session is None:
                head = await self._log.sessions.head(session_id, project)
                commit = await self._interruption(head)
                session = await self._apply(head, commit) if commit else head.session
        with suppress(TimeoutError):
            async with asyncio.timeout(INTERRUPT_WAIT_S):
                return await self.until(session, lambda now: not now.interrupt_requested)
        return session

    async def delete(self, session_id: str, project: str | None) -> None:
        head = await self._log.sessions.head(session_id, project)
        await self._log.sessions.delete(session_id)
        if head.lease:
            self._dispatcher.tell_owner(head.lease)

    async def until(self, session: pb.Session, done: Callable[[pb.Session], bool]) -> pb.Session:
        pause_s = 0.002
        while not done(session):
            await asyncio.sleep(pause_s := min(2 * pause_s, 0.1))
            session = (await self._log.sessions.head(session.id)).session
        return session

    async def _interruption(self, head: Head) -> Commit | None:
        session = head.session
        events = commands.interrupt(session)
        if head.lease:
            return _commit(session, events, pb.PHASE_CANCELLING) if events else None
        if session.status in STOPPED:
            return None
        # Nothing runs, so there is no owner to wait for.
        leave = plan.clean_up(summarize(session, events), await self._log.fold(session))
        return _commit(session, events + leave.events, leave.phase)

    async def _apply(self, head: Head, commit: Commit) -> pb.Session | None:
        """Return None if the session has changed since `head`."""
        outcome = await self._log.appender.append(commit)
        if outcome is Refusal.DUPLICATE:
            message = "that input id was used for another prompt in this session"
            raise TenureError(pb.ERROR_REASON_INPUT_EXISTS, message)
        if isinstance(outcome, Refusal):
            return None
        if head.lease:
            self._dispatcher.tell_owner(head.lease)
        elif outcome.status in ACTIVE:
            self._dispatcher.wake(outcome)
        return outcome

    def _turn_at(self, session_id: str) -> asyncio.Lock:
        """Calls to one session take turns, or each would make all the others start again."""
        return self._queues.setdefault(session_id, asyncio.Lock())


def _commit(
    seen: pb.Session, events: list[pb.Event], phase: pb.Phase.ValueType | None = None
) -> Commit:
    return Commit(seen, stamp(events, traceparent_of()), phase=phase)
