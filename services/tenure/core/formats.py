"""Which releases can run a log.

A release skips the events and fields that it does not know, so it would misread a later release's
log, and drop what it had not understood at the next checkpoint. So logs have a numbered format, and
each session records the oldest one that a process must know to run or change it. That number rises
when a runner of a later format is granted the session, or when an event needs it. It never falls.
"""

from collections.abc import Sequence
from copy import copy

from google.protobuf.message import Message

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.core.ids import new_id

FIRST_FORMAT = 1  # Release 0.1.0's, which is meant where a peer names none.
FORMAT = 2
TOO_NEW = "needs a later release of Tenure than this process has; use one that is upgraded"

# The format before this one: the highest number in each message and enum that events are made of.
# fmt: off
PREVIOUS = dict(  # noqa: C408
    AgentSwitched=2, AgentSwitchedMessage=1, AnswerEnded=9, Approval=5, ApprovalAnswered=4,
    ApprovalRequested=1, AssistantMessage=5, Carry=11, Child=6, ChildChanged=4, ClientTools=1,
    CompactionEnded=4, CompactionFailed=4, CompactionMessage=5, CompactionReason=2,
    CompactionRequested=0, CompactionSettings=4, CompactionStarted=2, Content=2, ContextReset=0,
    ContextStarted=1, ContextUpdated=3, Delivery=2, Epoch=3, ErrorReason=40, Event=36, Failure=2,
    File=4, FileChange=4, Finish=8, Input=9, InputAdmitted=2, InputCancelled=2, InputPromoted=1,
    InterruptRequested=0, Message=11, ModelSwitched=2, ModelSwitchedMessage=1, MoveRequested=1,
    Parent=3, Part=5, PendingCall=4, ResumeRequested=0, Retry=2, Rule=3, SessionArrived=3,
    SessionBudget=2, SessionCreated=9, SessionForked=3, SessionMoved=2, SessionUpdated=2,
    ShellMessage=2, Status=6, StatusChanged=4, SummaryPrepared=1, SyntheticAdded=2,
    SyntheticMessage=1, SystemMessage=1, ToolCall=6, ToolDefinition=3, ToolDelegated=2, ToolEnded=4,
    ToolResult=4, ToolStarted=1, ToolState=4, TurnStarted=5, Usage=6, UserMessage=4,
)
# fmt: on


def format_of(events: Sequence[pb.Event]) -> int:
    """The format that these events need, going by the fields that this release knows."""
    return FORMAT if any(map(_is_beyond_previous, events)) else FORMAT - 1


def from_later_release(events: Sequence[pb.Event]) -> bool:
    """Whether they have fields that this release does not know."""
    for event in events:
        known = copy(event)
        known.DiscardUnknownFields()
        if known.ByteSize() != event.ByteSize():
            return True
    return False


def check_may_receive(events: Sequence[pb.Event], known: int, who: str) -> None:
    """An earlier release is sent nothing that it does not know: 0.1.0 would run it regardless."""
    if known < FORMAT:
        needed = FORMAT + 1 if from_later_release(events) else format_of(events)
        check_format(events[0].session_id, needed, known, who)


def check_format(session_id: str, needed: int, known: int, who: str) -> None:
    """`known` is the newest format that `who` knows, or 0 if it has not said."""
    if needed > (known := known or FIRST_FORMAT):
        message = (
            f"session {session_id} needs a later release of Tenure than {who} has: its log has "
            f"format {needed}, and {who} knows format {known}"
        )
        # Not a reason of its own: release 0.1.0 cannot pass on one that it does not know.
        raise TenureError(pb.ERROR_REASON_UNDECODABLE, message)


def new_runner_id() -> str:
    """It ends with the runner's format, which the database reads from it.

    An ownership service of an earlier release records a runner's id, but no field that is new.
    """
    return f"{new_id('runner')}_v{FORMAT}"


def _is_beyond_previous(message: Message) -> bool:
    highest = PREVIOUS.get(message.DESCRIPTOR.name)
    if highest is None:  # A timestamp. A message that is new is in a field that is new.
        return False
    for field, value in message.ListFields():
        values = value if field.is_repeated else [value]
        if (
            field.number > highest
            or (field.enum_type and max(values) > PREVIOUS[field.enum_type.name])
            or any(isinstance(each, Message) and _is_beyond_previous(each) for each in values)
        ):
            return True
    return False
