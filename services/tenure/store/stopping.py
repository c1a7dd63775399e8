"""Stopping sessions from outside their executions: one, or all that a family has at work here."""

from tenure import v1 as pb
from tenure.core import commands, family, plan
from tenure.core.errors import TenureError
from tenure.core.phases import Phase
from tenure.core.summary import STOPPED, birth_of, summarize
from tenure.store.commit import ChildCommit, Commit
from tenure.store.log import Decide, Log
from tenure.store.sessions import Head


async def interruption(log: Log, head: Head) -> tuple[list[pb.Event], Phase]:
    """The events that interrupt a session, if any, and the phase that their commit enters."""
    session = head.session
    events = commands.interrupt(session)
    if head.lease or session.status in STOPPED:
        return events, pb.PHASE_CANCELLING
    # Nothing runs, so there is no owner to wait for.
    leave = plan.clean_up(summarize(session, events), await log.fold(session))
    return events + leave.events, leave.phase


async def leave_family(log: Log, session: pb.Session) -> None:
    """For a session that is about to be taken by force, while its family stays behind.

    Its subagents are interrupted, and a parent that waits for it is told that it is lost. This
    comes before the session becomes a copy, as nothing tends the family of a copy. If the session
    changes meanwhile, the commit that makes it a copy is refused, and this is to be done again.
    """

    async def tell(head: Head) -> Commit | None:
        parent = head.session
        if entry := family.awaited_as(parent, session):
            return Commit(parent, family.losing(parent, entry, session.usage))
        return None

    await _stop_below(log, session)
    if parent_id := session.parent.session_id:
        await _amend_if_here(log, parent_id, session.project, tell)


async def _stop_below(log: Log, parent: pb.Session) -> None:
    async def stop(head: Head) -> Commit | None:
        events, phase = await interruption(log, head)
        return Commit(head.session, events, phase=phase) if events else None

    for entry in parent.children:
        if await log.sessions.find(entry.session_id) is None:
            # Made idle, it cannot be started by a runner that has yet to get to it.
            unawaited = pb.Child(session_id=entry.session_id)
            idle = ChildCommit(entry.session_id, family.begin(parent, unawaited), parent)
            await log.appender.append(idle)
        found = await log.sessions.find(entry.session_id)
        if found and family.is_child(child := found.session, parent):
            stopped = await _amend_if_here(log, child.id, child.project, stop, birth_of(child))
            if not child.copy:
                await _stop_below(log, stopped or child)


async def _amend_if_here(
    log: Log, session_id: str, project: str, decide: Decide, birth: int = 0
) -> pb.Session | None:
    """Does nothing to a session that has been deleted or has moved."""
    try:
        return (await log.amend(session_id, project, decide, birth=birth))[1]
    except TenureError as error:
        if error.reason in (pb.ERROR_REASON_SESSION_NOT_FOUND, pb.ERROR_REASON_SESSION_MOVED):
            return None
        raise
