"""What each call of a client adds to the log, given the session as it stands."""

from collections.abc import Iterable
from operator import attrgetter

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.errors import TenureError
from tenure.core.family import unpark
from tenure.core.ids import new_id
from tenure.core.summary import STOPPED, status_event


def admit(session: pb.Session, prompt: pb.Input, *, wake: bool, pinned_room: int) -> list[pb.Event]:
    if session.inbox_size >= limits.INBOX_INPUTS:
        raise TenureError(
            pb.ERROR_REASON_INBOX_FULL,
            f"the inbox of {session.id} is full: it holds {limits.INBOX_INPUTS} inputs",
        )
    if prompt.call.name == "revert" and session.status not in STOPPED:
        message = f"session {session.id} is at work; interrupt it before you revert its files"
        raise TenureError(pb.ERROR_REASON_SESSION_BUSY, message)
    if prompt.pinned:
        check_pinned(session.pinned_bytes + len(prompt.text.encode()), pinned_room)
    admitted = pb.Event(input_admitted=pb.InputAdmitted(input=prompt, wake=wake))
    if wake and session.status in STOPPED:
        return [admitted, status_event(pb.STATUS_BUSY)]
    return [admitted]


def same_content(first: pb.Input, repeat: pb.Input) -> bool:
    def content(given: pb.Input) -> object:
        files = [(file.name, file.uri or file.content.hash) for file in given.files]
        return attrgetter("text", "delivery", "auto_approve", "pinned", "call")(given), files

    return content(first) == content(repeat) and list(first.agents) == list(repeat.agents)


def cancel(waiting: pb.Input) -> pb.Event:
    pinned_bytes = len(waiting.text.encode()) if waiting.pinned else 0
    cancelled = pb.InputCancelled(input_id=waiting.id, pinned_bytes=pinned_bytes)
    return pb.Event(input_cancelled=cancelled)


def resume(session: pb.Session) -> list[pb.Event]:
    requested = pb.Event(resume_requested=pb.ResumeRequested())
    if session.status in STOPPED:
        return [requested, status_event(pb.STATUS_BUSY)]
    # Asked of a session that is about to stop, it takes effect instead.
    return [requested] if session.interrupt_requested or session.only_errands else []


def compact(session: pb.Session) -> list[pb.Event]:
    if session.compaction_requested:
        return []
    requested = pb.Event(compaction_requested=pb.CompactionRequested())
    return [requested, status_event(pb.STATUS_BUSY)] if session.status in STOPPED else [requested]


def interrupt(session: pb.Session) -> list[pb.Event]:
    if session.status in STOPPED or (session.interrupt_requested and not session.wake_pending):
        return []
    return [pb.Event(interrupt_requested=pb.InterruptRequested())]


def check_repeated_answer(
    session: pb.Session, answer: pb.ApprovalAnswered, newest_first: Iterable[pb.Event]
) -> None:
    earlier = (event.approval_answered for event in newest_first)
    given = next((each for each in earlier if each.approval_id == answer.approval_id), None)
    if given is None or given.approved != answer.approved:
        message = f"session {session.id} has no open approval {answer.approval_id!r}"
        raise TenureError(pb.ERROR_REASON_APPROVAL_NOT_OPEN, message)


def check_repeated_result(
    session: pb.Session, ended: pb.ToolEnded, earlier: Iterable[pb.Event]
) -> None:
    if all(event.tool_ended != ended for event in earlier):
        message = f"session {session.id} waits for no result of a call {ended.call_id!r}"
        raise TenureError(pb.ERROR_REASON_CALL_NOT_PENDING, message)


def switch_agent(session: pb.Session, agent: str) -> list[pb.Event]:
    if agent == session.agent:
        return []
    switched = pb.AgentSwitched(message_id=new_id("msg"), agent=agent)
    return [pb.Event(agent_switched=switched), *unpark(session)]  # Its rules may forbid a call.


def switch_model(session: pb.Session, model: str) -> list[pb.Event]:
    if model == session.model:
        return []
    return [pb.Event(model_switched=pb.ModelSwitched(message_id=new_id("msg"), model=model))]


def check_pinned(size: int, room: int) -> None:
    if size > room:
        message = f"the session's pinned inputs would have {size} bytes; this model allows {room}"
        raise TenureError(pb.ERROR_REASON_TOO_MUCH_PINNED, message)
