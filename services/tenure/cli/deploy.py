"""Commands for deployments, which work on `TENURE_DATABASE_URL`."""

import asyncio
import os
from dataclasses import replace
from importlib import import_module

import click

from tenure import v1 as pb
from tenure.cli.terminal import out, say
from tenure.concurrency import first_of
from tenure.core.errors import TenureError
from tenure.core.ids import check_name
from tenure.hosting.host import Host, run_host
from tenure.store import migrate as migrations
from tenure.store.database import open_database
from tenure.store.tokens import Caller, Role, Tokens


@click.command()
@click.argument(
    "roles", nargs=-1, required=True, type=click.Choice(["runner", "ownership", "compaction"])
)
@click.option("--listen", default="127.0.0.1:7441", show_default=True, help="The runner's address.")
@click.option(
    "--ownership",
    default="127.0.0.1:7442",
    show_default=True,
    help="The ownership service's address. A runner takes several, with commas.",
)
@click.option(
    "--compaction",
    default="127.0.0.1:7444",
    show_default=True,
    help="The compaction service's address. A runner takes several, with commas.",
)
@click.option(
    "--root",
    "roots",
    multiple=True,
    type=click.Path(exists=True, file_okay=False),
    help="Take sessions under this folder, unless runner.roots is set. Default: here.",
)
def serve(
    roles: tuple[str, ...], listen: str, ownership: str, compaction: str, roots: tuple[str, ...]
) -> None:
    """Run services in the foreground. Each prints a line of JSON when it is ready."""

    arguments: dict[str, tuple[object, ...]] = {
        "runner": (listen, ownership, compaction, roots or ["."]),
        "ownership": (ownership,),
        "compaction": (compaction,),
    }
    leader, *others = [role for role in arguments if role in roles]

    async def serve_role(role: str, host: Host) -> None:
        await getattr(import_module(f"tenure.{role}.main"), f"serve_{role}")(host, *arguments[role])

    async def serve_all(host: Host) -> None:
        # The others end with the first: a runner needs them until it has handed its sessions over.
        helping = replace(host, stopping=asyncio.Event())
        await first_of(serve_role(leader, host), *(serve_role(role, helping) for role in others))

    run_host("+".join([leader, *others]), _database_url(), serve_all)


@click.command()
def migrate() -> None:
    """Bring the database's schema up to date. Services do this too, when they start."""
    say(f"the schema is at revision {migrations.migrate(_database_url(or_local=True))}")


@click.command()
@click.argument("role", type=click.Choice([role.value for role in Role]), default="client")
@click.option("--project", default="default", show_default=True, help="What a client reaches.")
def token(role: str, project: str) -> None:
    """Make a bearer token and print it. Only its hash is kept."""
    url = _database_url(or_local=True)
    scope = check_name("--project", project) if role == Role.CLIENT else ""
    migrations.migrate(url)

    async def mint() -> str:
        async with open_database(url) as database:
            return await Tokens(database).mint(Caller(Role(role), scope))

    out(asyncio.run(mint()))


def _database_url(*, or_local: bool = False) -> str:
    if url := os.environ.get("TENURE_DATABASE_URL"):
        return url
    from tenure.cli.stack.control import running

    if or_local and (state := running()):
        return state.database_url
    advice = ", or start the local stack with `tenure up`" if or_local else ""
    raise TenureError(pb.ERROR_REASON_BAD_CONFIG, f"set TENURE_DATABASE_URL{advice}")
