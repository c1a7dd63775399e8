"""`SessionService` for Python. Every call is safe to repeat, and is repeated while it must be."""

import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, Self, TypeVar

import grpc
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tenure import v1 as pb
from tenure.client.endpoint import find_endpoint
from tenure.client.retries import Patience
from tenure.client.watch import watch
from tenure.concurrency import Background
from tenure.core import limits
from tenure.core.errors import TenureError
from tenure.core.ids import new_id
from tenure.core.summary import ACTIVE
from tenure.follows import FollowStream
from tenure.rpc import Metadata, bearer, decode_error, open_channel
from tenure.v1.session_service_pb2_grpc import SessionServiceStub

Request = TypeVar("Request")
Response = TypeVar("Response")

CALL_TIMEOUT_S = 30
_propagator = TraceContextTextMapPropagator()


class Client:
    """Without an address, uses `TENURE_ADDRESS` and `TENURE_TOKEN`, or else the local stack.

    While the service is unavailable, a call or a watch tries again for `patience_s`. Any failure
    is a `TenureError`.
    """

    def __init__(
        self, address: str | None = None, token: str | None = None, *, patience_s: float = 30
    ) -> None:
        endpoint = find_endpoint(address, token)
        self.patience_s = patience_s
        self._address, self._credentials = endpoint.address, bearer(endpoint.token)
        self._channel = open_channel(endpoint.address)
        self._stub = SessionServiceStub(self._channel)
        self._background = Background()
        self._streams: list[FollowStream] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._background.aclose()
        await self._channel.close()

    async def create_session(
        self,
        directory: str | os.PathLike[str],
        *,
        session_id: str = "",
        model: str = "",
        workspace: str = "",
        compaction: pb.CompactionSettings | None = None,
    ) -> pb.Session:
        request = pb.CreateSessionRequest(
            session_id=session_id or new_id("ses"),
            directory=os.path.abspath(directory),
            model=model,
            workspace=workspace,
            compaction=compaction,
        )
        return (await self._call(self._stub.CreateSession, request)).session

    async def get_session(self, session_id: str) -> pb.Session:
        request = pb.GetSessionRequest(session_id=session_id)
        return (await self._call(self._stub.GetSession, request)).session

    async def delete_session(self, session_id: str) -> None:
        patience = Patience(self.patience_s)
        try:
            request = pb.DeleteSessionRequest(session_id=session_id)
            await self._call(self._stub.DeleteSession, request, patience)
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
    ) -> pb.PromptResponse:
        """Commit an input and return.

        `auto_approve` allows what would ask. A `pinned` input is in every request, word for word.
        """
        limits.check_prompt(text)  # Past 4 MiB, gRPC would refuse it with a less helpful error.
        request = pb.PromptRequest(
            session_id=session_id,
            text=text,
            input_id=input_id or new_id("in"),
            delivery=pb.DELIVERY_QUEUE if queue else pb.DELIVERY_STEER,
            resume=resume,
            auto_approve=auto_approve,
            pinned=pinned,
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
    ) -> AsyncGenerator[pb.Update]:
        """Prompt, and give what follows until the session is no longer busy."""
        receipt = await self.prompt(
            session_id,
            text,
            input_id=input_id,
            queue=queue,
            auto_approve=auto_approve,
            pinned=pinned,
        )
        async with aclosing(self.follow(receipt.session, receipt.seq)) as updates:
            async for update in updates:
                yield update

    async def follow(
        self, session: pb.Session, after_seq: int | None = None
    ) -> AsyncGenerator[pb.Update]:
        """Give updates until `session` is idle, waiting, interrupted or failed.

        They begin after `after_seq`, or after the last event that `session` includes.
        """
        seq = session.last_seq if after_seq is None else after_seq
        status = session.status
        # A prompt that came during an interrupt is served after it.
        passes_interrupt = session.interrupt_requested and session.wake_pending
        if seq >= session.last_seq and status not in ACTIVE:
            return
        async with aclosing(self.watch(session.id, seq)) as updates:
            async for update in updates:
                yield update
                if not update.HasField("event") or (event := update.event).seq < session.last_seq:
                    continue
                passes_interrupt &= not event.HasField("interrupt_requested")
                if event.HasField("status_changed"):
                    status = event.status_changed.status
                    if status == pb.STATUS_INTERRUPTED and passes_interrupt:
                        status, passes_interrupt = pb.STATUS_BUSY, False
                if status not in ACTIVE:
                    return

    def watch(self, session_id: str, after_seq: int = -1) -> AsyncGenerator[pb.Update]:
        """Replay the events after `after_seq`, then follow the session for as long as you read.

        Each character of an answer comes once as a delta. All watches share one stream.
        """
        stream = next((s for s in self._streams if len(s) < limits.FOLLOWS_PER_STREAM // 2), None)
        if stream is None:
            stream = FollowStream(self._open_watch, self._address, self._background)
            self._streams.append(stream)
        return watch(stream, session_id, after_seq, Patience(self.patience_s))

    async def wait(self, session_id: str) -> pb.Session:
        """Return the session once it is idle, waiting, interrupted or failed."""
        while (session := await self.get_session(session_id)).status in ACTIVE:
            async for _ in self.follow(session):
                pass
        return session

    async def resume(self, session_id: str) -> pb.Session:
        request = pb.ResumeRequest(session_id=session_id)
        return (await self._call(self._stub.Resume, request)).session

    async def interrupt(self, session_id: str) -> pb.Session:
        request = pb.InterruptRequest(session_id=session_id)
        return (await self._call(self._stub.Interrupt, request)).session

    async def approve(self, session_id: str, approval_id: str) -> pb.Session:
        request = pb.ReplyApprovalRequest(
            session_id=session_id, approval_id=approval_id, approved=True
        )
        return (await self._call(self._stub.ReplyApproval, request)).session

    async def deny(self, session_id: str, approval_id: str, reason: str = "") -> pb.Session:
        request = pb.ReplyApprovalRequest(
            session_id=session_id, approval_id=approval_id, reason=reason
        )
        return (await self._call(self._stub.ReplyApproval, request)).session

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

    async def _list(self, method: Any, request: Any, field: str) -> AsyncIterator[Any]:
        while True:
            page = await self._call(method, request)
            for item in getattr(page, field):
                yield item
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def _call(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[Request, Response]",
        request: Request,
        patience: Patience | None = None,
    ) -> Response:
        patience = patience or Patience(self.patience_s)
        while True:
            try:
                return await method(request, metadata=self._metadata(), timeout=CALL_TIMEOUT_S)
            except grpc.aio.AioRpcError as error:
                await patience.pause_or_raise(decode_error(error, self._address))

    def _open_watch(self, requests: AsyncIterator[pb.WatchRequest]) -> Any:
        return self._stub.Watch(requests, metadata=self._credentials)

    def _metadata(self) -> Metadata:
        trace_context: dict[str, str] = {}
        _propagator.inject(trace_context)
        return (*self._credentials, *trace_context.items())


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
