"""Commands for the local stack."""

import json
import re
import time
from collections import deque
from contextlib import ExitStack

import click

from tenure.cli.common import FAILED
from tenure.cli.stack import control
from tenure.cli.stack.settings import is_other_release
from tenure.cli.stack.state import State, log_folder
from tenure.cli.terminal import out, out_table, say

PASSWORD = re.compile(r"(://[^:/@]*:).*(?=@)|(password ?= ?)(?:'[^']*'|[^&\s]*)")


@click.command()
@click.option("--runners", type=click.IntRange(1, 64), metavar="N", help="Default: 1.")
def up(runners: int | None) -> None:
    """Start Postgres and the services in the background.

    If they are running and a key, a setting or the installed release has changed, they start anew.
    """
    _show(control.up(runners, say))


@click.command()
def down() -> None:
    """Stop the local stack, keeping its data."""
    say("stopped" if control.down() else "the local stack is not running")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(as_json: bool) -> None:
    """Show the local stack's services. Exits with 1 if it is not running."""
    state = control.running()
    if as_json:
        services = [
            {"role": each.role, "id": each.id, "pid": each.pid, "address": each.address}
            for each in (state.services if state else ())
            if each.address and each.find()
        ]
        out(json.dumps({"databaseUrl": state.database_url if state else "", "services": services}))
    elif state:
        _show(state)
    else:
        say("the local stack is not running; `tenure up` starts it")
    if state and is_other_release(state.settings):
        say("the stack runs another release than this command; `tenure up` restarts it", "yellow")
    raise click.exceptions.Exit(0 if state else FAILED)


def _show(state: State) -> None:
    rows = [[s.role, s.id, str(s.pid), s.address or "starting"] for s in state.services]
    out_table(["ROLE", "ID", "PID", "ADDRESS"], rows)
    say("database: " + PASSWORD.sub(r"\1\2***", state.database_url))


@click.command()
@click.argument("role", default="")
@click.option("-n", "--lines", type=click.IntRange(0), default=50, help="Of each. Default: 50.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing until Ctrl-C.")
def logs(role: str, lines: int, follow: bool) -> None:
    """Print the logs of the local stack's services, or of one role."""
    paths = sorted(path for path in log_folder().glob("*.log") if path.name.startswith(role))
    if not paths:
        say(f"there is no such log in {log_folder()}")
        raise click.exceptions.Exit(FAILED)
    with ExitStack() as stack:
        files = {path.stem: stack.enter_context(path.open(errors="replace")) for path in paths}
        most: int | None = lines
        while True:
            for name, file in files.items():
                for line in deque(file, most):
                    out(f"{name}: {line.rstrip()}")
            if not follow:
                return
            most = None
            time.sleep(0.2)
