"""Clients' changes to sessions. Each is one commit, and then word to whoever runs the session."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from weakref import WeakValueDictionary

from tenure import v1 as pb
from tenure.core import commands, family
from tenure.core.errors import TenureError
from tenure.core.summary import owes_work
from tenure.hosting.telemetry import stamp, traceparent_of
from tenure.runner.dispatch import Dispatcher
from tenure.store.append import Refusal
from tenure.store.commit import ChildCommit, Commit
from tenure.store.log import Decide, Log
from tenure.store.sessions import Head
from tenure.store.stopping import interruption

INTERRUPT_WAIT_S = 2
# What a prompt that is only being repeated may run into.
REFUSED_REPEAT = {
    pb.ERROR_REASON_INPUT_EXISTS,
    pb.ERROR_REASON_INBOX_FULL,
    pb.ERROR_REASON_TOO_MUCH_PINNED,
    pb.ERROR_REASON_SESSION_BUSY,
}


class Control:
    def __init__(self, log: Log, dispatcher: Dispatcher) -> None:
        self._log = log
        self._dispatcher = dispatcher
        self._queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def create(self, session_id: str, events: list[pb.Event]) -> pb.Session | None:
        """Return None if there is such a session."""
        return await self._create(client_commit(pb.Session(id=session_id, last_seq=-1), events))

    async def create_child(self, parent: pb.Session, child: pb.Child) -> pb.Session | None:
        """Return None if there is such a session, or if the parent has changed or is gone."""
        events = stamp(family.begin(parent, child), traceparent_of())
        return await self._create(ChildCommit(child.session_id, events, parent))

    async def _create(self, commit: Commit) -> pb.Session | None:
        outcome = await self._log.appender.append(commit)
        if isinstance(outcome, Refusal):
            return None
        if owes_work(outcome):
            self._dispatcher.wake(outcome)
        return outcome

    async def amend(
        self, session_id: str, project: str | None, decide: Decide, birth: int = 0
    ) -> pb.Session:
        # Calls to one session take turns, or each would make all the others start again.
        async with self._queues.setdefault(session_id, asyncio.Lock()):
            head, after = await self._log.amend(session_id, project, decide, birth=birth)
        if after and head.lease:
            self._dispatcher.tell_owner(head.lease)
        elif after and owes_work(after):
            self._dispatcher.wake(after)
        return after or head.session

    async def change(
        self,
        session_id: str,
        project: str | None,
        decide: Callable[[pb.Session], list[pb.Event]],
        contents: Sequence[bytes] = (),
    ) -> pb.Session:
        async def commit(head: Head) -> Commit | None:
            events = decide(head.session)
            return client_commit(head.session, events, contents=contents) if events else None

        return await self.amend(session_id, project, commit)

    async def admit(
        self,
        session_id: str,
        project: str | None,
        prompt: pb.Input,
        *,
        wake: bool = True,
        contents: Sequence[bytes] = (),
        pinned_room: Callable[[pb.Session], int] = lambda _: 0,
    ) -> pb.PromptResponse:
        events: list[pb.Event] = []

        def admit(session: pb.Session) -> list[pb.Event]:
            room = pinned_room(session) if prompt.pinned else 0
            events[:] = commands.admit(session, prompt, wake=wake, pinned_room=room)
            return events

        try:
            session = await self.change(session_id, project, admit, contents)
        except TenureError as error:
            if error.reason not in REFUSED_REPEAT:
                raise
            session = (await self._log.sessions.head(session_id, project)).session
            events[:] = await self._log.events.admissions(session, [prompt.id])
            if not (events and commands.same_content(events[0].input_admitted.input, prompt)):
                raise
        return pb.PromptResponse(input_id=prompt.id, seq=events[0].seq, session=session)

    async def cancel(self, session_id: str, project: str | None, input_id: str) -> pb.Session:
        async def commit(head: Head) -> Commit | None:
            # A promotion after this look changes the summary, and so refuses the commit.
            state = await self._log.events.input_state(head.session, input_id)
            if state == "cancelled":
                return None
            if state != "waiting":
                why = "is already part of the history" if state else "is unknown"
                raise TenureError(pb.ERROR_REASON_INPUT_NOT_WAITING, f"input {input_id} {why}")
            [admission] = await self._log.events.admissions(head.session, [input_id])
            return client_commit(head.session, [commands.cancel(admission.input_admitted.input)])

        return await self.amend(session_id, project, commit)

    async def answer(
        self, session_id: str, project: str | None, answer: pb.ApprovalAnswered
    ) -> pb.Session:
        async def commit(head: Head) -> Commit | None:
            session = head.session
            approval = next((a for a in session.approvals if a.id == answer.approval_id), None)
            if approval is None:
                earlier = await self._log.events.latest(session, "approval_answered")
                commands.check_repeated_answer(session, answer, earlier)
                return None
            events = [pb.Event(approval_answered=answer)]
            if not approval.child_id:
                return client_commit(session, events + family.unpark(session))
            if any(child.session_id == approval.child_id for child in session.children):
                await self.answer(approval.child_id, session.project, answer)
            return client_commit(session, family.with_status(session, events))

        return await self.amend(session_id, project, commit)

    async def submit(
        self, session_id: str, project: str | None, ended: pb.ToolEnded, contents: Sequence[bytes]
    ) -> pb.Session:
        async def commit(head: Head) -> Commit | None:
            session = head.session
            if any(c.id == ended.call_id and not c.child_id for c in session.pending_calls):
                events = [pb.Event(tool_ended=ended), *family.unpark(session)]
                return client_commit(session, events, contents=contents)
            earlier = await self._log.events.latest(session, "tool_ended")
            commands.check_repeated_result(session, ended, earlier)
            return None

        return await self.amend(session_id, project, commit)

    async def interrupt(self, session_id: str, project: str | None) -> pb.Session:
        session = await self.amend(session_id, project, self.interruption)
        with suppress(TimeoutError):
            async with asyncio.timeout(INTERRUPT_WAIT_S):
                return await self._log.sessions.until(session, _has_let_go)
        return session

    async def interruption(self, head: Head) -> Commit | None:
        events, phase = await interruption(self._log, head)
        return client_commit(head.session, events, phase) if events else None

    async def delete(self, session_id: str, project: str | None, birth: int = 0) -> None:
        session = (await self._log.sessions.head(session_id, project, birth)).session
        if await self._log.sessions.is_awaited(session):
            message = f"{session.parent.session_id} waits for this subagent; interrupt it first"
            raise TenureError(pb.ERROR_REASON_SESSION_BUSY, message)
        for lease in await self._log.sessions.delete(session):
            self._dispatcher.tell_owner(lease)


def client_commit(
    seen: pb.Session,
    events: list[pb.Event],
    phase: pb.Phase.ValueType | None = None,
    contents: Sequence[bytes] = (),
) -> Commit:
    return Commit(seen, stamp(events, traceparent_of()), phase=phase, contents=contents)


def _has_let_go(session: pb.Session) -> bool:
    given_up = [child for child in session.children if not family.call_of(session, child)]
    return not (session.interrupt_requested or given_up)
