"""The two ends of a move: giving a session up, and taking it on."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from tenure import v1 as pb
from tenure.concurrency import Background
from tenure.core import moves
from tenure.core.errors import TenureError, bad_request, session_moved
from tenure.core.formats import FORMAT, check_format
from tenure.core.summary import birth_of
from tenure.faults import fault_point
from tenure.store.commit import Commit
from tenure.store.incarnations import requested_birth
from tenure.store.log import Log
from tenure.store.sessions import Head
from tenure.store.validating import LogValidators

POLL_S = 0.02

Welcome = Callable[[pb.WelcomeRequest], Awaitable[pb.WelcomeResponse]]


class Custody:
    def __init__(
        self,
        log: Log,
        validators: LogValidators,
        workspace: str,
        welcome: Welcome,
        background: Background,
    ) -> None:
        self._log, self._validators, self._workspace = log, validators, workspace
        self._welcome, self._background = welcome, background

    async def hand_over(self, project: str, request: pb.HandOverRequest) -> pb.Session:
        """If an execution holds the session, that writes the move, when its turn ends."""
        session_id, workspace, copy_id = request.session_id, request.workspace, request.copy_id
        found = await self._log.sessions.head(
            session_id, project, requested_birth(request.create_time)
        )
        birth = birth_of(found.session)

        async def decide(head: Head) -> Commit | None:
            session = head.session
            if session.copy:
                return None
            if workspace == session.workspace:
                raise bad_request(f"both deployments have a workspace named {workspace}")
            check_format(session_id, session.format, request.format, f"the workspace {workspace}")
            if await self._log.sessions.is_awaited(session):
                message = (
                    f"session {session_id} is a subagent, and cannot move while "
                    f"its parent {session.parent.session_id} waits for it"
                )
                raise TenureError(pb.ERROR_REASON_SESSION_BUSY, message)
            if session.children:
                message = f"session {session_id} cannot move while a subagent is at work"
                raise TenureError(pb.ERROR_REASON_SESSION_BUSY, message)
            if not head.lease:
                return Commit(session, [moves.moved(workspace, copy_id)], phase=pb.PHASE_SAFE)
            if session.move_to:
                return None
            return Commit(session, [moves.move_requested(workspace, copy_id)])

        try:
            while True:
                head, after = await self._log.amend(
                    session_id, project, decide, of_copies=True, birth=birth
                )
                if (session := after or head.session).copy:
                    break
                fault_point("after_move_request")
                await asyncio.sleep(POLL_S)
        except asyncio.CancelledError:
            self._background.spawn(self._withdraw(session_id, birth, workspace))
            raise
        if session.workspace != workspace:
            raise session_moved(session)
        return session

    async def adopt(
        self, project: str, request: pb.AdoptRequest, *, force: bool = False
    ) -> pb.Session:
        async def decide(head: Head) -> Commit | None:
            session = head.session
            if not session.copy:
                return None
            check_format(session.id, session.format, FORMAT, f"the workspace {self._workspace}")
            welcome = await self._welcome(moves.welcome_request(session, request.directory))
            # An earlier release may have stored the copy, unchecked.
            await self._validators.check(session, session.last_seq, "")
            if request.validate_only:
                return None
            history = await self._log.fold(session)
            obstacle = moves.obstacle_to_adoption(session, history.last_event, self._workspace)
            if obstacle and not force:
                raise obstacle
            events = moves.arrival(session, history, welcome, self._workspace if obstacle else "")
            return Commit(session, events, phase=pb.PHASE_SAFE)

        head, after = await self._log.amend(request.session_id, project, decide, of_copies=True)
        if after:
            fault_point("after_adoption")
        return after or head.session

    async def _withdraw(self, session_id: str, birth: int, workspace: str) -> None:
        async def decide(head: Head) -> Commit | None:
            asked = head.session.move_to == workspace
            return Commit(head.session, [moves.move_requested("")]) if asked else None

        with suppress(TenureError):
            await self._log.amend(session_id, None, decide, birth=birth)
