"""Commands that go back in a session, or act beside its model."""

import click

from tenure import v1 as pb
from tenure.cli.common import FAILED, json_option, session_argument, with_client
from tenure.cli.terminal import out, out_json, say
from tenure.client import Client


@click.command()
@session_argument
@click.option("--at", default="", metavar="MESSAGE", help="The last one to keep; `log` shows ids.")
@click.option("--as", "fork_id", default="", metavar="ID", help="The new session's id.")
@click.option("--dir", "directory", default="", help="For a fork of a copy: its directory here.")
@json_option
@with_client
async def fork(
    client: Client, session_id: str, at: str, fork_id: str, directory: str, as_json: bool
) -> None:
    """Copy a session's history into a new one, and print its id."""
    session = await client.fork(session_id, message_id=at, fork_id=fork_id, directory=directory)
    if as_json:
        out_json(session)
    else:
        out(session.id)


@click.command()
@session_argument
@click.option("--to", default="", metavar="MESSAGE", help="Go back to before it; `log` shows ids.")
@click.option("--force", is_flag=True, help="Also files that something else has changed since.")
@json_option
@with_client
async def revert(client: Client, session_id: str, to: str, force: bool, as_json: bool) -> int:
    """Put back the files that a session has changed since its last prompt."""
    return _show(await client.revert(session_id, message_id=to, force=force), as_json)


@click.command()
@session_argument
@click.argument("command")
@click.option("--timeout", type=float, default=120, show_default=True, help="In seconds.")
@json_option
@with_client
async def shell(
    client: Client, session_id: str, command: str, timeout: float, as_json: bool
) -> int:
    """Run a command in a session's directory. The model sees it in its next turn."""
    return _show(await client.shell(session_id, command, timeout_s=timeout), as_json)


def _show(result: pb.ToolResult, as_json: bool) -> int:
    if as_json:
        out_json(result)
    elif result.output:
        out(result.output.removesuffix("\n"))
    if result.error:
        say(result.error, "red")
    return FAILED if result.error else 0
