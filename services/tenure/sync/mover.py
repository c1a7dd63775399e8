"""Moves a session from one side to the other. A steal and a push differ only in which is which.

The source's last event gives the log away, and the target runs it only once it has that event. So
the two never both run, and wherever a move is cut short, making it again carries it on.
"""

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from copy import copy

from tenure import v1 as pb
from tenure.concurrency import Bell
from tenure.core.errors import TenureError, session_moved, session_not_found
from tenure.core.formats import FIRST_FORMAT, check_format
from tenure.core.moves import diverged
from tenure.faults import fault_point
from tenure.rpc import is_transient
from tenure.sync.sides import OUT_OF_STEP, Here, Side, absorb

REPORT_EVERY_S = 0.5
COPY_ATTEMPTS = 4
CUT_SHORT = "it is unknown whether the session has moved, or runs at all: run the move again"


class Move:
    def __init__(self, session_id: str, directory: str) -> None:
        self._id = session_id
        self._adoption = pb.AdoptRequest(session_id=session_id, directory=directory)
        self._progress = pb.MoveProgress(stage=pb.MOVE_STAGE_COPYING)
        self._changed = Bell()
        self._hand_over_asked = False

    async def reports(
        self, work: Coroutine[None, None, pb.Session]
    ) -> AsyncGenerator[pb.MoveProgress]:
        moving = asyncio.create_task(work)
        moving.add_done_callback(self._changed.ring)
        try:
            while not moving.done():
                yield copy(self._progress)
                await self._changed.wait(REPORT_EVERY_S)
        finally:
            moving.cancel()
            await asyncio.wait([moving])
        error = moving.exception()
        if self._hand_over_asked and isinstance(error, TenureError) and is_transient(error):
            raise TenureError(error.reason, f"{error}; {CUT_SHORT}")
        self._progress.session.CopyFrom(moving.result())
        self._progress.stage = pb.MOVE_STAGE_DONE
        yield self._progress

    async def steal(self, peer: Side | None, here: Here, *, force: bool) -> pb.Session:
        try:
            theirs = await peer.locate(self._id) if peer else pb.LocateResponse()
        except TenureError as error:
            ours = (await here.locate(self._id)).session
            # The peer is not needed for a session that it has already handed over.
            if not (
                is_transient(error) and ours.id and (force or ours.workspace == here.workspace)
            ):
                raise
        else:
            if peer and (theirs.HasField("session") or not force):
                ours = (await here.locate(self._id)).session
                if ours.split_seq and not ours.copy:
                    await here.tell_of_splits(ours, peer)
                if landed := await self._bring(peer, here):
                    return landed
                force &= theirs.session.copy  # A peer that runs the session has handed it over.
        return await here.custody.adopt(here.project, self._adoption, force=force)

    async def push(self, here: Here, peer: Side) -> pb.Session:
        return await self._bring(here, peer) or await peer.adopt(self._adoption)

    async def _bring(self, source: Side, target: Side) -> pb.Session | None:
        """Do all but the adoption. Returns the session if the target runs it already."""
        leaving, there = (await source.locate(self._id)).session, await target.locate(self._id)
        workspace, landed = there.workspace, there.session
        if landed.id and not landed.copy:
            # Another move may have brought it over between those two looks.
            leaving = (await source.locate(self._id)).session
            if leaving.id and not leaving.copy and await self._still_runs(target, landed):
                message = f"both deployments run a session {self._id!r} of their own"
                raise TenureError(pb.ERROR_REASON_SESSION_EXISTS, message)
            return landed
        if not leaving.id:
            raise session_not_found(self._id)
        if leaving.copy and leaving.workspace != workspace:
            raise session_moved(leaving)
        check_format(self._id, leaving.format, there.format, f"the workspace {workspace}")

        # Most of the log goes while the session runs, and it stops only for a target that is fit.
        await self._copy(source, target)
        trial = copy(self._adoption)
        trial.validate_only = True
        await target.adopt(trial)
        fault_point("before_hand_over")
        there = await target.locate(self._id)
        if not there.HasField("session"):
            raise session_not_found(self._id)
        self._enter(pb.MOVE_STAGE_WAITING)
        self._hand_over_asked = True
        await source.hand_over(
            pb.HandOverRequest(
                session_id=self._id,
                create_time=leaving.create_time,
                workspace=workspace,
                copy_id=there.copy_id,
                format=there.format,
            )
        )
        fault_point("after_hand_over")
        self._enter(pb.MOVE_STAGE_COPYING)
        await self._copy(source, target)
        fault_point("before_adoption")
        return None

    async def _still_runs(self, side: Side, seen: pb.Session) -> bool:
        """Whether the side has had the session all the while since it was seen there."""
        now = (await side.locate(self._id)).session
        return not now.copy and now.arrival_seq == seen.arrival_seq

    async def _copy(self, source: Side, target: Side) -> None:
        """Begin again from what the target holds, if that has changed under the copying."""
        for _ in range(COPY_ATTEMPTS - 1):
            try:
                return await self._copy_once(source, target)
            except TenureError as error:
                if error.reason not in OUT_OF_STEP:
                    raise
        return await self._copy_once(source, target)

    async def _copy_once(self, source: Side, target: Side) -> None:
        there = await target.locate(self._id)
        held, leaving = there.session, (await source.locate(self._id)).session
        # From the last event that both have, so that another log with this id is noticed.
        known = {self._id: min(held.last_seq, leaving.last_seq) - 1} if held.id else {}
        # No copy is longer than the log that its owner runs. It may well be longer than another
        # copy: a second move may have got in since this one began.
        runs_there = not (leaving.copy or leaving.split_seq)
        if held.copy and held.last_seq > leaving.last_seq and runs_there:
            raise _with_advice(diverged(self._id, leaving.last_seq + 1), there)
        request = pb.HistoryRequest(
            session_ids=[self._id], known=known, format=there.format or FIRST_FORMAT
        )
        async with aclosing(source.history(request)) as frames:
            async for frame in frames:
                for problem in frame.problems:
                    raise TenureError.of(problem.error)
                for outcome in await absorb(target, frame):
                    if isinstance(outcome, TenureError):
                        raise _with_advice(outcome, there)
                    if outcome.fork_id:  # The target's log has gone back.
                        await self._copy(source, target)
                        return
                self._progress.events_copied += sum(len(batch.events) for batch in frame.batches)
                self._progress.bytes_copied += frame.ByteSize()
                self._progress.events_left = frame.events_behind

    def _enter(self, stage: pb.MoveStage.ValueType) -> None:
        self._progress.stage = stage
        self._changed.ring()


def _with_advice(error: TenureError, target: pb.LocateResponse) -> TenureError:
    if error.reason != pb.ERROR_REASON_LOG_DIVERGED or not target.session.copy:
        return error
    advice = (
        f"the copy in the workspace {target.workspace} is of another log, as when an id is deleted "
        f"and used again; delete that copy with `tenure rm {target.session.id}`, after a "
        "`tenure fork` if you need it, and move the session again"
    )
    return TenureError(error.reason, f"{error}: {advice}")
