"""The entry point. Every failure leaves here as one line and an exit code."""

import atexit
import gc
import itertools
import logging
import os
import re
import signal
import sys
from importlib import import_module

import click

# gRPC reads these when it is imported. Its own log lines would only repeat our errors.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

# Loaded on demand: most commands never need the services, which take a second to import.
MODULES = {
    "prompting": ["run"],
    "sessions": [
        "wait",
        "watch",
        "interrupt",
        "resume",
        "approve",
        "deny",
        "cancel",
        "compact",
        "rm",
    ],
    "branching": ["fork", "revert", "shell"],
    "reports": ["ls", "show", "log", "output", "explain", "trace"],
    "syncing": ["sync"],
    "local": ["up", "down", "status", "logs"],
    "deploy": ["serve", "migrate", "token", "prune", "leases"],
    "demo": ["demo"],
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in MODULES.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module, names in MODULES.items():
            if cmd_name in names:
                command: click.Command = getattr(import_module(f"tenure.cli.{module}"), cmd_name)
                return command
        return None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tenure")
def tenure() -> None:
    """Run LLM agent sessions that outlive the process, the machine and the context window."""


def _refuse_empty(arguments: list[str]) -> None:
    """An unset variable must not pass for a default, which may be every project."""
    options = itertools.takewhile(lambda argument: argument != "--", arguments)
    for before, argument in itertools.pairwise(["tenure", *options]):
        if not argument or re.fullmatch(r"--[\w-]+=", argument):
            raise click.UsageError(f"the value after {argument or before[:80]} is empty")


def main() -> None:
    # By default, collections take a quarter of a command's time, most of that at its exit.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)

    from tenure.cli.common import exit_code_of_error
    from tenure.cli.terminal import say
    from tenure.core.errors import TenureError

    logging.getLogger("opentelemetry").addHandler(logging.NullHandler())  # A collector is away.
    # Bytes that are not UTF-8 arrive as lone surrogates, which no message can hold.
    arguments = [os.fsencode(argument).decode(errors="replace") for argument in sys.argv[1:]]
    try:
        _refuse_empty(arguments)
        sys.exit(tenure.main(arguments, "tenure", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        message, code = error.format_message(), error.exit_code
    except TenureError as error:
        message, code = str(error), exit_code_of_error(error)
    except OSError as error:
        message, code = str(error), 1
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    say(f"tenure: {' '.join(message.split())}", "red")
    sys.exit(code)
