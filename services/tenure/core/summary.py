"""The small fold of a log: a session's settings, status, open approvals and inbox size.

It is stored with each commit that changes it, so that a call can act without reading the log.
"""

from collections.abc import Iterable

from tenure import v1 as pb
from tenure.core.text import one_line

ACTIVE = frozenset({pb.STATUS_BUSY, pb.STATUS_RETRYING})
STOPPED = frozenset({pb.STATUS_IDLE, pb.STATUS_INTERRUPTED, pb.STATUS_FAILED})
TITLE_WIDTH = 80


def status_name(status: pb.Status.ValueType) -> str:
    return pb.Status.Name(status).removeprefix("STATUS_").lower()


def status_event(
    status: pb.Status.ValueType, error: pb.Failure | None = None, retry: pb.Retry | None = None
) -> pb.Event:
    return pb.Event(status_changed=pb.StatusChanged(status=status, error=error, retry=retry))


def summarize(before: pb.Session, events: Iterable[pb.Event]) -> pb.Session:
    session = pb.Session()
    session.CopyFrom(before)
    for seq, event in enumerate(events, before.last_seq + 1):
        _apply(session, event, seq)
    return session


def _apply(session: pb.Session, event: pb.Event, seq: int) -> None:
    match event.WhichOneof("body"):
        case "session_created":
            created = event.session_created
            session.project, session.workspace = created.project, created.workspace
            session.directory, session.model = created.directory, created.model
            session.compaction.CopyFrom(created.compaction)
            session.status = pb.STATUS_IDLE
        case "status_changed":
            _change_status(session, event.status_changed)
        case "input_admitted":
            _admit(session, event.input_admitted)
        case "input_promoted":
            session.inbox_size -= 1
        case "turn_started":
            session.wake_pending = False
        case "resume_requested":
            session.wake_pending, session.only_compacting = True, False
        case "interrupt_requested":
            session.interrupt_requested, session.wake_pending = True, False
        case "approval_requested":
            session.approvals.append(event.approval_requested.approval)
        case "approval_answered":
            _close_approval(session, event.approval_answered.approval_id)
        case "tool_ended":
            _close_approval(session, event.tool_ended.call_id)
        case "model_switched":
            session.model = event.model_switched.model
        case "compaction_requested":
            session.compaction_requested = True
            session.only_compacting |= session.status in STOPPED
        case "compaction_ended":
            session.checkpoint_seq, session.compaction_requested = seq, False
        case "compaction_failed" if not event.compaction_failed.abandoned:
            session.compaction_requested = False


def _admit(session: pb.Session, admitted: pb.InputAdmitted) -> None:
    session.inbox_size += 1
    session.title = session.title or one_line(admitted.input.text, TITLE_WIDTH)
    if admitted.wake:
        session.wake_pending, session.only_compacting = True, False
    if admitted.input.pinned:
        session.pinned_bytes += len(admitted.input.text.encode())


def _change_status(session: pb.Session, change: pb.StatusChanged) -> None:
    session.ClearField("error")
    session.ClearField("retry")
    session.status = change.status
    if change.HasField("error"):
        session.error.CopyFrom(change.error)
    if change.HasField("retry"):
        session.retry.CopyFrom(change.retry)
    if change.status in STOPPED:
        session.interrupt_requested = session.compaction_requested = session.only_compacting = False
        session.ClearField("approvals")
    if change.status == pb.STATUS_FAILED:
        session.wake_pending = False


def _close_approval(session: pb.Session, approval_id: str) -> None:
    for index, approval in enumerate(session.approvals):
        if approval.id == approval_id:
            del session.approvals[index]
            return
