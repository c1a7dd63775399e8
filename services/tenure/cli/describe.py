"""Events, calls and statuses in a line each."""

import json
from contextlib import suppress
from datetime import UTC
from typing import Any

from tenure import v1 as pb
from tenure.core.summary import status_name
from tenure.core.text import one_line, well_formed

WIDTH = 100


def arguments_of(call: pb.ToolCall) -> dict[str, str]:
    with suppress(ValueError, AttributeError, RecursionError):
        return {key: well_formed(str(value)) for key, value in json.loads(call.arguments).items()}
    return {}


def describe_call(call: pb.ToolCall) -> str:
    arguments = arguments_of(call)
    main = [
        arguments[key]
        for key in ("command", "pattern", "path", "agent", "prompt")
        if key in arguments
    ]
    return one_line(f"{call.name} {' '.join(main) or call.arguments}", WIDTH)


def describe_status(state: pb.Session | pb.StatusChanged) -> str:
    text = status_name(state.status)
    if state.HasField("retry"):
        due = state.retry.next_time.ToDatetime(UTC).astimezone()
        text += f" (attempt {state.retry.attempt} at {due:%H:%M:%S})"
    return f"{text}: {state.error.message}" if state.HasField("error") else text


def describe_tokens(usage: pb.Usage) -> str:
    return f"{usage.input_tokens} in ({usage.cache_read_tokens} cached), {usage.output_tokens} out"


def describe_cost(usage: pb.Usage) -> str:
    known = usage.cost_usd or not usage.input_tokens
    return f"${usage.cost_usd:.4f}" if known else "no known price"


def describe_event(event: pb.Event) -> str:
    match event.WhichOneof("body"):
        case "session_created":
            return event.session_created.directory
        case "status_changed":
            return describe_status(event.status_changed)
        case "input_admitted":
            admitted = event.input_admitted.input
            return f"{admitted.id} {one_line(admitted.text, WIDTH)}"
        case "input_promoted":
            return event.input_promoted.input_id
        case "turn_started":
            turn = event.turn_started
            retry = f", attempt {turn.attempt}" if turn.attempt > 1 else ""
            return f"{turn.message_id} {turn.model}, step {turn.step}{retry}"
        case "answer_ended":
            return _describe_answer(event.answer_ended)
        case "tool_started":
            return event.tool_started.call_id
        case "tool_ended":
            result = event.tool_ended.result
            stored = f" [{result.full_output.hash}]" if result.HasField("full_output") else ""
            start = one_line(result.error or result.output, WIDTH)
            count = len(event.tool_ended.changes)
            changed = f" [files changed: {count}]" if count else ""
            return f"{event.tool_ended.call_id} {start}{stored}{changed}"
        case "tool_delegated":
            call = event.tool_delegated.call
            return f"{call.id} {call.tool} to {call.child_id or 'a client'}"
        case "child_changed":
            news = event.child_changed
            state = "ended" if news.ended else f"has {len(news.approvals)} open approvals"
            return f"{news.session_id} {state}"
        case "input_cancelled":
            return event.input_cancelled.input_id
        case "agent_switched":
            return event.agent_switched.agent
        case "move_requested":
            return event.move_requested.workspace or "withdrawn"
        case "session_moved":
            return f"to {event.session_moved.workspace}" + ", by force" * event.session_moved.forced
        case "session_arrived":
            return event.session_arrived.directory
        case "session_forked":
            return f"from {event.session_forked.source_id}"
        case "approval_requested":
            approval = event.approval_requested.approval
            return f"{approval.id} {approval.tool} {one_line(approval.subject, WIDTH)}"
        case "approval_answered":
            answer = event.approval_answered
            return f"{answer.approval_id} {'approved' if answer.approved else 'denied'}"
        case "synthetic_added":
            return one_line(event.synthetic_added.text, WIDTH)
        case "model_switched":
            return event.model_switched.model
        case "compaction_started":
            return _name(pb.CompactionReason, event.compaction_started.reason, "COMPACTION_REASON_")
        case "compaction_ended":
            return one_line(event.compaction_ended.checkpoint.summary, WIDTH)
        case "compaction_failed":
            return event.compaction_failed.error.message
        case "context_updated":
            return one_line(event.context_updated.text, WIDTH)
    return ""


def _name(enum: Any, value: int, prefix: str) -> str:
    """A copy may have a value of a later release."""
    return str(enum.Name(value)).removeprefix(prefix).lower() if value in enum.values() else "other"


def _describe_answer(ended: pb.AnswerEnded) -> str:
    finish = _name(pb.Finish, ended.finish, "FINISH_")
    text = one_line("".join(part.text for part in ended.parts), WIDTH)
    calls = [describe_call(part.tool) for part in ended.parts if part.HasField("tool")]
    return " | ".join(filter(None, [finish, text, *calls]))
