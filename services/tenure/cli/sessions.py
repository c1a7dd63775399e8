"""Commands that act on a session."""

import os
import sys
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from tenure import v1 as pb
from tenure.cli.common import FAILED, exit_code, json_option, session_argument, with_client
from tenure.cli.conversation import Conversation
from tenure.cli.describe import describe_status
from tenure.cli.terminal import out, out_json, say
from tenure.cli.transcript import Transcript
from tenure.client import Client, TenureError
from tenure.core import limits
from tenure.core.errors import bad_request
from tenure.core.ids import check_name

FOLLOW_PATIENCE_S = 60


@dataclass(frozen=True)
class RunOptions:
    session_id: str
    continue_last: bool
    directory: Path | None
    model: str
    input_id: str
    queue: bool
    pin: bool
    yes: bool
    detach: bool
    as_json: bool


@click.command()
@click.argument("prompt")
@click.option("--session", "session_id", default="", metavar="ID", help="Made if it is new.")
@click.option("--continue", "continue_last", is_flag=True, help="The directory's latest session.")
@click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False, path_type=Path, resolve_path=True),
    help="Where a new session works. Default: here.",
)
@click.option("--model", default="", metavar="P/M", help="Provider and model, from now on.")
@click.option("--id", "input_id", default="", metavar="ID", help="Makes the prompt safe to repeat.")
@click.option("--queue", is_flag=True, help="Wait for the work under way, instead of steering it.")
@click.option("--pin", is_flag=True, help="Keep the prompt, word for word, in every request.")
@click.option("--yes", is_flag=True, help="Allow what would ask.")
@click.option("--detach", is_flag=True, help="Print the session's id and return.")
@json_option
def run(prompt: str, **given: Any) -> None:
    """Prompt a session and follow it.

    `-` reads the prompt from standard input. Ctrl-C interrupts the session. Exits with 0 when the
    session is idle, 1 if it failed or was interrupted, 2 for bad usage or config, and 3 if it waits
    for an approval and there is no terminal.
    """
    options = RunOptions(**given)
    if options.session_id and options.continue_last:
        raise click.UsageError("give --session or --continue, not both")
    for option, name in (("--session", options.session_id), ("--id", options.input_id)):
        check_name(option, name or "unset")
    if prompt == "-":
        prompt = sys.stdin.buffer.read(limits.PROMPT_BYTES + 4).decode("utf-8-sig", "replace")
    limits.check_prompt(prompt)
    if not os.environ.get("TENURE_ADDRESS"):
        from tenure.cli.stack.control import prepare_for_run

        prepare_for_run(
            options.model, say, may_exist=bool(options.session_id or options.continue_last)
        )
    _run(prompt, options)


@with_client
async def _run(client: Client, prompt: str, options: RunOptions) -> int:
    session = await _find_or_create(client, options)
    client.patience_s = FOLLOW_PATIENCE_S
    conversation = Conversation(
        client, Transcript(as_json=options.as_json), approve_all=options.yes
    )
    conversation.catch_ctrl_c()
    receipt = await client.prompt(
        session.id,
        prompt,
        input_id=options.input_id,
        queue=options.queue,
        auto_approve=options.yes,
        pinned=options.pin,
    )
    if options.detach:
        if options.as_json:
            out_json(receipt)
        else:
            out(session.id)
        return 0
    if not options.session_id:
        say(f"session {session.id}")
    session = await conversation.attend(receipt)
    if session.status != pb.STATUS_IDLE:
        _report(session)
    return exit_code(session)


async def _find_or_create(client: Client, options: RunOptions) -> pb.Session:
    directory = str(options.directory or Path.cwd())
    session = None
    if options.continue_last:
        session = await anext(client.sessions(directory=directory), None)
        if session is None:
            raise bad_request(f"there is no session to continue in {directory}")
    elif options.session_id:
        try:
            session = await client.get_session(options.session_id)
        except TenureError as error:
            if error.reason != pb.ERROR_REASON_SESSION_NOT_FOUND:
                raise
    if session is None:
        return await client.create_session(
            directory, session_id=options.session_id, model=options.model
        )
    if options.directory and directory != session.directory:
        raise bad_request(f"session {session.id} works in {session.directory}, not in {directory}")
    return await client.switch_model(session.id, options.model) if options.model else session


def _report(session: pb.Session, as_json: bool = False) -> None:
    if as_json:
        out_json(session)
    elif session.status == pb.STATUS_WAITING:
        for approval in session.approvals:
            say(f"{approval.tool} needs approval: {approval.subject}", "yellow")
        say(f"waiting: answer with `tenure approve {session.id}` or `tenure deny {session.id}`")
    else:
        say(describe_status(session), "red" if session.status == pb.STATUS_FAILED else None)


@click.command()
@session_argument
@json_option
@with_client
async def wait(client: Client, session_id: str, as_json: bool) -> int:
    """Wait until a session is no longer busy. Exits as `run` does."""
    await client.get_session(session_id)
    client.patience_s = FOLLOW_PATIENCE_S
    _report(session := await client.wait(session_id), as_json)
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


@click.command()
@session_argument
@json_option
@with_client
async def interrupt(client: Client, session_id: str, as_json: bool) -> None:
    """Stop a session's answer and tools. Its inbox is kept."""
    _report(await client.interrupt(session_id), as_json)


@click.command()
@session_argument
@json_option
@with_client
async def resume(client: Client, session_id: str, as_json: bool) -> None:
    """Run a stopped session again, without a new prompt."""
    _report(await client.resume(session_id), as_json)


@click.command()
@session_argument
@click.argument("approval_id", metavar="[APPROVAL]", default="")
@json_option
@with_client
async def approve(client: Client, session_id: str, approval_id: str, as_json: bool) -> None:
    """Allow the call that has waited longest, or the one named."""
    approval_id = approval_id or await _oldest_approval(client, session_id)
    _report(await client.approve(session_id, approval_id), as_json)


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
    _report(await client.deny(session_id, approval_id, reason), as_json)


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
    _report(session := await client.get_session(session_id), as_json)
    return exit_code(session) or FAILED


async def _oldest_approval(client: Client, session_id: str) -> str:
    approvals = (await client.get_session(session_id)).approvals
    if not approvals:
        message = f"session {session_id} has no open approval"
        raise TenureError(pb.ERROR_REASON_APPROVAL_NOT_OPEN, message)
    say(f"{approvals[0].tool}: {approvals[0].subject}")
    return approvals[0].id


@click.command()
@session_argument
@with_client
async def rm(client: Client, session_id: str) -> None:
    """Stop a session and delete it for good."""
    await client.delete_session(session_id)
