"""The calls of `SessionService` that change something. The proto documents them."""

import asyncio
import json
import math
from collections.abc import Callable
from functools import partial

from tenure import v1 as pb
from tenure.core import commands, limits
from tenure.core.errors import TenureError, bad_request, id_taken
from tenure.core.ids import check_name, new_id
from tenure.core.moves import change_directory, settings_of
from tenure.core.summary import birth_of, summarize
from tenure.core.text import shorten
from tenure.hosting.models import resolve_agent, resolve_model
from tenure.hosting.telemetry import traceparent_of
from tenure.runner.attachments import take_attachments
from tenure.runner.control import Control
from tenure.runner.directories import check_directory, resolve_directory
from tenure.runner.premises import Premises
from tenure.runner.tools.offer import check_client_tools
from tenure.runner.tools.shell import MAX_TIMEOUT_S
from tenure.store.forking import fork
from tenure.store.incarnations import requested_birth
from tenure.store.log import Log
from tenure.store.tokens import Caller


class SessionService:
    def __init__(self, log: Log, control: Control, premises: Premises) -> None:
        self._log, self._control, self._premises = log, control, premises

    async def create_session(
        self, request: pb.CreateSessionRequest, caller: Caller
    ) -> pb.CreateSessionResponse:
        session_id = check_name("session_id", request.session_id or new_id("ses"))
        if min(request.compaction.buffer, request.compaction.keep_tokens) < 0:
            raise bad_request("compaction.buffer and compaction.keep_tokens must not be negative")
        budget, client_tools = _settings(request)
        created = pb.SessionCreated(
            project=caller.project,
            workspace=check_name("workspace", request.workspace or self._premises.workspace),
            directory=check_directory(request.directory),
            model=request.model,
            compaction=request.compaction,
            agent=request.agent,
            budget=budget,
            client_tools=client_tools,
        )
        self._check_choice(created)
        created.directory = self._resolved(created.directory, created.workspace)
        session = await self._control.create(session_id, [pb.Event(session_created=created)])
        if session is None:
            taken = await self._log.sessions.find(session_id)
            if not taken or taken.session.project != caller.project:
                raise id_taken(session_id)
            first = await self._log.events.page(taken.session, -1, items=1)
            if not (first and first[0].session_created == created):
                message = f"there is already a session {session_id!r}, with other settings"
                raise TenureError(pb.ERROR_REASON_SESSION_EXISTS, message)
            session = taken.session
        return pb.CreateSessionResponse(session=session)

    async def update_session(
        self, request: pb.UpdateSessionRequest, caller: Caller
    ) -> pb.UpdateSessionResponse:
        budget, client_tools = _settings(request)
        directory = request.directory and check_directory(request.directory)

        def update(session: pb.Session) -> list[pb.Event]:
            updated = pb.SessionUpdated(budget=budget, client_tools=client_tools)
            events = [pb.Event(session_updated=updated)] if updated.ListFields() else []
            if directory:
                events += change_directory(session, self._resolved(directory, session.workspace))
            return events

        session = await self._control.change(request.session_id, caller.project, update)
        return pb.UpdateSessionResponse(session=session)

    async def fork_session(
        self, request: pb.ForkSessionRequest, caller: Caller
    ) -> pb.ForkSessionResponse:
        fork_id = check_name("fork_id", request.fork_id or new_id("ses"))
        source = await self._find(request.session_id, caller)
        workspace, arrival = source.workspace, settings_of(source, request.directory)
        if source.copy:
            workspace, arrival = self._premises.workspace, self._premises.welcome(arrival)
        elif request.directory:
            raise bad_request("only a fork of a copy takes a directory")
        session = await fork(self._log, source, request.message_id, fork_id, workspace, arrival)
        if birth_of(session) < birth_of(source):  # It is no repeat of this call.
            message = f"there is already a session {fork_id!r}, forked from an earlier {source.id}"
            raise TenureError(pb.ERROR_REASON_SESSION_EXISTS, message)
        return pb.ForkSessionResponse(session=session)

    async def delete_session(
        self, request: pb.DeleteSessionRequest, caller: Caller
    ) -> pb.DeleteSessionResponse:
        birth = requested_birth(request.create_time)
        await self._control.delete(request.session_id, caller.project, birth)
        return pb.DeleteSessionResponse()

    async def prompt(self, request: pb.PromptRequest, caller: Caller) -> pb.PromptResponse:
        limits.check_prompt(request.text)
        if request.delivery not in pb.Delivery.values():
            raise bad_request(f"there is no delivery {request.delivery}")
        if len(request.agents) > limits.MENTIONED_AGENTS:
            raise bad_request(f"a prompt mentions at most {limits.MENTIONED_AGENTS} agents")
        prompt = pb.Input(
            id=check_name("input_id", request.input_id or new_id("in")),
            text=request.text,
            delivery=request.delivery or pb.DELIVERY_STEER,
            auto_approve=request.auto_approve,
            traceparent=traceparent_of(),
            pinned=request.pinned,
            agents=[check_name("agents", name) for name in request.agents],
        )
        contents: list[bytes] = []
        if request.attachments:
            await self._find(request.session_id, caller)
            allowed = self._premises.config.current().attachments
            files, contents = await take_attachments(request.attachments, allowed)
            prompt.files.extend(files)
        return await self._control.admit(
            request.session_id,
            caller.project,
            prompt,
            wake=request.resume or not request.HasField("resume"),
            contents=contents,
            pinned_room=self._pinned_room,
        )

    async def cancel_input(
        self, request: pb.CancelInputRequest, caller: Caller
    ) -> pb.CancelInputResponse:
        input_id = check_name("input_id", request.input_id)
        session = await self._control.cancel(request.session_id, caller.project, input_id)
        return pb.CancelInputResponse(session=session)

    async def shell(self, request: pb.ShellRequest, caller: Caller) -> pb.ShellResponse:
        if not request.command.strip() or len(request.command.encode()) > limits.COMMAND_BYTES:
            raise bad_request("command must not be blank, or over 64 KiB")
        if not 0 <= request.timeout_s <= MAX_TIMEOUT_S:
            raise bad_request(f"timeout_s must be from 0 to {MAX_TIMEOUT_S}")
        arguments = {"command": request.command, "timeout_s": request.timeout_s or None}
        errand = _errand(request.input_id, request.command, "bash", arguments)
        receipt = await self._control.admit(request.session_id, caller.project, errand)
        return pb.ShellResponse(receipt=receipt)

    async def revert_files(
        self, request: pb.RevertFilesRequest, caller: Caller
    ) -> pb.RevertFilesResponse:
        message_id = request.message_id and check_name("message_id", request.message_id)
        arguments = {"message_id": message_id, "force": request.force}
        errand = _errand(request.input_id, "tenure revert", "revert", arguments)
        receipt = await self._control.admit(request.session_id, caller.project, errand)
        return pb.RevertFilesResponse(receipt=receipt)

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
            always=request.always and request.approved,
        )
        session = await self._control.answer(request.session_id, caller.project, answer)
        return pb.ReplyApprovalResponse(session=session)

    async def submit_tool_result(
        self, request: pb.SubmitToolResultRequest, caller: Caller
    ) -> pb.SubmitToolResultResponse:
        call_id = check_name("call_id", request.call_id)
        limits.check_result(request.output)
        session = await self._find(request.session_id, caller)
        allowed = self._premises.config.current().attachments
        files, contents = await take_attachments(request.attachments, allowed)
        shown_bytes = self._premises.output_bytes(session)
        result, whole = await asyncio.to_thread(shorten, request.output, shown_bytes)
        result.error = request.error[: limits.TOOL_ERROR_CHARACTERS]
        result.files.extend(files)
        ended = pb.ToolEnded(call_id=call_id, result=result)
        contents += [whole] if whole else []
        session = await self._control.submit(session.id, caller.project, ended, contents)
        return pb.SubmitToolResultResponse(session=session)

    async def switch_agent(
        self, request: pb.SwitchAgentRequest, caller: Caller
    ) -> pb.SwitchAgentResponse:
        events = partial(commands.switch_agent, agent=request.agent)
        return pb.SwitchAgentResponse(
            session=await self._switch(request.session_id, caller, events)
        )

    async def switch_model(
        self, request: pb.SwitchModelRequest, caller: Caller
    ) -> pb.SwitchModelResponse:
        events = partial(commands.switch_model, model=request.model)
        return pb.SwitchModelResponse(
            session=await self._switch(request.session_id, caller, events)
        )

    async def compact_session(
        self, request: pb.CompactSessionRequest, caller: Caller
    ) -> pb.CompactSessionResponse:
        session = await self._control.change(request.session_id, caller.project, commands.compact)
        return pb.CompactSessionResponse(session=session)

    async def _switch(
        self, session_id: str, caller: Caller, decide: Callable[[pb.Session], list[pb.Event]]
    ) -> pb.Session:
        def checked(session: pb.Session) -> list[pb.Event]:
            after = summarize(session, events := decide(session))
            # Only what changes is checked: the rest may be why the user is switching.
            chosen = pb.SessionCreated(workspace=session.workspace)
            chosen.model = after.model if after.model != session.model else ""
            chosen.agent = after.agent if after.agent != session.agent else ""
            self._check_choice(chosen)
            if events:
                commands.check_pinned(after.pinned_bytes, self._pinned_room(after))
            return events

        return await self._control.change(session_id, caller.project, checked)

    async def _find(self, session_id: str, caller: Caller) -> pb.Session:
        return (await self._log.sessions.head(session_id, caller.project)).session

    def _pinned_room(self, session: pb.Session) -> int:
        return limits.pinned_room(self._premises.window_of(session))

    def _resolved(self, directory: str, workspace: str) -> str:
        """A directory of another workspace is taken as given: this runner does not see it."""
        if workspace != self._premises.workspace:
            return directory
        return resolve_directory(directory, self._premises.roots)

    def _check_choice(self, chosen: pb.SessionCreated) -> None:
        """Of a model and an agent. Another workspace has its own config."""
        if len(chosen.model) > limits.MODEL_NAME_LENGTH:
            raise bad_request(f"model is over {limits.MODEL_NAME_LENGTH} characters")
        check_name("agent", chosen.agent or "default")
        if chosen.workspace == self._premises.workspace:
            config = self._premises.config.current()
            resolve_agent(config, chosen.agent)
            if chosen.model:
                resolve_model(config, chosen.model)


def _settings(
    request: pb.CreateSessionRequest | pb.UpdateSessionRequest,
) -> tuple[pb.SessionBudget | None, pb.ClientTools | None]:
    if request.budget.tokens < 0 or not 0 <= request.budget.cost_usd < math.inf:
        raise bad_request("a budget must be finite, and not negative")
    check_client_tools(request.client_tools)
    return (
        request.budget if request.HasField("budget") else None,
        request.client_tools if request.HasField("client_tools") else None,
    )


def _errand(input_id: str, shown: str, tool: str, arguments: object) -> pb.Input:
    input_id = check_name("input_id", input_id or new_id("in"))
    return pb.Input(
        id=input_id,
        text=shown,
        delivery=pb.DELIVERY_STEER,
        traceparent=traceparent_of(),
        call=pb.ToolCall(id=input_id, name=tool, arguments=json.dumps(arguments)),
    )
