"""`SessionService`: checks each request and hands it on. The proto documents the calls."""

import re
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated

from pydantic import AwareDatetime, Field, TypeAdapter

from tenure import v1 as pb
from tenure.core import commands, ids, limits
from tenure.core.compaction.meter import Meter
from tenure.core.errors import TenureError, bad_request
from tenure.core.ids import check_name, new_id
from tenure.hosting.models import resolve_model
from tenure.hosting.telemetry import traceparent_of
from tenure.llm.tokens import count_tokens
from tenure.runner.control import Control
from tenure.runner.directories import resolve_directory
from tenure.runner.messages import Count, Place, cut_page, message_page
from tenure.runner.page_tokens import decode_token, encode_token
from tenure.runner.premises import Premises
from tenure.runner.watch import Sources, WatchStream
from tenure.store.journal import Log
from tenure.store.tokens import Caller

SEQ_TOKEN: TypeAdapter[int] = TypeAdapter(Count)
PLACE_TOKEN = TypeAdapter(Place)
CONTEXT_TOKEN: TypeAdapter[tuple[int, Place]] = TypeAdapter(tuple[Count, Place])
SESSION_TOKEN: TypeAdapter[tuple[datetime, str]] = TypeAdapter(
    tuple[AwareDatetime, Annotated[str, Field(pattern=f"^{ids.NAME.pattern}$")]]
)
END_OF_TIME = (datetime(9999, 1, 1, tzinfo=UTC), "")
ABSOLUTE_PATH = re.compile(r"/[^\0]{0,4095}")
SHA256 = re.compile(r"[0-9a-f]{64}")


