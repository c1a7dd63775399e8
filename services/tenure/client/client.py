"""`SessionService` for Python. Every call is safe to repeat, and is repeated while it must be."""

import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing
from functools import partial
from typing import Any

from tenure import v1 as pb
from tenure.client.attachments import Attachable, attachments_of
from tenure.client.connection import Connection
from tenure.client.copies import next_of_copy
from tenure.client.endpoint import find_endpoint
from tenure.client.retries import Patience
from tenure.client.tools import Answerer, Tool
from tenure.client.watch import watch
from tenure.core import limits
from tenure.core.errors import TenureError, session_not_found
from tenure.core.following import unfollowed
from tenure.core.ids import new_id
from tenure.core.summary import ACTIVE, birth_of, status_name
from tenure.follows import FollowStream
from tenure.rpc import Tls
from tenure.v1.session_service_pb2_grpc import SessionServiceStub

# For calls that read a whole log.
LONG_CALL_S = 600


class Client(Connection):
    """Without an address, uses `TENURE_ADDRESS` and `TENURE_TOKEN`, or else the local stack.

    While the service is unavailable, a call or a watch tries again for `patience_s`. Any failure
    is a `TenureError`.

    `tools` are declared on each session that this client creates. Their calls are answered while
    `run`, `follow` or `wait` follows the session.
    """

    def __init__(
        self,
        address: str | None = None,
        token: str | None = None,
        *,
        tls: Tls | None = None,
        tools: Iterable[Tool[..., Any]] = (),
        patience_s: float = 30,
    ) -> None:
        super().__init__(partial(find_endpoint, address, token, tls), patience_s)
        self._stub = SessionServiceStub(self._channel.for_stubs())
        self._streams: list[FollowStream] = []
        self._answerer = Answerer(tools, self._submit, self._background)

    async def create_session(
        self,
        directory: str | os.PathLike[str],
        *,
        session_id: str = "",
        model: str = "",
        workspace: str = "",
        agent: str = "",
        budget: pb.SessionBudget | None = None,
        compaction: pb.CompactionSettings | None = None,
    ) -> pb.Session:
        declared = self._answerer.declared
        request = pb.CreateSessionRequest(
            session_id=session_id or new_id("ses"),
            directory=os.path.abspath(directory),
            model=model,
            workspace=workspace,
            compaction=compaction,
            agent=agent,
            budget=budget,
            client_tools=declared if declared.tools else None,
        )
        return (await self._call(self._stub.CreateSession, request)).session

    async def get_session(self, session_id: str) -> pb.Session:
        request = pb.GetSessionRequest(session_id=session_id)
        return (await self._call(self._stub.GetSession, request)).session

    async def set_budget(self, session_id: str, budget: pb.SessionBudget) -> pb.Session:
        request = pb.UpdateSessionRequest(session_id=session_id, budget=budget)
        return (await self._call(self._stub.UpdateSession, request)).session

    async def set_directory(self, session_id: str, directory: str | os.PathLike[str]) -> pb.Session:
        """Have a stopped session go on in another directory, as after its folder was renamed."""
        path = os.path.abspath(directory)
        request = pb.UpdateSessionRequest(session_id=session_id, directory=path)
        return (await self._call(self._stub.UpdateSession, request)).session

    async def declare_tools(self, session_id: str) -> pb.Session:
        """Replace the session's client tools with this client's."""
        request = pb.UpdateSessionRequest(
            session_id=session_id, client_tools=self._answerer.declared
        )
        return (await self._call(self._stub.UpdateSession, request)).session

    async def fork(
        self,
        session_id: str,
        *,
        message_id: str = "",
        fork_id: str = "",
        directory: str | os.PathLike[str] = "",
    ) -> pb.Session:
        """Copy the history, through `message_id` and the rest of its turn, to a new session."""
        request = pb.ForkSessionRequest(
            session_id=session_id,
            message_id=message_id,
            fork_id=fork_id or new_id("ses"),
            directory=os.path.abspath(directory) if directory else "",
        )
        return (await self._call(self._stub.ForkSession, request, timeout_s=LONG_CALL_S)).session

    async def delete_session(self, session_id: str) -> None:
        # With its time of creation, a repeat cannot hit a new session that has taken the id.
        created = (await self.get_session(session_id)).create_time
        request = pb.DeleteSessionRequest(session_id=session_id, create_time=created)
        patience = Patience(self.patience_s)
        try:
            await self._call(self._stub.DeleteSession, request, patience, LONG_CALL_S)
        except TenureError as error:
            # A try whose answer was lost may have deleted it.
            if not (patience.tried and error.reason == pb.ERROR_REASON_SESSION_NOT_FOUND):
                raise

    async def prompt(
        self,
        session_id: str,
        text: str,
        *,
        input_id: str = "",
        queue: bool = False,
        resume: bool = True,
        auto_approve: bool = False,
        pinned: bool = False,
        files: Iterable[Attachable] = (),
        agents: Iterable[str] = (),
    ) -> pb.PromptResponse:
        """Commit an input and return.

        `auto_approve` allows what would ask. A `pinned` input is in every request, word for word.
        `files` are paths, URLs or `Attachment`s.
        """
        limits.check_prompt(text)  # gRPC would refuse a huge one with a less helpful error.
        request = pb.PromptRequest(
            session_id=session_id,
            text=text,
            input_id=input_id or new_id("in"),
            delivery=pb.DELIVERY_QUEUE if queue else pb.DELIVERY_STEER,
            resume=resume,
            auto_approve=auto_approve,
            pinned=pinned,
            attachments=attachments_of(files),
            agents=agents,
        )
        return await self._call(self._stub.Prompt, request)

    async def run(
        self,
        session_id: str,
        text: str,
        *,
        input_id: str = "",
        queue: bool = False,
        auto_approve: bool = False,
        pinned: bool = False,
        files: Iterable[Attachable] = (),
        agents: Iterable[str] = (),
    ) -> AsyncGenerator[pb.Update]:
        """Prompt, and give what follows until the session is no longer busy."""
        receipt = await self.prompt(
            session_id,
            text,
            input_id=input_id,
            queue=queue,
            auto_approve=auto_approve,
            pinned=pinned,
            files=files,
            agents=agents,
        )
        async with aclosing(self.follow(receipt.session, receipt.seq)) as updates:
            async for update in updates:
                yield update

    async def follow(
        self, session: pb.Session, after_seq: int | None = None
    ) -> AsyncGenerator[pb.Update]:
        """Give updates until `session` is idle, waiting, interrupted or failed.

        They begin after `after_seq`, or after the last event that `session` includes. Raises at
        the end of a copy that is not followed, whose status would never change.
        """
        seq = session.last_seq if after_seq is None else after_seq
        status = session.status
        # A prompt that came during an interrupt is served after it.
        passes_interrupt = session.interrupt_requested and session.wake_pending
        answers = not session.copy  # The calls of a copy are for its owner's clients.
        pending = session.pending_calls if answers else ()
        own_calls = {call.id for call in pending if self._take_call(session.id, call)}
        if seq >= session.last_seq and status not in ACTIVE and not own_calls:
            return
        async with aclosing(self._watch(session.id, seq, birth_of(session))) as updates:
            while True:
                if answers:
                    update = await anext(updates)
                else:
                    update = await next_of_copy(updates, seq, partial(self.get_session, session.id))
                yield update
                if not update.HasField("event"):
                    continue
                if (seq := (event := update.event).seq) < session.last_seq:
                    continue
                answers &= not event.HasField("session_moved")
                if answers and self._take_call(session.id, call := event.tool_delegated.call):
                    own_calls.add(call.id)
                elif own_calls and event.tool_ended.call_id in own_calls:
                    own_calls.remove(event.tool_ended.call_id)
                    self._answerer.end(event.tool_ended.call_id)
                passes_interrupt &= not event.HasField("interrupt_requested")
                if event.HasField("status_changed"):
                    status = event.status_changed.status
                    if status == pb.STATUS_INTERRUPTED and passes_interrupt:
                        status, passes_interrupt = pb.STATUS_BUSY, False
                elif event.seq > session.last_seq:
                    continue
                if status not in ACTIVE and not (own_calls and status == pb.STATUS_WAITING):
                    return

    def watch(self, session_id: str, after_seq: int = -1) -> AsyncGenerator[pb.Update]:
        """Replay the events after `after_seq`, then follow the session for as long as you read.

        Each character of an answer comes once as a delta. All watches share one stream.
        """
        return self._watch(session_id, after_seq)

    def _watch(self, session_id: str, after_seq: int, birth: int = 0) -> AsyncGenerator[pb.Update]:
        stream = next((s for s in self._streams if len(s) < limits.FOLLOWS_PER_STREAM // 2), None)
        if stream is None:
            stream = FollowStream(self._open_watch, self._address, self._background)
            self._streams.append(stream)
        return watch(stream, session_id, after_seq, Patience(self.patience_s), birth)

    async def wait(self, session_id: str) -> pb.Session:
        """Return the session once it is idle, waiting, interrupted or failed.

        Raises for a copy that is not followed, whose status may be long out of date.
        """
        while True:
            session = await self.get_session(session_id)
            answerable = any(map(self._answerer.can_answer, session.pending_calls))
            if session.status not in ACTIVE and (session.copy or not answerable):
                if session.unfollowed:
                    raise unfollowed(session)
                return session
            async for _ in self.follow(session):
                pass

    async def cancel_input(self, session_id: str, input_id: str) -> pb.Session:
        request = pb.CancelInputRequest(session_id=session_id, input_id=input_id)
        return (await self._call(self._stub.CancelInput, request)).session

    async def shell(self, session_id: str, command: str, *, timeout_s: float = 0) -> pb.ToolResult:
        """Run a command in the session's directory, between turns. The model will see it."""
        request = pb.ShellRequest(
            session_id=session_id, command=command, input_id=new_id("in"), timeout_s=timeout_s
        )
        return await self._result_of((await self._call(self._stub.Shell, request)).receipt)

    async def revert(
        self, session_id: str, *, message_id: str = "", force: bool = False
    ) -> pb.ToolResult:
        """Put back the files changed since the last prompt, or from `message_id` on."""
        request = pb.RevertFilesRequest(
            session_id=session_id, message_id=message_id, force=force, input_id=new_id("in")
        )
        return await self._result_of((await self._call(self._stub.RevertFiles, request)).receipt)

    async def resume(self, session_id: str) -> pb.Session:
        request = pb.ResumeRequest(session_id=session_id)
        return (await self._call(self._stub.Resume, request)).session

    async def interrupt(self, session_id: str) -> pb.Session:
        request = pb.InterruptRequest(session_id=session_id)
        return (await self._call(self._stub.Interrupt, request)).session

    async def approve(
        self, session_id: str, approval_id: str, *, always: bool = False
    ) -> pb.Session:
        request = pb.ReplyApprovalRequest(
            session_id=session_id, approval_id=approval_id, approved=True, always=always
        )
        return (await self._call(self._stub.ReplyApproval, request)).session

    async def diff(self, session_id: str, approval: pb.Approval) -> str:
        """What an open approval of `write` or `edit` would change. Empty for any other tool."""
        if not approval.HasField("diff"):
            return ""
        holder = approval
        while holder.child_id:  # It is stored with the subagent that made the call.
            below = (await self.get_session(session_id := holder.child_id)).approvals
            holder = next((each for each in below if each.id == approval.id), pb.Approval())
        pieces = [piece async for piece in self.content(session_id, approval.diff.hash)]
        return b"".join(pieces).decode(errors="replace")

    async def deny(self, session_id: str, approval_id: str, reason: str = "") -> pb.Session:
        request = pb.ReplyApprovalRequest(
            session_id=session_id, approval_id=approval_id, reason=reason
        )
        return (await self._call(self._stub.ReplyApproval, request)).session

    async def submit_result(
        self,
        session_id: str,
        call_id: str,
        output: str = "",
        *,
        error: str = "",
        files: Iterable[Attachable] = (),
    ) -> pb.Session:
        limits.check_result(output)
        request = pb.SubmitToolResultRequest(
            session_id=session_id,
            call_id=call_id,
            output=output,
            error=error,
            attachments=attachments_of(files),
        )
        return await self._submit(request)

    async def switch_agent(self, session_id: str, agent: str) -> pb.Session:
        request = pb.SwitchAgentRequest(session_id=session_id, agent=agent)
        return (await self._call(self._stub.SwitchAgent, request)).session

    async def switch_model(self, session_id: str, model: str) -> pb.Session:
        request = pb.SwitchModelRequest(session_id=session_id, model=model)
        return (await self._call(self._stub.SwitchModel, request)).session

    async def compact(self, session_id: str) -> pb.Session:
        """Ask for a checkpoint. It follows at once, or when the current turn ends."""
        request = pb.CompactSessionRequest(session_id=session_id)
        return (await self._call(self._stub.CompactSession, request)).session

    def sessions(self, *, directory: str = "") -> AsyncIterator[pb.Session]:
        """The project's sessions, the last updated first."""
        request = pb.ListSessionsRequest(directory=directory)
        return self._list(self._stub.ListSessions, request, "sessions")

    def inputs(self, session_id: str) -> AsyncIterator[pb.Input]:
        """The inputs that wait in the inbox."""
        request = pb.ListInputsRequest(session_id=session_id)
        return self._list(self._stub.ListInputs, request, "inputs")

    def events(self, session_id: str, after_seq: int = -1) -> AsyncIterator[pb.Event]:
        request = pb.ListEventsRequest(
            session_id=session_id, after_seq=after_seq, page_size=limits.PAGE_ITEMS
        )
        return self._list(self._stub.ListEvents, request, "events")

    def messages(self, session_id: str) -> AsyncIterator[pb.Message]:
        request = pb.ListMessagesRequest(session_id=session_id, page_size=limits.PAGE_ITEMS)
        return _rejoined(self._list(self._stub.ListMessages, request, "messages"))

    async def context(self, session_id: str) -> pb.GetContextResponse:
        """What the next request would hold, with all its messages, and how full the window is."""
        request = pb.GetContextRequest(session_id=session_id, page_size=limits.PAGE_ITEMS)
        context = await self._call(self._stub.GetContext, request)
        if context.next_page_token:
            request.page_token, context.next_page_token = context.next_page_token, ""
            first = context.messages.pop()
            rest = self._list(self._stub.GetContext, request, "messages")
            context.messages.extend([message async for message in _rejoined(rest, first)])
        return context

    async def content(self, session_id: str, content_hash: str) -> AsyncIterator[bytes]:
        """Stored content, such as a tool's full output, in pieces."""
        request = pb.ReadContentRequest(session_id=session_id, hash=content_hash)
        while True:
            piece = await self._call(self._stub.ReadContent, request)
            yield piece.data
            request.offset += len(piece.data)
            if request.offset >= piece.size_bytes:
                return

    async def explain(self, session_id: str, turn: int = 0) -> bytes:
        """The body of the session's nth model request, from 1; by default, of the last."""
        return (await self.explanation(session_id, turn)).data

    async def explanation(self, session_id: str, turn: int = 0) -> pb.ExplainTurnResponse:
        """The same body as `data`, with its turn and whether it is known to be `exact`."""
        request, body = pb.ExplainTurnRequest(session_id=session_id, turn=turn), bytearray()
        started_id = ""
        while True:
            piece = await self._call(self._stub.ExplainTurn, request)
            if (started_id := started_id or piece.started.id) != piece.started.id:
                raise session_not_found(session_id)  # Its id has passed to another session.
            body += piece.data
            request.turn, request.offset = piece.turn, len(body)
            if len(body) >= piece.size_bytes:
                piece.data = bytes(body)
                return piece

    async def _submit(self, request: pb.SubmitToolResultRequest) -> pb.Session:
        return (await self._call(self._stub.SubmitToolResult, request)).session

    def _take_call(self, session_id: str, call: pb.PendingCall) -> bool:
        if ours := self._answerer.can_answer(call):
            self._answerer.begin(session_id, call)
        return ours

    async def _result_of(self, receipt: pb.PromptResponse) -> pb.ToolResult:
        session_id = receipt.session.id
        async with aclosing(self.follow(receipt.session, receipt.seq)) as updates:
            async for update in updates:
                if update.event.tool_ended.call_id == receipt.input_id:
                    return update.event.tool_ended.result
        # Left in the inbox, it would run at a time that nobody expects.
        session = await self.cancel_input(session_id, receipt.input_id)
        why = session.error.message or f"the session is {status_name(session.status)}"
        raise TenureError(session.error.reason or pb.ERROR_REASON_SESSION_BUSY, f"not run: {why}")

    def _open_watch(self, requests: AsyncIterator[pb.WatchRequest]) -> Any:
        self._channel.find_again()
        return self._stub.Watch(requests, metadata=self._credentials)


async def _rejoined(
    messages: AsyncIterator[pb.Message], held: pb.Message | None = None
) -> AsyncIterator[pb.Message]:
    """Puts together the messages that were too large for one page."""
    async for message in messages:
        if held and held.seq == message.seq:
            held.assistant.parts.extend(message.assistant.parts)
            continue
        if held:
            yield held
        held = message
    if held:
        yield held
