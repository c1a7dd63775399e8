"""Commands that only read."""

import json
import sys
import time
from dataclasses import asdict
from datetime import UTC, datetime

import click
from google.protobuf.timestamp_pb2 import Timestamp

from tenure import v1 as pb
from tenure.cli.approvals import diff_lines
from tenure.cli.common import FAILED, json_option, session_argument, with_client
from tenure.cli.describe import (
    WIDTH,
    describe_cost,
    describe_event,
    describe_status,
    describe_tokens,
)
from tenure.cli.terminal import exact, out, out_json, out_table, say, visible
from tenure.cli.timeline import Period, Timeline, draw
from tenure.client import Client
from tenure.core.summary import status_name
from tenure.core.text import one_line

LISTED = 100
HEADER = ["ID", "STATUS", "UPDATED", "TITLE"]


@click.command()
@click.option("--all", "everything", is_flag=True, help=f"In a terminal, more than {LISTED}.")
@json_option
@with_client
async def ls(client: Client, everything: bool, as_json: bool) -> None:
    """List sessions, the last updated first."""
    for_a_person = sys.stdout.isatty() and not as_json
    rows: list[list[str]] = []
    async for session in client.sessions():
        status = status_name(session.status) + " (copy)" * session.copy
        row = [session.id, status, _local(session.update_time), session.title]
        if as_json:
            out_json(session)
        elif not for_a_person:
            out_table(HEADER, [row])
        elif everything or len(rows) < LISTED:
            rows.append(row)
        else:
            say(f"these are the latest {LISTED}; --all lists the rest")
            break
    if for_a_person:
        out_table(HEADER, rows)


@click.command()
@session_argument
@json_option
@with_client
async def show(client: Client, session_id: str, as_json: bool) -> None:
    """Show a session's status, usage, cost, window, inbox and open approvals."""
    session = await client.get_session(session_id)
    if as_json:
        out_json(session)
        return
    usage, context = session.usage, await client.context(session_id)
    facts = [
        ("id", session.id),
        ("title", session.title),
        ("status", describe_status(session)),
        ("directory", session.directory),
        ("model", session.model or "the configured one"),
        ("agent", session.agent),
        ("parent", session.parent.session_id),
        ("fork of", session.forked_from),
        ("workspace", session.workspace + " (this is a read-only copy)" * session.copy),
        ("note", "nothing keeps this copy up to date" * session.unfollowed),
        ("owner", session.owner_id),
        ("created", _local(session.create_time)),
        ("events", str(session.last_seq + 1)),
        ("window", _fullness(context)),
        ("tokens", describe_tokens(usage)),
        ("cost", describe_cost(usage)),
        ("budget", f"{session.budget.tokens} tokens" if session.budget.tokens else ""),
        ("budget", f"${session.budget.cost_usd:g}" if session.budget.cost_usd else ""),
        ("tools", ", ".join(session.client_tools)),
    ]
    facts += [
        ("inbox", f"{i.id} {one_line(i.text, WIDTH)}") async for i in client.inputs(session_id)
    ]
    for approval in session.approvals:
        facts.append(("approval", f"{approval.id} {approval.tool}: {exact(approval.subject)}"))
        facts += [("", line) for line in diff_lines(await client.diff(session_id, approval))]
    facts += [
        ("subagent", c.child_id) if c.child_id else ("pending", f"{c.id} {c.tool}: {c.arguments}")
        for c in session.pending_calls
    ]
    for name, value in facts:
        if value:
            out(f"{name:<10} {visible(value)}")


@click.command()
@session_argument
@json_option
@with_client
async def log(client: Client, session_id: str, as_json: bool) -> None:
    """Print a session's events."""
    async for event in client.events(session_id):
        if as_json:
            out_json(event)
        else:
            kind = event.WhichOneof("body") or "unknown"
            line = f"{event.seq:>4}  {_local(event.time)}  {kind:<20}  {describe_event(event)}"
            out(visible(line).rstrip())


@click.command()
@session_argument
@click.argument("content_hash", metavar="HASH")
@with_client
async def output(client: Client, session_id: str, content_hash: str) -> None:
    """Print the whole of a long tool output. `log` shows its hash."""
    if sys.stdout.isatty():
        whole = b"".join([piece async for piece in client.content(session_id, content_hash)])
        out(whole.decode(errors="replace"), end="")
        return
    async for piece in client.content(session_id, content_hash):
        sys.stdout.buffer.write(piece)


@click.command()
@session_argument
@click.option("--turn", type=click.IntRange(1, 2**62), metavar="N", help="Default: the last.")
@json_option
@with_client
async def explain(client: Client, session_id: str, turn: int | None, as_json: bool) -> int:
    """Print the body of a model request, rebuilt from the log. Exits with 1 if it is not exact."""
    explanation = await client.explanation(session_id, turn or 0)
    body = explanation.data.decode()
    indented = sys.stdout.isatty() and not as_json
    out(json.dumps(json.loads(body), indent=2, ensure_ascii=False) if indented else body)
    if not explanation.HasField("exact"):
        say("the log has no hash of this request, so the body could not be checked")
    elif not explanation.exact:
        say("this body is not exact: it does not have the hash of the one that was sent", "red")
        return FAILED
    return 0


@click.command()
@session_argument
@json_option
@with_client
async def trace(client: Client, session_id: str, as_json: bool) -> None:
    """Draw a timeline of a session's turns, tools, summaries and takeovers, from its log."""

    def print_(period: Period | None) -> None:
        if period and as_json:
            out(json.dumps(asdict(period)))
        elif period:
            heading, *rows = map(visible, draw(period, time.time()))
            began = datetime.fromtimestamp(period.stretches[0].start)
            out("\n".join([f"{began:%Y-%m-%d %H:%M:%S}  {heading}", *rows]))

    timeline = Timeline()
    async for event in client.events(session_id):
        print_(timeline.take(event))
    print_(timeline.rest())


def _fullness(context: pb.GetContextResponse) -> str:
    if not context.context_tokens:
        return f"about {context.tokens} tokens, of an unknown limit" if context.tokens else ""
    share = context.tokens / context.context_tokens
    return (
        f"{share:.0%} full: about {context.tokens} of {context.context_tokens} tokens; "
        f"compaction is due at {context.threshold_tokens}"
    )


def _local(moment: Timestamp) -> str:
    return f"{moment.ToDatetime(UTC).astimezone():%Y-%m-%d %H:%M:%S}"
