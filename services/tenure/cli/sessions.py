"""Commands that act on a session."""

import os
from collections.abc import Sequence
from contextlib import aclosing

import click

from tenure import environments
from tenure import v1 as pb
from tenure.cli.approvals import show_past_approval
from tenure.cli.common import (
    FAILED,
    FOLLOW_PATIENCE_S,
    exit_code,
    json_option,
    report,
    report_with_diffs,
    session_argument,
    with_client,
)
from tenure.cli.terminal import exact, out_json, say
from tenure.cli.transcript import Transcript
from tenure.client import Client, TenureError


@click.command()
@session_argument
@json_option
@with_client
async def wait(client: Client, session_id: str, as_json: bool) -> int:
    """Wait until a session is no longer busy. Exits as `run` does."""
    await client.get_session(session_id)
    client.patience_s = FOLLOW_PATIENCE_S
    await report_with_diffs(client, session := await client.wait(session_id), as_json)
    return exit_code(session)


@click.command()
@session_argument
@click.option(
    "--after",
    type=click.IntRange(-1, 2**62),
    default=-1,
    metavar="SEQ",
    help="Skip up to this event.",
)
@json_option
@with_client
async def watch(client: Client, session_id: str, after: int, as_json: bool) -> None:
    """Replay a session and follow it until Ctrl-C, which leaves it running."""
    await client.get_session(session_id)
    client.patience_s = FOLLOW_PATIENCE_S
    transcript = Transcript(as_json=as_json, whole=True)
    async for update in client.watch(session_id, after):
        transcript.show(update)
        for approval in () if as_json else _approvals_in(update.event):
            transcript.end_line()
            await show_past_approval(client, session_id, approval)


def _approvals_in(event: pb.Event) -> Sequence[pb.Approval]:
    if event.HasField("approval_requested"):
        return [event.approval_requested.approval]
    return event.child_changed.approvals


@click.command()
@session_argument
@json_option
@with_client
async def interrupt(client: Client, session_id: str, as_json: bool) -> None:
    """Stop a session's answer and tools. Its inbox is kept."""
    report(await client.interrupt(session_id), as_json)


@click.command()
@session_argument
@json_option
@with_client
async def resume(client: Client, session_id: str, as_json: bool) -> None:
    """Run a stopped session again, without a new prompt."""
    report(await client.resume(session_id), as_json)


@click.command()
@session_argument
@click.argument("approval_id", metavar="[APPROVAL]", default="")
@click.option("--always", is_flag=True, help="Do not ask for the same again in this session.")
@json_option
@with_client
async def approve(
    client: Client, session_id: str, approval_id: str, always: bool, as_json: bool
) -> None:
    """Allow the call that has waited longest, or the one named."""
    approval_id = approval_id or await _oldest_approval(client, session_id)
    report(await client.approve(session_id, approval_id, always=always), as_json)


@click.command()
@session_argument
@click.argument("approval_id", metavar="[APPROVAL]", default="")
@click.option("--reason", default="", help="What the model is told.")
@json_option
@with_client
async def deny(
    client: Client, session_id: str, approval_id: str, reason: str, as_json: bool
) -> None:
    """Refuse the call that has waited longest, or the one named."""
    approval_id = approval_id or await _oldest_approval(client, session_id)
    report(await client.deny(session_id, approval_id, reason), as_json)


@click.command()
@session_argument
@click.argument("input_id", metavar="INPUT")
@json_option
@with_client
async def cancel(client: Client, session_id: str, input_id: str, as_json: bool) -> None:
    """Take a prompt out of a session's inbox. `show` lists them."""
    report(await client.cancel_input(session_id, input_id), as_json)


@click.command()
@session_argument
@json_option
@with_client
async def compact(client: Client, session_id: str, as_json: bool) -> int:
    """Replace a session's history with a checkpoint, and wait for that. The log keeps it all."""
    session = await client.compact(session_id)
    client.patience_s = FOLLOW_PATIENCE_S
    async with aclosing(client.follow(session)) as updates:
        async for event in (update.event async for update in updates):
            failed = event.HasField("compaction_failed") and not event.compaction_failed.abandoned
            if failed or event.HasField("compaction_ended"):
                if as_json:
                    out_json(event)
                else:
                    say(
                        f"not compacted: {event.compaction_failed.error.message}"
                        if failed
                        else "compacted"
                    )
                return FAILED if failed else 0
    report(session := await client.get_session(session_id), as_json)
    return exit_code(session) or FAILED


async def _oldest_approval(client: Client, session_id: str) -> str:
    approvals = (await client.get_session(session_id)).approvals
    if not approvals:
        message = f"session {session_id} has no open approval"
        raise TenureError(pb.ERROR_REASON_APPROVAL_NOT_OPEN, message)
    say(f"{approvals[0].tool}: {exact(approvals[0].subject)}")
    return approvals[0].id


@click.command()
@session_argument
@with_client
async def rm(client: Client, session_id: str) -> None:
    """Stop a session and delete it for good."""
    await client.delete_session(session_id)
    if not os.environ.get("TENURE_ADDRESS"):
        environments.forget(session_id)
