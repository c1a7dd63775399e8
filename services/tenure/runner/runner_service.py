"""`RunnerService`: what runners ask of each other. The proto documents the calls."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from tenure import v1 as pb
from tenure.core import commands
from tenure.core.errors import TenureError
from tenure.core.ids import check_name
from tenure.core.permissions import Permissions, Verdict
from tenure.core.summary import ACTIVE
from tenure.runner.agent import lineage_of
from tenure.runner.control import Control
from tenure.runner.executions import Executions
from tenure.runner.premises import Premises
from tenure.runner.watch import Sources, WatchStream
from tenure.store.tokens import Caller


class RunnerService:
    def __init__(
        self,
        owner_id: str,
        executions: Executions,
        control: Control,
        premises: Premises,
        sources: Sources,
    ) -> None:
        self._owner_id, self._executions = owner_id, executions
        self._control, self._premises, self._sources = control, premises, sources

    async def run(self, request: pb.RunRequest, _: Caller) -> pb.RunResponse:
        def start(session: pb.Session) -> list[pb.Event]:
            return commands.resume(session) if request.force or session.inbox_size else []

        if request.execution_id:
            session = await self._run_under_lease(request)
        else:
            session = await self._control.change(request.session_id, None, start)
        if request.background or session is None:
            return pb.RunResponse()
        if session.status in ACTIVE:
            session = await self._sources.sessions.until(
                session, lambda now: now.status not in ACTIVE
            )
            if session.status == pb.STATUS_FAILED:
                raise TenureError.of(session.error)
        return pb.RunResponse(session=session)

    async def _run_under_lease(self, request: pb.RunRequest) -> pb.Session | None:
        lost = TenureError(pb.ERROR_REASON_LEASE_LOST, "this runner does not hold that lease")
        if request.owner_id != self._owner_id:
            raise lost
        session = None
        if not request.background:
            head = await self._sources.sessions.head(request.session_id)
            if not head.lease or head.lease.execution_id != request.execution_id:
                raise lost
            session = head.session
        self._executions.take(
            pb.Lease(
                session_id=request.session_id,
                execution_id=check_name("execution_id", request.execution_id),
                owner_id=request.owner_id,
                recovery_input_id=request.recovery_input_id
                and check_name("recovery_input_id", request.recovery_input_id),
            )
        )
        return session

    async def relay(
        self, requests: AsyncIterator[pb.RelayRequest], _: Caller
    ) -> AsyncIterator[pb.RelayResponse]:
        unwrapped = (wrapped.request async for wrapped in requests)
        async with aclosing(WatchStream(self._sources, None).frames(unwrapped)) as frames:
            async for frame in frames:
                yield pb.RelayResponse(frame=frame)

    async def welcome(self, request: pb.WelcomeRequest, _: Caller) -> pb.WelcomeResponse:
        premises = self._premises
        granted = premises.welcome(request.wanted)
        rules = lineage_of(premises.config.current(), pb.Session(agent=granted.agent))
        judge = Permissions(granted.directory, premises.home, lineage=rules).judge
        allowed = [
            call.id
            for call in request.client_calls
            if judge(call.tool, call.arguments, Verdict.ALLOW) is Verdict.ALLOW
        ]
        return pb.WelcomeResponse(granted=granted, allowed_call_ids=allowed)