class SessionService:
    def __init__(self, log: Log, control: Control, sources: Sources, premises: Premises) -> None:
        self._log, self._control, self._sources, self._premises = log, control, sources, premises

    async def create_session(
        self, request: pb.CreateSessionRequest, caller: Caller
    ) -> pb.CreateSessionResponse:
        session_id = check_name("session_id", request.session_id or new_id("ses"))
        created = pb.SessionCreated(
            project=caller.project,
            workspace=check_name("workspace", request.workspace or self._premises.workspace),
            directory=_check_directory(request.directory),
            model=request.model,
            compaction=request.compaction,
        )
        if min(request.compaction.buffer, request.compaction.keep_tokens) < 0:
            raise bad_request("compaction.buffer and compaction.keep_tokens must not be negative")
        if (
            created.workspace == self._premises.workspace
        ):  # Only its own runners see a workspace's files.
            created.directory = resolve_directory(created.directory, self._premises.roots)
        self._check_model(created.model, created.workspace)
        return pb.CreateSessionResponse(session=await self._control.create(session_id, created))

    async def get_session(
        self, request: pb.GetSessionRequest, caller: Caller
    ) -> pb.GetSessionResponse:
        return pb.GetSessionResponse(session=await self._find(request.session_id, caller))

    async def list_sessions(
        self, request: pb.ListSessionsRequest, caller: Caller
    ) -> pb.ListSessionsResponse:
        directory = request.directory and _check_directory(request.directory)
        before = decode_token(SESSION_TOKEN, request.page_token, END_OF_TIME)
        items = limits.page_items(request.page_size)
        page, more = await self._log.sessions.page(caller.project, directory, before, items)
        last = (page[-1].update_time.ToDatetime(UTC), page[-1].id) if more else None
        return pb.ListSessionsResponse(
            sessions=page, next_page_token=encode_token(SESSION_TOKEN, last)
        )

    async def delete_session(
        self, request: pb.DeleteSessionRequest, caller: Caller
    ) -> pb.DeleteSessionResponse:
        await self._control.delete(request.session_id, caller.project)
        return pb.DeleteSessionResponse()

    async def prompt(self, request: pb.PromptRequest, caller: Caller) -> pb.PromptResponse:
        limits.check_prompt(request.text)
        if request.delivery not in pb.Delivery.values():
            raise bad_request(f"there is no delivery {request.delivery}")
        prompt = pb.Input(
            id=check_name("input_id", request.input_id or new_id("in")),
            text=request.text,
            delivery=request.delivery or pb.DELIVERY_STEER,
            auto_approve=request.auto_approve,
            traceparent=traceparent_of(),
            pinned=request.pinned,
        )
        wake = request.resume or not request.HasField("resume")
        return await self._control.prompt(
            request.session_id, caller.project, prompt, wake=wake, pinned_room=self._pinned_room
        )

    async def list_inputs(
        self, request: pb.ListInputsRequest, caller: Caller
    ) -> pb.ListInputsResponse:
        session = await self._find(request.session_id, caller)
        after_seq = decode_token(SEQ_TOKEN, request.page_token, -1)
        items = limits.page_items(request.page_size)
        page, more = await self._log.events.inbox(session.id, after_seq, items)
        return pb.ListInputsResponse(
            inputs=[event.input_admitted.input for event in page],
            next_page_token=encode_token(SEQ_TOKEN, page[-1].seq if more else None),
        )

    async def resume(self, request: pb.ResumeRequest, caller: Caller) -> pb.ResumeResponse:
        session = await self._control.change(request.session_id, caller.project, commands.resume)
        return pb.ResumeResponse(session=session)

    async def interrupt(self, request: pb.InterruptRequest, caller: Caller) -> pb.InterruptResponse:
        session = await self._control.interrupt(request.session_id, caller.project)
        return pb.InterruptResponse(session=session)

    async def reply_approval(
        self, request: pb.ReplyApprovalRequest, caller: Caller
    ) -> pb.ReplyApprovalResponse:
        if len(request.reason.encode()) > limits.DENIAL_REASON_BYTES:
            raise bad_request("the reason is over the limit of 16 KiB")
        answer = pb.ApprovalAnswered(
            approval_id=check_name("approval_id", request.approval_id),
            approved=request.approved,
            reason=request.reason,
        )
        session = await self._control.answer(request.session_id, caller.project, answer)
        return pb.ReplyApprovalResponse(session=session)

    async def switch_model(
        self, request: pb.SwitchModelRequest, caller: Caller
    ) -> pb.SwitchModelResponse:
        def switch(session: pb.Session) -> list[pb.Event]:
            self._check_model(request.model, session.workspace)
            return commands.switch_model(session, request.model, self._pinned_room(request.model))

        session = await self._control.change(request.session_id, caller.project, switch)
        return pb.SwitchModelResponse(session=session)

    async def compact_session(
        self, request: pb.CompactSessionRequest, caller: Caller
    ) -> pb.CompactSessionResponse:
        session = await self._control.change(request.session_id, caller.project, commands.compact)
        return pb.CompactSessionResponse(session=session)

    def watch(
        self, requests: AsyncIterator[pb.WatchRequest], caller: Caller
    ) -> AsyncIterator[pb.WatchResponse]:
        return WatchStream(self._sources, caller.project).frames(requests)

    async def list_events(
        self, request: pb.ListEventsRequest, caller: Caller
    ) -> pb.ListEventsResponse:
        session = await self._find(request.session_id, caller)
        first = request.after_seq if request.HasField("after_seq") else -1
        after_seq = decode_token(SEQ_TOKEN, request.page_token, first)
        page = await self._log.events.page(
            session.id, after_seq, limits.page_items(request.page_size)
        )
        more = page and page[-1].seq < session.last_seq
        return pb.ListEventsResponse(
            events=page, next_page_token=encode_token(SEQ_TOKEN, page[-1].seq if more else None)
        )

    async def list_messages(
        self, request: pb.ListMessagesRequest, caller: Caller
    ) -> pb.ListMessagesResponse:
        session = await self._find(request.session_id, caller)
        start = decode_token(PLACE_TOKEN, request.page_token, Place())
        page, rest = await message_page(
            self._log.events, session, start, limits.page_items(request.page_size)
        )
        return pb.ListMessagesResponse(
            messages=page, next_page_token=encode_token(PLACE_TOKEN, rest)
        )

    async def get_context(
        self, request: pb.GetContextRequest, caller: Caller
    ) -> pb.GetContextResponse:
        session = await self._find(request.session_id, caller)
        first = (session.checkpoint_seq, Place(session.last_seq))
        session.checkpoint_seq, start = decode_token(CONTEXT_TOKEN, request.page_token, first)
        session.last_seq = start.seq
        history = await self._log.fold(session)
        response = pb.GetContextResponse()
        if not request.page_token:
            response.baseline = history.epoch.baseline if history.epoch else ""
            with suppress(TenureError):  # With no model, there is no window to measure by.
                setup = self._premises.agent_of(session).setup(session, history)
                budget, meter = setup.counted_budget(), Meter(count_tokens)
                response.tokens = meter.estimate(history, setup.model.name, budget)
                response.context_tokens = budget.context
                response.threshold_tokens = budget.threshold
        page, rest = cut_page(history.messages, start, limits.page_items(request.page_size))
        response.messages.extend(page)
        response.next_page_token = encode_token(
            CONTEXT_TOKEN, rest and (session.checkpoint_seq, rest)
        )
        return response

    async def read_content(
        self, request: pb.ReadContentRequest, caller: Caller
    ) -> pb.ReadContentResponse:
        session = await self._find(request.session_id, caller)
        if not SHA256.fullmatch(request.hash) or request.offset < 0:
            raise bad_request("hash must be 64 hexadecimal digits, and offset not negative")
        found = await self._log.events.content(
            session.id, bytes.fromhex(request.hash), request.offset
        )
        if found is None:
            message = f"session {session.id} stores no content {request.hash}"
            raise TenureError(pb.ERROR_REASON_CONTENT_NOT_FOUND, message)
        return found

    async def _find(self, session_id: str, caller: Caller) -> pb.Session:
        return (await self._log.sessions.head(session_id, caller.project)).session

    def _pinned_room(self, name: str) -> int:
        with suppress(TenureError):
            model = resolve_model(self._premises.config.current(), name)
            return limits.pinned_room(model.settings.context or 0)
        return limits.PINNED_BYTES

    def _check_model(self, name: str, workspace: str) -> None:
        if len(name) > limits.MODEL_NAME_LENGTH:
            raise bad_request(f"model is over {limits.MODEL_NAME_LENGTH} characters")
        if (
            name and workspace == self._premises.workspace
        ):  # Another workspace has its own providers.
            resolve_model(self._premises.config.current(), name)


def _check_directory(directory: str) -> str:
    if not ABSOLUTE_PATH.fullmatch(directory):
        raise bad_request(f"directory must be an absolute path, not {directory[:200]!r}")
    return directory
