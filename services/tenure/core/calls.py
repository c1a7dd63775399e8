"""Which of a turn's open tool calls start, ask or fail next."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from tenure import v1 as pb
from tenure.core import limits, notes
from tenure.core.history import History


@dataclass(frozen=True, slots=True)
class Intent:
    """What a call would do, as its tool reads the arguments."""

    subject: str = ""
    read_only: bool = False
    needs_consent: bool = False
    file: str | None = None  # Calls on one file keep their order.
    refusal: str = ""  # Why it cannot run at all.


def call_failed(call: pb.ToolCall, error: str) -> pb.Event:
    return pb.Event(tool_ended=pb.ToolEnded(call_id=call.id, result=pb.ToolResult(error=error)))


def schedule(
    history: History, running: Collection[str], intent_of: Callable[[pb.ToolCall], Intent]
) -> tuple[list[pb.Event], list[pb.ToolCall]]:
    """The events to commit, and the calls to start once they are committed."""
    events: list[pb.Event] = []
    starting: list[pb.ToolCall] = []
    taken_files: set[str] = set()
    for call in history.open_calls.values():
        if len(running) + len(starting) >= limits.PARALLEL_CALLS:
            break
        intent = intent_of(call)
        in_line = intent.file in taken_files
        if intent.file:
            taken_files.add(intent.file)
        if call.id in running:
            continue

        consent = history.consents.get(call.id)
        if consent and consent.answer is None:
            continue
        if intent.refusal:
            events.append(call_failed(call, intent.refusal))
        elif consent and consent.answer and not consent.answer.approved:
            events.append(call_failed(call, f"{notes.DENIED} {consent.answer.reason}".rstrip()))
        # Consent holds for what the person saw: if a link has moved since, ask again.
        elif _must_ask(history, intent) and not (consent and consent.subject == intent.subject):
            approval = pb.Approval(id=call.id, tool=call.name, subject=intent.subject)
            events.append(pb.Event(approval_requested=pb.ApprovalRequested(approval=approval)))
        elif not in_line:
            starting.append(call)
            if not intent.read_only:
                events.append(pb.Event(tool_started=pb.ToolStarted(call_id=call.id)))
    return events, starting


def _must_ask(history: History, intent: Intent) -> bool:
    return intent.needs_consent and not history.auto_approve
