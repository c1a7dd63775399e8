"""Adding up what sessions use, and holding that against their budgets."""

from collections.abc import Iterable
from math import inf

from tenure import v1 as pb

# The events that have a `usage`.
COUNTED = frozenset(
    {"answer_ended", "compaction_ended", "compaction_failed", "summary_prepared", "child_changed"}
)
LEAST_DOLLARS = 1e-9  # A budget of 0 would mean no limit.


def add_usage(total: pb.Usage, more: pb.Usage) -> None:
    for field, count in more.ListFields():
        setattr(total, field.name, getattr(total, field.name) + count)


def count_events(total: pb.Usage, events: Iterable[pb.Event]) -> None:
    for event in events:
        if (kind := event.WhichOneof("body")) in COUNTED:
            add_usage(total, getattr(event, kind).usage)
        elif kind == "session_forked":
            total.Clear()


def left_of(session: pb.Session, uncommitted: Iterable[pb.Event]) -> tuple[float, float]:
    """The tokens and the dollars that the session may still use."""
    used, budget = pb.Usage(), session.budget
    used.CopyFrom(session.usage)
    count_events(used, uncommitted)
    tokens = (budget.tokens or inf) - used.input_tokens - used.output_tokens
    return tokens, (budget.cost_usd or inf) - used.cost_usd


def exhaustion(session: pb.Session, uncommitted: Iterable[pb.Event]) -> pb.Failure | None:
    if not session.HasField("budget"):
        return None
    tokens, dollars = left_of(session, uncommitted)
    if min(tokens, dollars) > 0:
        return None
    limit = f"{session.budget.tokens} tokens" if tokens <= 0 else f"${session.budget.cost_usd:g}"
    message = f"the session has used its budget of {limit}; raise it to go on"
    return pb.Failure(reason=pb.ERROR_REASON_BUDGET_EXHAUSTED, message=message)


def share_of(
    session: pb.Session, uncommitted: Iterable[pb.Event], ways: int
) -> pb.SessionBudget | None:
    """An equal part of what is neither spent nor given to subagents at work; None if nothing is."""
    tokens, dollars = left_of(session, uncommitted)
    share = pb.SessionBudget()
    if session.budget.tokens:
        tokens -= sum(child.budget.tokens or inf for child in session.children)
        share.tokens = int(max(tokens / ways, 1))
    if session.budget.cost_usd:
        dollars -= sum(child.budget.cost_usd or inf for child in session.children)
        share.cost_usd = max(dollars / ways, LEAST_DOLLARS)
    return share if tokens > 0 and dollars >= LEAST_DOLLARS else None
