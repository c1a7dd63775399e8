"""Showing a person all of what they are asked to allow."""

import shutil
from collections.abc import Iterator

from tenure import v1 as pb
from tenure.cli.terminal import exact, say
from tenure.client import Client, TenureError

COLOURS = {"-": "red", "+": "green", "@": "cyan"}


async def show_approval(client: Client, session_id: str, approval: pb.Approval) -> int:
    """Nothing is shortened. Returns the number of rows that it takes on the terminal."""
    diff = await client.diff(session_id, approval)
    say(heading := approval_heading(approval), "yellow")
    lines = list(diff_lines(diff))
    for line in lines:
        say(f"  {line}", COLOURS.get(line[0]))
    return sum(map(_rows, [*heading.split("\n"), *(f"  {line}" for line in lines)]))


def _rows(line: str) -> int:
    """A long line wraps, so white space alone can push the start of a command off the screen."""
    return 1 + max(len(line.expandtabs()) - 1, 0) // shutil.get_terminal_size().columns


async def show_past_approval(client: Client, session_id: str, approval: pb.Approval) -> None:
    """For one that may have been answered, when a subagent's diff can be out of reach."""
    try:
        await show_approval(client, session_id, approval)
    except TenureError as error:
        if not is_gone(error):
            raise
        say(approval_heading(approval), "yellow")


def is_gone(error: TenureError) -> bool:
    return error.reason in (pb.ERROR_REASON_CONTENT_NOT_FOUND, pb.ERROR_REASON_SESSION_NOT_FOUND)


def approval_heading(approval: pb.Approval) -> str:
    return f"{approval.tool} needs approval: {exact(approval.subject)}"


def diff_lines(diff: str) -> Iterator[str]:
    """Without the file's name. Carriage returns show, unless all lines have one."""
    lines = diff.split("\n")[2:-1]
    of_the_file = [line for line in lines if line.startswith((" ", "-", "+"))]
    all_crlf = all(line.endswith("\r") for line in of_the_file)
    for line in lines:
        yield exact(line.removesuffix("\r") if all_crlf else line)
    if diff and not lines:
        yield "(an empty file)" if diff.startswith("--- /dev/null\n") else "(no change)"
