"""A session and its subagents: how a child begins, and what its parent's log says of it.

Each function gives what is missing from a log, given both sessions as they stand. So whoever finds
that one of them has changed can catch the other up, at any time and any number of times.
"""

import json
from collections.abc import Sequence
from copy import copy
from itertools import takewhile
from math import inf

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.summary import STOPPED, park_event, status_event, summarize
from tenure.core.text import well_formed
from tenure.core.usage import LEAST_DOLLARS, left_of

MAX_DEPTH = 3
DEFAULT_AGENT = "default"
LOST = (
    "Outcome unknown: the subagent was moved to another deployment, or is gone. It may have done "
    "all, some or none of its task. Check before you repeat it."
)


def call_of(parent: pb.Session, child: pb.Child) -> pb.PendingCall | None:
    """None once the parent has given the call up, as after an interrupt."""
    return next((call for call in parent.pending_calls if call.id == child.call_id), None)


def has_kin(session: pb.Session) -> bool:
    return bool(session.children or session.parent.session_id)


def is_child(session: pb.Session, parent: pb.Session) -> bool:
    return (session.parent.session_id, session.project) == (parent.id, parent.project)


def awaited_as(parent: pb.Session, session: pb.Session) -> pb.Child | None:
    """The parent's entry for a subagent whose end it has yet to hear of."""
    entries = parent.children if is_child(session, parent) else ()
    return next((each for each in entries if each.session_id == session.id), None)


def begin(parent: pb.Session, child: pb.Child) -> list[pb.Event]:
    """A child that nobody waits for is still made, idle, so that no one else can start it late."""
    call = call_of(parent, child)
    arguments = json.loads(call.arguments) if call else {}
    created = pb.SessionCreated(
        project=parent.project,
        workspace=parent.workspace,
        directory=parent.directory,
        compaction=parent.compaction,
        agent=arguments.get("agent", ""),
        budget=child.budget if child.HasField("budget") else None,
        parent=pb.Parent(
            session_id=parent.id,
            agents=[*parent.parent.agents, parent.agent or DEFAULT_AGENT],
            model=child.model,
        ),
    )
    if call is None:
        return [pb.Event(session_created=created)]
    task = pb.Input(
        id=call.id,
        text=well_formed(arguments["prompt"]),
        delivery=pb.DELIVERY_STEER,
        auto_approve=child.auto_approve,
        traceparent=child.traceparent,
    )
    admitted = pb.Event(input_admitted=pb.InputAdmitted(input=task, wake=True))
    return [pb.Event(session_created=created), admitted, status_event(pb.STATUS_BUSY)]


def progress(parent: pb.Session, child: pb.Session) -> list[pb.Event]:
    """Show in the parent the approvals of a child that is still at work.

    None is ever shortened. Those that do not fit wait, and show as the earlier ones are answered.
    """
    others = [each for each in parent.approvals if each.child_id not in ("", child.id)]
    room = limits.SHOWN_APPROVAL_BYTES - sum(each.ByteSize() for each in others)
    news = pb.ChildChanged(session_id=child.id)
    for approval in map(copy, child.approvals):
        approval.child_id = child.id
        room -= approval.ByteSize()
        if room < 0 and (others or news.approvals):
            break
        news.approvals.append(approval)
    shown = [approval for approval in parent.approvals if approval.child_id == child.id]
    if shown == list(news.approvals):
        return []
    return with_status(parent, [pb.Event(child_changed=news)])


def ending(
    parent: pb.Session, child: pb.Child, usage: pb.Usage, result: pb.ToolResult
) -> list[pb.Event]:
    news = pb.ChildChanged(session_id=child.session_id, ended=True, usage=usage)
    events = [pb.Event(child_changed=news)]
    if call_of(parent, child):
        events.append(pb.Event(tool_ended=pb.ToolEnded(call_id=child.call_id, result=result)))
    return events + unpark(parent)  # Even one that was given up makes room for another.


def losing(parent: pb.Session, child: pb.Child, usage: pb.Usage) -> list[pb.Event]:
    """The end of a child that no longer runs here."""
    return ending(parent, child, usage, pb.ToolResult(error=LOST))


def budget_cut(parent: pb.Session, child: pb.Session) -> list[pb.Event]:
    """Lower a child's budget if the parent no longer has what it gave its children.

    That happens when the parent's own budget is set or lowered, or another child overshoots.
    """
    tokens, dollars = left_of(parent, ())
    given, budget = [each.budget for each in parent.children], copy(child.budget)
    if sum(each.tokens or inf for each in given) > tokens:
        budget.tokens = int(min(budget.tokens or inf, max(tokens // len(given), 1)))
    if sum(each.cost_usd or inf for each in given) > dollars:
        budget.cost_usd = min(budget.cost_usd or inf, max(dollars / len(given), LEAST_DOLLARS))
    if budget == child.budget:
        return []
    return [pb.Event(session_updated=pb.SessionUpdated(budget=budget))]


def final_text(newest_first: Sequence[pb.AnswerEnded]) -> str:
    """A child's last answer, with the pieces before it that were cut or paused."""
    unfinished = takewhile(
        lambda answer: answer.HasField("retry") or answer.finish == pb.FINISH_PAUSED,
        newest_first[1:],
    )
    pieces = [*newest_first[:1], *unfinished]
    return "".join(part.text for answer in reversed(pieces) for part in answer.parts)


def trouble_of(child: pb.Session) -> str:
    """Why a child that has stopped has no answer; empty if it has one."""
    assert child.status in STOPPED
    if child.status == pb.STATUS_FAILED:
        return f"The subagent failed: {child.error.message}"
    return "The subagent was interrupted." if child.status == pb.STATUS_INTERRUPTED else ""


def unpark(session: pb.Session) -> list[pb.Event]:
    return [status_event(pb.STATUS_BUSY)] if session.parked else []


def with_status(session: pb.Session, events: list[pb.Event]) -> list[pb.Event]:
    """A parked session is waiting only while someone outside has something to answer."""
    parked = park_event(summarize(session, events))
    changed = session.parked and parked.status_changed.status != session.status
    return [*events, parked] if changed else events
