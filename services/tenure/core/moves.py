"""Who owns a log, which events a copy of it takes, and what a move adds to it."""

import re
from collections.abc import Sequence

from tenure import v1 as pb
from tenure.core import commands, notes
from tenure.core.calls import call_failed
from tenure.core.errors import TenureError, bad_request, session_moved
from tenure.core.family import unpark
from tenure.core.history import History
from tenure.core.ids import NAME, new_id
from tenure.core.summary import STOPPED, birth_of
from tenure.core.validation import LAST_SECOND

EVENT_ID = re.compile(r"[0-9a-f]{32}")


def is_forced(event: pb.Event) -> bool:
    return event.session_moved.forced


def is_from_elsewhere(session: pb.Session, workspace: str) -> bool:
    """True of every copy, but for a session that a forced move has just stopped here."""
    return session.copy and not (session.workspace == workspace and session.move_to)


def check_batch(events: Sequence[pb.Event]) -> None:
    if not events:
        raise TenureError(pb.ERROR_REASON_EMPTY_BATCH, "there are no events")
    session_id, first = events[0].session_id, events[0].seq
    if not NAME.fullmatch(session_id) or not 0 <= first < 2**62:
        raise undecodable(events[0], "has no valid session id and seq")
    for seq, event in enumerate(events, first):
        if event.session_id != session_id:
            message = f"the events are of {session_id} and of {event.session_id[:128]!r}"
            raise TenureError(pb.ERROR_REASON_MIXED_BATCH, message)
        if event.seq != seq:
            raise gap(session_id, seq, event.seq)
        if not EVENT_ID.fullmatch(event.id) or not 0 < event.time.seconds < LAST_SECOND:
            raise undecodable(event, "has no valid id and time")
        if event.HasField("session_created") != (seq == 0):
            raise undecodable(event, "is out of place: event 0, and no other, creates the session")
        event.time.nanos -= event.time.nanos % 1000  # As Postgres will keep it.


def check_owner(session: pb.Session, events: Sequence[pb.Event], request: pb.ReplayRequest) -> None:
    """`events` are those that are new here. A relay without an owner is this side's own doing."""
    holder = session.workspace
    if session.last_seq >= 0 and not session.copy and not is_forced(events[0]):
        raise _wrong_owner(events[0], f"{holder}, and runs here")
    if request.relayed:
        entitled = {"", holder, session.copied_from, *(e.session_moved.workspace for e in events)}
        if session.last_seq >= 0 and request.owner not in entitled:
            raise _wrong_owner(events[0], f"{holder}, not to {request.owner}")
        return
    for event in events:
        taker = event.session_created.workspace or event.session_forked.workspace
        holder = event.session_moved.workspace if is_forced(event) else taker or holder
        if holder != request.owner:
            raise _wrong_owner(event, f"{holder}, not to {request.owner[:128]!r}")
        holder = event.session_moved.workspace or holder


def obstacle_to_adoption(copy: pb.Session, last: pb.Event, workspace: str) -> TenureError | None:
    """Why the copy, whose log ends with `last`, may run in this workspace only by force.

    A hand-over names the one copy that it is for. The old owner's log ends with it for good, so
    without that name, every new copy of that log would take it as leave to run.
    """
    move = last.session_moved
    if move.workspace != workspace or move.forced:
        return session_moved(copy)
    if move.copy_id in (0, birth_of(copy)):
        return None
    message = (
        f"session {copy.id} was handed to another copy than this one, which may have run it since "
        "or passed it on; steal it from where it is now or, if it is gone, with --force"
    )
    return TenureError(pb.ERROR_REASON_SESSION_MOVED, message)


def arrival(
    session: pb.Session, history: History, welcome: pb.WelcomeResponse, seized_by: str = ""
) -> list[pb.Event]:
    """What makes a copy run here. With `seized_by`, its owner has not handed it over."""
    if session.status not in pb.Status.values():
        message = f"session {session.id} has a status that only a later release knows"
        raise TenureError(pb.ERROR_REASON_UNDECODABLE, message)
    events = [moved(seized_by, forced=True)] if seized_by else []
    granted = welcome.granted
    events += settling_in(granted)
    # The user gave these commands for other files, and a revert has nothing to put back here.
    events += [commands.cancel(each) for each in history.inbox.values() if each.HasField("call")]
    for call in history.open_calls.values():
        # A client carries out what it is handed, unasked. So a call stays with it only if the rules
        # here would have handed it on too.
        not_allowed = call.id in history.delegated and call.id not in welcome.allowed_call_ids
        # A lost owner, or its client, may have run any call after the last event that reached us.
        if seized_by or not_allowed:
            events.append(call_failed(call, notes.OUTCOME_UNKNOWN))
    text = f"{notes.SEIZED} " * bool(seized_by and session.status not in STOPPED)
    text += notes.MOVED * bool(history.messages and granted.directory != session.directory)
    if text:
        events.append(note(text.strip()))
    return events + unpark(session)


def note(text: str) -> pb.Event:
    """Tells the model something."""
    return pb.Event(synthetic_added=pb.SyntheticAdded(message_id=new_id("msg"), text=text))


def change_directory(session: pb.Session, directory: str) -> list[pb.Event]:
    """The session arrives in the new directory as if from elsewhere, leaving all consent behind."""
    if directory == session.directory:
        return []
    if session.HasField("parent"):  # An arrival would free it of the rules of those above it.
        raise bad_request(f"session {session.id} began as a subagent, and keeps its directory")
    if session.status not in STOPPED or session.children or session.move_to:
        message = f"session {session.id} is at work; interrupt it before you change its directory"
        raise TenureError(pb.ERROR_REASON_SESSION_BUSY, message)
    told = f"The user has changed the working directory from {session.directory} to {directory}."
    return [*settling_in(settings_of(session, directory)), note(told)]


def settling_in(granted: pb.SessionArrived) -> list[pb.Event]:
    return [pb.Event(session_arrived=granted), pb.Event(context_reset=pb.ContextReset())]


def welcome_request(session: pb.Session, directory: str) -> pb.WelcomeRequest:
    with_clients = [call for call in session.pending_calls if not call.child_id]
    return pb.WelcomeRequest(wanted=settings_of(session, directory), client_calls=with_clients)


def settings_of(session: pb.Session, directory: str = "") -> pb.SessionArrived:
    return pb.SessionArrived(
        directory=directory or session.directory, model=session.model, agent=session.agent
    )


def moved(workspace: str, copy_id: int = 0, *, forced: bool = False) -> pb.Event:
    move = pb.SessionMoved(workspace=workspace, copy_id=copy_id, forced=forced)
    return pb.Event(session_moved=move)


def move_requested(workspace: str, copy_id: int = 0) -> pb.Event:
    return pb.Event(move_requested=pb.MoveRequested(workspace=workspace, copy_id=copy_id))


def gap(session_id: str, expected: int, given: int) -> TenureError:
    message = f"session {session_id} expects event {expected}, not {given}"
    return TenureError(pb.ERROR_REASON_SEQUENCE_GAP, message)


def diverged(session_id: str, seq: int) -> TenureError:
    message = f"session {session_id} has another event {seq} here"
    return TenureError(pb.ERROR_REASON_LOG_DIVERGED, message)


def undecodable(event: pb.Event, problem: str) -> TenureError:
    return TenureError(pb.ERROR_REASON_UNDECODABLE, f"event {event.seq} {problem}")


def _wrong_owner(event: pb.Event, owner: str) -> TenureError:
    message = f"at event {event.seq}, session {event.session_id} belongs to workspace {owner}"
    return TenureError(pb.ERROR_REASON_WRONG_OWNER, message)
