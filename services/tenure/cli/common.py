"""What commands share: exit codes, options, and a client."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Concatenate, ParamSpec, TypeVar

import click
from opentelemetry import trace

from tenure import v1 as pb
from tenure.cli.approvals import approval_heading, show_past_approval
from tenure.cli.describe import describe_status
from tenure.cli.terminal import out_json, say
from tenure.client import Client, TenureError
from tenure.client.connection import Connection, client_span
from tenure.core.following import describe_unfollowed
from tenure.exporting import exporting
from tenure.rpc import CODES, SERVER_FAULTS, Code

P = ParamSpec("P")
C = TypeVar("C", bound=Connection)

FAILED, BAD_USAGE, WAITING = 1, 2, 3
# A server that does not answer a first call in this time is reported, not waited for.
FIRST_CALL_PATIENCE_S = 5
FOLLOW_PATIENCE_S = 60

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print protobuf JSON, a line each."
)
session_argument = click.argument("session_id", metavar="ID")


def exit_code(session: pb.Session) -> int:
    if session.unfollowed:  # Its status says nothing of how the session is now.
        return BAD_USAGE
    return {pb.STATUS_IDLE: 0, pb.STATUS_WAITING: WAITING}.get(session.status, FAILED)


def exit_code_of_error(error: TenureError) -> int:
    """Whether the service failed, or the user has something to correct."""
    failed = CODES.get(error.reason, Code.INTERNAL) in SERVER_FAULTS
    return FAILED if failed else BAD_USAGE


def connected(
    connect: Callable[..., C],
) -> Callable[[Callable[Concatenate[C, P], Awaitable[int | None]]], Callable[P, None]]:
    """Runs an async command with a client, and exits with the code that it returns."""

    def decorate(command: Callable[Concatenate[C, P], Awaitable[int | None]]) -> Callable[P, None]:
        @functools.wraps(command)
        def run(*arguments: P.args, **options: P.kwargs) -> None:
            async def with_a_client() -> int | None:
                async with connect(patience_s=FIRST_CALL_PATIENCE_S) as client:
                    return await command(client, *arguments, **options)

            name = click.get_current_context().command_path
            with exporting("cli", with_metrics=False), client_span(name, trace.SpanKind.INTERNAL):
                code = asyncio.run(with_a_client())
            raise click.exceptions.Exit(code or 0)

        return run

    return decorate


with_client = connected(Client)


def report(session: pb.Session, as_json: bool = False) -> None:
    if as_json:
        out_json(session)
    elif session.unfollowed:
        say(f"{describe_unfollowed(session)}. It was last {describe_status(session)}", "yellow")
    elif session.status == pb.STATUS_WAITING:
        for approval in session.approvals:
            say(approval_heading(approval), "yellow")
        if any(approval.HasField("diff") for approval in session.approvals):
            say(f"`tenure show {session.id}` shows the changes")
        _say_what_it_waits_for(session)
    else:
        say(describe_status(session), "red" if session.status == pb.STATUS_FAILED else None)


async def report_with_diffs(client: Client, session: pb.Session, as_json: bool = False) -> None:
    """For the commands that leave a person with the question."""
    if as_json or session.unfollowed or session.status != pb.STATUS_WAITING:
        report(session, as_json)
        return
    for approval in session.approvals:
        await show_past_approval(client, session.id, approval)
    _say_what_it_waits_for(session)


def _say_what_it_waits_for(session: pb.Session) -> None:
    if session.approvals:
        say(f"waiting: answer with `tenure approve {session.id}` or `tenure deny {session.id}`")
    for call in session.pending_calls:
        if not call.child_id:
            say(f"waiting for a client's result of {call.tool}, call {call.id}", "yellow")
