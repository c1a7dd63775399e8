"""Which of a turn's open tool calls start, ask, fail or are handed on next."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from tenure import v1 as pb
from tenure.core import limits, notes, usage
from tenure.core.history import History, grant_of
from tenure.core.ids import new_id

NO_LIMIT = pb.SessionBudget()
BUDGET_SPENT = "The session's budget is spent, so no subagent was started."
TOO_LONG_TO_APPROVE = "This call needs approval, and is over 1 MiB: too long to show to the user."


class Performer(Enum):
    RUNNER = auto()
    CLIENT = auto()
    CHILD = auto()


@dataclass(frozen=True, slots=True)
class Intent:
    """What a call would do, as its tool reads the arguments."""

    subject: str = ""
    read_only: bool = False
    needs_consent: bool = False
    file: str | None = None  # Calls on one file keep their order.
    refusal: str = ""  # Why it cannot run at all.
    # Approving with `always` covers the whole tool, because its arguments differ on every call.
    whole_tool: bool = False
    performer: Performer = Performer.RUNNER
    has_diff: bool = False  # The runner adds one to its approval.


@dataclass(slots=True)
class Situation:
    """What an execution knows that the log does not."""

    running: Collection[str]  # The ids of the answer, the calls or the compaction in flight.
    intent_of: Callable[[pb.ToolCall, bool], Intent]  # The flag: it is the user's own call.
    max_steps: int
    now_ms: int
    uncommitted: Sequence[pb.Event] = ()
    recovery_input_id: str = ""
    draining: bool = False
    attached: bool = True


def call_failed(call: pb.ToolCall, error: str) -> pb.Event:
    return pb.Event(tool_ended=pb.ToolEnded(call_id=call.id, result=pb.ToolResult(error=error)))


def schedule(
    session: pb.Session, history: History, situation: Situation
) -> tuple[list[pb.Event], list[pb.ToolCall]]:
    """The events to commit, and the calls to start once they are committed."""
    events: list[pb.Event] = []
    starting: list[pb.ToolCall] = []
    taken_files: set[str] = set()
    children, diffs = len(session.children), 0
    share = _share(session, history, situation)
    for call in history.open_calls.values():
        if len(situation.running) + len(starting) >= limits.PARALLEL_CALLS:
            break
        intent = situation.intent_of(call, call.id == history.errand)
        in_line = intent.file in taken_files
        if intent.file:
            taken_files.add(intent.file)
        if call.id in situation.running or call.id in history.delegated:
            continue

        if (obstacle := _obstacle(call, intent, history)) is not None:
            if intent.has_diff and any(event.HasField("approval_requested") for event in obstacle):
                if in_line:  # Its diff depends on what the calls before it do to the file.
                    continue
                if (diffs := diffs + 1) > limits.PARALLEL_CALLS:  # The next commit has the rest.
                    break
            events += obstacle
        elif intent.performer is Performer.CLIENT:
            events.append(_delegated(call, None))
        elif intent.performer is Performer.CHILD:
            if share is None:
                if not session.children:  # Otherwise they may yet leave some of the budget.
                    events.append(call_failed(call, BUDGET_SPENT))
            elif children < limits.PARALLEL_CHILDREN and not session.move_to:
                children += 1
                events.append(_delegated(call, _child(call, history, share)))
        elif not in_line:
            starting.append(call)
            if not intent.read_only:
                events.append(pb.Event(tool_started=pb.ToolStarted(call_id=call.id)))
    return events, starting


def _obstacle(call: pb.ToolCall, intent: Intent, history: History) -> list[pb.Event] | None:
    """None if the call may go ahead. Otherwise, what is to be recorded of why not."""
    consent = history.consents.get(call.id)
    if intent.refusal:
        return [call_failed(call, intent.refusal)]
    if consent and consent.answer and not consent.answer.approved:
        return [call_failed(call, f"{notes.DENIED} {consent.answer.reason}".rstrip())]
    if not (consent or (intent.needs_consent and not history.auto_approve)):
        return None
    approval = pb.Approval(
        id=call.id, tool=call.name, subject=intent.subject, whole_tool=intent.whole_tool
    )
    if grant_of(approval) in history.grants:
        return None
    if consent and consent.answer is None:
        return []
    if history.auto_approve or not intent.needs_consent:
        return None
    if consent and _is_as_asked(consent.asked, approval, intent):
        return None
    if approval.ByteSize() > limits.APPROVAL_BYTES:
        return [call_failed(call, TOO_LONG_TO_APPROVE)]
    return [pb.Event(approval_requested=pb.ApprovalRequested(approval=approval))]


def _is_as_asked(asked: pb.Approval, now: pb.Approval, intent: Intent) -> bool:
    """Consent holds for what the person saw: if a link has moved since, ask again.

    The diff is compared later, just before the file is written.
    """
    same = (asked.tool, asked.subject, asked.whole_tool) == (now.tool, now.subject, now.whole_tool)
    return same and asked.HasField("diff") == intent.has_diff


def approved_diff(history: History, call: pb.ToolCall) -> str:
    """The hash of the diff that a person saw and approved. Empty if there was none."""
    consent = history.consents.get(call.id)
    return consent.asked.diff.hash if consent and consent.answer else ""


def _share(session: pb.Session, history: History, situation: Situation) -> pb.SessionBudget | None:
    """The budget of each subagent that starts now. None if there is nothing to give."""
    if not session.HasField("budget"):
        return NO_LIMIT
    waiting = [call for call in history.open_calls.values() if call.id not in history.delegated]
    tasks = sum(call.name == "task" for call in waiting)
    return usage.share_of(session, situation.uncommitted, max(tasks, 1))


def _child(call: pb.ToolCall, history: History, budget: pb.SessionBudget) -> pb.Child:
    return pb.Child(
        session_id=new_id("ses"),
        call_id=call.id,
        auto_approve=history.auto_approve,
        traceparent=history.last_input.traceparent,
        model=history.last_answer.assistant.model,
        budget=None if budget == NO_LIMIT else budget,
    )


def _delegated(call: pb.ToolCall, child: pb.Child | None) -> pb.Event:
    pending = pb.PendingCall(
        id=call.id,
        tool=call.name,
        arguments=call.arguments or "{}",
        child_id=child.session_id if child else "",
    )
    return pb.Event(tool_delegated=pb.ToolDelegated(call=pending, child=child))
