"""`tenure run`."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from tenure import environments
from tenure import v1 as pb
from tenure.cli.common import (
    FOLLOW_PATIENCE_S,
    exit_code,
    json_option,
    report_with_diffs,
    with_client,
)
from tenure.cli.conversation import Conversation
from tenure.cli.describe import describe_cost, describe_tokens
from tenure.cli.stdin import has_unread_input
from tenure.cli.terminal import out, out_json, say
from tenure.cli.transcript import Transcript
from tenure.client import Client, TenureError
from tenure.client.attachments import attachments_of
from tenure.core import limits
from tenure.core.errors import bad_request
from tenure.core.files import file_of
from tenure.core.ids import check_name

STDIN_NAMES = ("-", "/dev/stdin")
UNREAD_INPUT = "standard input is not read: `--file -` attaches it, and `</dev/null` hides this"


@dataclass(frozen=True)
class RunOptions:
    session_id: str
    continue_last: bool
    directory: Path | None
    model: str
    agent: str
    files: tuple[str, ...]
    max_tokens: int | None
    max_cost: float | None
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
    help="Where a new session works (default: here), or where a session's folder has moved.",
)
@click.option("--model", default="", metavar="P/M", help="Provider and model, from now on.")
@click.option("--agent", default="", metavar="A", help="The agent, from now on.")
@click.option("--file", "files", multiple=True, metavar="F", help="An image, a PDF, text or a URL.")
@click.option("--max-tokens", type=click.IntRange(0, 2**62), help="The session's budget; 0: none.")
@click.option("--max-cost", type=click.FloatRange(0), help="The same in dollars.")
@click.option("--id", "input_id", default="", metavar="ID", help="Makes the prompt safe to repeat.")
@click.option("--queue", is_flag=True, help="Wait for the work under way, instead of steering it.")
@click.option("--pin", is_flag=True, help="Keep the prompt, word for word, in every request.")
@click.option("--yes", is_flag=True, help="Allow what would ask.")
@click.option("--detach", is_flag=True, help="Print the session's id and return.")
@json_option
def run(prompt: str, **given: Any) -> None:
    """Prompt a session and follow it.

    Standard input is read only as the prompt `-`, or as `--file -`. Ctrl-C interrupts the session.
    Exits with 0 when the session is idle, 1 if it failed or was interrupted, 2 for bad usage or
    config, and 3 if it waits for a client tool, or for an approval and there is no terminal.
    """
    options = RunOptions(**given)
    if options.session_id and options.continue_last:
        raise click.UsageError("give --session or --continue, not both")
    for option, name in (("--session", options.session_id), ("--id", options.input_id)):
        check_name(option, name or "unset")
    readers = (prompt == "-") + sum(name in STDIN_NAMES for name in options.files)
    if readers > 1:
        raise click.UsageError("standard input can be read once: as the prompt or as one --file")
    if prompt == "-":
        prompt = _read_stdin(limits.PROMPT_BYTES + 4).decode("utf-8-sig", "replace")
    limits.check_prompt(prompt)
    try:
        files = attachments_of(map(_attachable, options.files))
    except OSError as error:
        raise click.UsageError(f"--file {error.filename}: {error.strerror}") from None
    for file in files:  # Refuse it before a session is made.
        file_of(file.name, file.data)
    environment, default_model = None, ""
    if not os.environ.get("TENURE_ADDRESS"):
        from tenure.cli.stack.control import prepare_for_run

        local = prepare_for_run(
            options.model,
            options.agent,
            say,
            may_exist=bool(options.session_id or options.continue_last),
        )
        environment, default_model = local.environment, local.model
    # Input is never read unasked: it may be an idle pipe, or the rest of a `while read` loop's.
    if warned := not readers and has_unread_input():
        say(UNREAD_INPUT, "yellow")
    try:
        _run(prompt, files, options, environment, default_model)
    finally:
        if not readers and not warned and has_unread_input():  # It came from a slow command.
            say(UNREAD_INPUT, "yellow")


def _attachable(name: str) -> str | pb.Attachment:
    if name not in STDIN_NAMES:
        return name
    return pb.Attachment(name="stdin", data=_read_stdin(limits.ATTACHED_BYTES + 1))


def _read_stdin(size: int) -> bytes:
    if sys.stdin is None:
        raise click.UsageError("standard input is closed")
    return sys.stdin.buffer.read(size)


@with_client
async def _run(
    client: Client,
    prompt: str,
    files: list[pb.Attachment],
    options: RunOptions,
    environment: dict[str, str] | None,
    default_model: str,
) -> int:
    session = await _find_or_create(client, options, default_model)
    if environment is not None:
        environments.save(session, environment)
    client.patience_s = FOLLOW_PATIENCE_S
    transcript = Transcript(as_json=options.as_json)
    conversation = Conversation(client, transcript, approve_all=options.yes)
    conversation.catch_ctrl_c()
    receipt = await client.prompt(
        session.id,
        prompt,
        input_id=options.input_id,
        queue=options.queue,
        auto_approve=options.yes,
        pinned=options.pin,
        files=files,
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
        await report_with_diffs(client, session)
    if (used := transcript.usage).input_tokens or used.output_tokens:
        say(f"tokens: {describe_tokens(used)}; cost: {describe_cost(used)}")
    return exit_code(session)


async def _find_or_create(client: Client, options: RunOptions, default_model: str) -> pb.Session:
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
            directory,
            session_id=options.session_id,
            model=options.model or default_model,
            agent=options.agent,
            budget=_budget(options, pb.SessionBudget()),
        )
    if options.directory and directory != session.directory:
        # While the old folder is still there, the likelier mistake is a wrong session id.
        if os.path.isdir(session.directory) and not os.path.islink(session.directory):
            raise bad_request(
                f"session {session.id} works in {session.directory}, not in {directory}"
            )
        before, session = session, await client.set_directory(session.id, directory)
        say(f"session {session.id} now works in {session.directory}, not in {before.directory}")
    if options.agent:
        await client.switch_agent(session.id, options.agent)
    if options.model:
        await client.switch_model(session.id, options.model)
    if (budget := _budget(options, session.budget)) and budget != session.budget:
        await client.set_budget(session.id, budget)
    return session


def _budget(options: RunOptions, before: pb.SessionBudget) -> pb.SessionBudget | None:
    if options.max_tokens is None and options.max_cost is None:
        return None
    return pb.SessionBudget(
        tokens=before.tokens if options.max_tokens is None else options.max_tokens,
        cost_usd=before.cost_usd if options.max_cost is None else options.max_cost,
    )
