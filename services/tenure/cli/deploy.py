"""Commands for deployments, which work on `TENURE_DATABASE_URL`."""

import asyncio
import math
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from importlib import import_module
from typing import TypeVar

import click

from tenure import v1 as pb
from tenure.cli.terminal import out, out_table, say
from tenure.concurrency import first_of
from tenure.core.errors import TenureError, bad_request
from tenure.core.ids import check_name
from tenure.hosting.health import serve_probes
from tenure.hosting.host import Host, run_host
from tenure.store import migrate as migrations
from tenure.store.database import Database, open_database
from tenure.store.lease_report import LeaseReport, report_leases
from tenure.store.sessions import Sessions
from tenure.store.tokens import Caller, Role, Tokens, token_id

T = TypeVar("T")
Command = Callable[..., None]

ROLES = ["runner", "ownership", "compaction", "sync"]
SEVERAL = "A runner takes several IPv4 addresses, with commas."


def _address(name: str, port: int, text: str) -> Callable[[Command], Command]:
    return click.option(name, default=f"127.0.0.1:{port}", show_default=True, help=text)


@click.command()
@click.argument("roles", nargs=-1, required=True, type=click.Choice(ROLES))
@_address("--listen", 7441, "The runner's address.")
@_address("--ownership", 7442, f"The ownership service's address. {SEVERAL}")
@_address("--sync", 7443, "The sync service's address.")
@_address("--compaction", 7444, f"The compaction service's address. {SEVERAL}")
@click.option(
    "--advertise",
    default="",
    metavar="HOST",
    help="Where others reach this very runner, past any balancer. Default: where it listens.",
)
@click.option(
    "--probes",
    default="",
    metavar="ADDRESS",
    help="Also answer health checks here, without TLS.",
)
@click.option(
    "--root",
    "roots",
    multiple=True,
    type=click.Path(exists=True, file_okay=False),
    help="Take sessions under this folder, unless runner.roots is set. Default: here.",
)
# The local stack passes this: its runners serve one person, in any directory of their machine.
@click.option("--local", is_flag=True, hidden=True)
def serve(
    roles: tuple[str, ...],
    listen: str,
    ownership: str,
    sync: str,
    compaction: str,
    advertise: str,
    probes: str,
    roots: tuple[str, ...],
    local: bool,
) -> None:
    """Run services in the foreground. Each prints a line of JSON when it is ready."""
    arguments: dict[str, tuple[object, ...]] = {
        "runner": (listen, advertise, ownership, compaction, roots or ["."], local),
        "ownership": (ownership,),
        "compaction": (compaction,),
        "sync": (sync,),
    }
    leader, *others = [role for role in ROLES if role in roles]

    async def serve_role(role: str, host: Host) -> None:
        await getattr(import_module(f"tenure.{role}.main"), f"serve_{role}")(host, *arguments[role])

    async def serve_all(host: Host) -> None:
        # The others end with the first: a runner needs them until it has handed its sessions over.
        helping = replace(host, stopping=asyncio.Event())
        parts = [serve_role(leader, host), *(serve_role(role, helping) for role in others)]
        if probes:
            parts.append(serve_probes(probes, host.database, host.stopping))
        await first_of(*parts)

    run_host("+".join([leader, *others]), _database_url(), serve_all)


@click.command()
def migrate() -> None:
    """Bring the database's schema up to date. Services do this too, when they start."""
    say(f"the schema is at revision {migrations.migrate(_database_url(or_local=True))}")


@click.command()
@click.argument("role", type=click.Choice([role.value for role in Role]), default="client")
@click.option("--project", default="default", show_default=True, help="What it reaches.")
@click.option("--workspace", default="", help="For a peer: the workspace that will hold the token.")
@click.option("--list", "listing", is_flag=True, help="List the tokens' ids instead.")
@click.option("--revoke", default="", metavar="ID", help="Revoke this id, or this token, instead.")
def token(role: str, project: str, workspace: str, listing: bool, revoke: str) -> None:
    """Make a bearer token and print it. Only its hash is kept."""
    if listing:
        rows = [
            [name, caller.role, caller.project, caller.workspace, f"{time:%Y-%m-%d %H:%M}"]
            for name, caller, time in _with_database(lambda database: Tokens(database).issued())
        ]
        out_table(["ID", "ROLE", "PROJECT", "WORKSPACE", "MADE"], rows)
    elif revoke:
        name = token_id(revoke) if revoke.startswith("tenure_") else check_name("--revoke", revoke)
        if not _with_database(lambda database: Tokens(database).revoke(name)):
            raise bad_request("there is no such token; `tenure token --list` shows their ids")
    elif bool(workspace) != (role == Role.PEER):
        raise click.UsageError("a peer token needs --workspace, and no other takes it")
    else:
        scope = "" if role == Role.SERVICE else check_name("--project", project)
        caller = Caller(Role(role), scope, workspace and check_name("--workspace", workspace))
        out(_with_database(lambda database: Tokens(database).mint(caller)))


@click.command()
@click.option("--days", type=click.FloatRange(0, 1e6), required=True, help="Unchanged for so long.")
@click.option("--project", default="", help="Default: every project.")
@click.option("--dry-run", is_flag=True, help="Only count them.")
def prune(days: float, project: str, dry_run: bool) -> None:
    """Delete old sessions that have stopped, with their subagents and stored content."""
    if math.isnan(days):
        raise click.BadParameter("it is not a number", param_hint="--days")
    scope = project and check_name("--project", project)
    count = _with_database(lambda database: Sessions(database).prune(days, scope, dry_run=dry_run))
    say(f"{'would delete' if dry_run else 'deleted'} {count} session{'s' * (count != 1)}")


@click.command()
def leases() -> None:
    """List the sessions that runners hold, that wait for one, or whose recovery has failed.

    A pipe gets no header. The columns are: session, workspace, the format of its log, runner,
    execution, phase, open answer, attempts, age, when the lease expires, and recovery error.
    """
    header = ["SESSION", "WORKSPACE", "FORMAT", "RUNNER", "EXECUTION", "PHASE", "OPEN ANSWER"]
    header += ["ATTEMPTS", "AGE", "EXPIRES", "RECOVERY ERROR"]
    out_table(header, list(map(_lease_row, _with_database(report_leases))))


def _lease_row(lease: LeaseReport) -> list[str]:
    expires = ""
    if lease.time_left is not None:
        seconds = lease.time_left.total_seconds()
        expires = f"in {seconds:.0f} s" if seconds > 0 else "ended"
    return [
        lease.session_id,
        lease.workspace,
        str(lease.format),
        lease.owner_id,
        lease.execution_id,
        lease.phase,
        lease.open_answer_id,
        str(lease.attempts),
        f"{lease.age.total_seconds():.0f} s",
        expires,
        lease.recovery_error,
    ]


def _with_database(work: Callable[[Database], Awaitable[T]]) -> T:
    migrations.migrate(url := _database_url(or_local=True))

    async def connected() -> T:
        async with open_database(url) as database:
            return await work(database)

    return asyncio.run(connected())


def _database_url(*, or_local: bool = False) -> str:
    if url := os.environ.get("TENURE_DATABASE_URL"):
        return url
    from tenure.cli.stack.control import running

    if or_local and (state := running()):
        return state.database_url
    advice = ", or start the local stack with `tenure up`" if or_local else ""
    raise TenureError(pb.ERROR_REASON_BAD_CONFIG, f"set TENURE_DATABASE_URL{advice}")
