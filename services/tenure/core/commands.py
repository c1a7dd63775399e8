"""What each call of a client adds to the log, given the session as it stands."""

from operator import attrgetter

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.errors import TenureError
from tenure.core.ids import new_id
from tenure.core.summary import ACTIVE, STOPPED, status_event


def admit(session: pb.Session, prompt: pb.Input, *, wake: bool, pinned_room: int) -> list[pb.Event]:
    if session.inbox_size >= limits.INBOX_INPUTS:
        raise TenureError(
            pb.ERROR_REASON_INBOX_FULL,
            f"the inbox of {session.id} is full: it holds {limits.INBOX_INPUTS} inputs",
        )
    if prompt.pinned:
        _check_pinned(session.pinned_bytes + len(prompt.text.encode()), pinned_room)
    admitted = pb.Event(input_admitted=pb.InputAdmitted(input=prompt, wake=wake))
    if wake and session.status in STOPPED:
        return [admitted, status_event(pb.STATUS_BUSY)]
    return [admitted]


def same_content(first: pb.Input, repeat: pb.Input) -> bool:
    fields = attrgetter("text", "delivery", "auto_approve", "pinned")
    return fields(first) == fields(repeat)


def resume(session: pb.Session) -> list[pb.Event]:
    requested = pb.Event(resume_requested=pb.ResumeRequested())
    if session.status in STOPPED:
        return [requested, status_event(pb.STATUS_BUSY)]
    # Asked of a session that is about to stop, it takes effect instead.
    return [requested] if session.interrupt_requested or session.only_compacting else []


def compact(session: pb.Session) -> list[pb.Event]:
    if session.compaction_requested:
        return []
    requested = pb.Event(compaction_requested=pb.CompactionRequested())
    return [requested, status_event(pb.STATUS_BUSY)] if session.status in STOPPED else [requested]


def interrupt(session: pb.Session) -> list[pb.Event]:
    if session.status in STOPPED or (session.interrupt_requested and not session.wake_pending):
        return []
    return [pb.Event(interrupt_requested=pb.InterruptRequested())]


def answer_approval(session: pb.Session, answer: pb.ApprovalAnswered) -> list[pb.Event]:
    if not any(approval.id == answer.approval_id for approval in session.approvals):
        raise TenureError(
            pb.ERROR_REASON_APPROVAL_NOT_OPEN,
            f"session {session.id} has no open approval {answer.approval_id!r}",
        )
    answered = pb.Event(approval_answered=answer)
    return [answered] if session.status in ACTIVE else [answered, status_event(pb.STATUS_BUSY)]


def switch_model(session: pb.Session, model: str, pinned_room: int) -> list[pb.Event]:
    if model == session.model:
        return []
    _check_pinned(session.pinned_bytes, pinned_room)
    return [pb.Event(model_switched=pb.ModelSwitched(message_id=new_id("msg"), model=model))]


def _check_pinned(size: int, room: int) -> None:
    if size > room:
        message = f"the session's pinned inputs would have {size} bytes; this model allows {room}"
        raise TenureError(pb.ERROR_REASON_TOO_MUCH_PINNED, message)
