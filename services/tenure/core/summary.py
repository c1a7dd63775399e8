"""The small fold of a log: a session's settings, status, open approvals and inbox size.

It is stored with each commit that changes it, so that a call can act without reading the log.
"""

from collections.abc import Iterable, MutableSequence
from typing import Any

from tenure import v1 as pb
from tenure.core.text import one_line

ACTIVE = frozenset({pb.STATUS_BUSY, pb.STATUS_RETRYING})
STOPPED = frozenset({pb.STATUS_IDLE, pb.STATUS_INTERRUPTED, pb.STATUS_FAILED})
TITLE_WIDTH = 80


def status_name(status: pb.Status.ValueType) -> str:
    known = status in ACTIVE or status in STOPPED or status == pb.STATUS_WAITING
    # A copy may have one of a later release.
    return pb.Status.Name(status).removeprefix("STATUS_").lower() if known else "other"


def status_event(
    status: pb.Status.ValueType, error: pb.Failure | None = None, retry: pb.Retry | None = None
) -> pb.Event:
    return pb.Event(status_changed=pb.StatusChanged(status=status, error=error, retry=retry))


def park_event(session: pb.Session) -> pb.Event:
    """A session that waits only for its subagents is still busy, as far as its user can tell."""
    asks = session.approvals or any(not call.child_id for call in session.pending_calls)
    status = pb.STATUS_WAITING if asks else pb.STATUS_BUSY
    return pb.Event(status_changed=pb.StatusChanged(status=status, parked=True))


def birth_of(session: pb.Session) -> int:
    """Tells a session from a deleted one that had the same id, maybe in another project."""
    return session.create_time.ToMicroseconds()


def owes_work(session: pb.Session) -> bool:
    return session.status in ACTIVE and not (session.parked or session.copy)


def summarize(before: pb.Session, events: Iterable[pb.Event]) -> pb.Session:
    session = pb.Session()
    session.CopyFrom(before)
    for seq, event in enumerate(events, before.last_seq + 1):
        _apply(session, event, seq)
    return session


def _apply(session: pb.Session, event: pb.Event, seq: int) -> None:
    match event.WhichOneof("body"):
        case "session_created":
            _create(session, event.session_created)
        case "session_updated":
            _update(session, event.session_updated, seq)
        case "session_forked":
            session.forked_from, session.wake_pending = event.session_forked.source_id, False
            session.workspace = event.session_forked.workspace
            _plan_move(session, pb.MoveRequested())
            session.copy, session.split_seq = False, 0
            session.ClearField("children")
            session.parent.ClearField("session_id")  # The permissions of those above still hold.
        case "move_requested":
            _plan_move(session, event.move_requested)
        case "session_moved":
            session.workspace, session.copy = event.session_moved.workspace, True
            _plan_move(session, pb.MoveRequested())
            session.split_seq = seq if event.session_moved.forced else session.split_seq
        case "session_arrived":
            _arrive(session, event.session_arrived, seq)
        case "status_changed":
            _change_status(session, event.status_changed)
        case "input_admitted":
            _admit(session, event.input_admitted)
        case "input_promoted":
            session.inbox_size -= 1
        case "input_cancelled":
            session.inbox_size -= 1
            session.pinned_bytes -= event.input_cancelled.pinned_bytes
            session.wake_pending &= session.inbox_size > 0
        case "turn_started":
            session.wake_pending = False
        case "resume_requested":
            session.wake_pending, session.only_errands = True, False
        case "interrupt_requested":
            session.interrupt_requested, session.wake_pending = True, False
        case "approval_requested":
            _remove(session.approvals, "id", event.approval_requested.approval.id)
            session.approvals.append(event.approval_requested.approval)
        case "approval_answered":
            _remove(session.approvals, "id", event.approval_answered.approval_id)
        case "tool_started":
            _remove(session.approvals, "id", event.tool_started.call_id)
        case "tool_delegated":
            delegated = event.tool_delegated
            _remove(session.approvals, "id", delegated.call.id)
            session.pending_calls.append(delegated.call)
            if delegated.HasField("child"):
                session.children.append(delegated.child)
        case "tool_ended":
            _remove(session.approvals, "id", event.tool_ended.call_id)
            _remove(session.pending_calls, "id", event.tool_ended.call_id)
        case "child_changed":
            news = event.child_changed
            _remove(session.approvals, "child_id", news.session_id)
            session.approvals.extend(news.approvals)
            if news.ended:
                _remove(session.children, "session_id", news.session_id)
        case "agent_switched":
            session.agent = event.agent_switched.agent
        case "model_switched":
            session.model = event.model_switched.model
        case "compaction_requested":
            session.compaction_requested = True
            session.only_errands |= session.status in STOPPED
        case "compaction_ended":
            session.checkpoint_seq, session.compaction_requested = seq, False
        case "compaction_failed" if not event.compaction_failed.abandoned:
            session.compaction_requested = False


def _create(session: pb.Session, created: pb.SessionCreated) -> None:
    session.project = session.project or created.project  # Elsewhere, it may go by another name.
    session.workspace, session.directory = created.workspace, created.directory
    session.model, session.agent = created.model, created.agent
    session.compaction.CopyFrom(created.compaction)
    session.status = pb.STATUS_IDLE
    if created.HasField("parent"):
        session.parent.CopyFrom(created.parent)
    _update(session, created, 0)


def _update(session: pb.Session, given: pb.SessionCreated | pb.SessionUpdated, seq: int) -> None:
    if given.HasField("budget"):
        session.budget.CopyFrom(given.budget)
    if given.HasField("client_tools"):
        session.client_tools[:] = [tool.name for tool in given.client_tools.tools]
        session.client_tools_seq = seq


def _plan_move(session: pb.Session, request: pb.MoveRequested) -> None:
    session.move_to, session.move_to_copy_id = request.workspace, request.copy_id


def _arrive(session: pb.Session, arrived: pb.SessionArrived, seq: int) -> None:
    session.directory, session.model, session.agent = (
        arrived.directory,
        arrived.model,
        arrived.agent,
    )
    session.copy, session.arrival_seq = False, seq
    session.ClearField("copied_from")
    session.ClearField("approvals")  # A runner here asks anew.
    session.ClearField("children")  # Its kin stay behind.
    session.ClearField("parent")


def _admit(session: pb.Session, admitted: pb.InputAdmitted) -> None:
    session.inbox_size += 1
    session.traceparent = admitted.input.traceparent
    session.title = session.title or one_line(admitted.input.text, TITLE_WIDTH)
    if admitted.input.HasField("call"):
        session.only_errands |= session.status in STOPPED
    elif admitted.wake:
        session.wake_pending, session.only_errands = True, False
    if admitted.input.pinned:
        session.pinned_bytes += len(admitted.input.text.encode())


def _change_status(session: pb.Session, change: pb.StatusChanged) -> None:
    session.ClearField("error")
    session.ClearField("retry")
    session.status, session.parked = change.status, change.parked
    if change.HasField("error"):
        session.error.CopyFrom(change.error)
    if change.HasField("retry"):
        session.retry.CopyFrom(change.retry)
    if change.status in STOPPED:
        session.interrupt_requested = session.compaction_requested = session.only_errands = False
        session.ClearField("approvals")
        session.ClearField("pending_calls")
    if change.status == pb.STATUS_FAILED:
        session.wake_pending = False


def _remove(items: MutableSequence[Any], field: str, value: str) -> None:
    for index in reversed(range(len(items))):
        if getattr(items[index], field) == value:
            del items[index]
