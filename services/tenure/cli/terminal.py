"""Writing for people and for programs. Text from a session never reaches a terminal as commands."""

import os
import re
import sys
from collections.abc import Sequence

import click
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message

# Control characters but for line feed and tab, and those that reorder text.
UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    return UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def out(text: str, end: str = "\n") -> None:
    """To standard output. A pipe gets the text as it is."""
    sys.stdout.write((visible(text) if sys.stdout.isatty() else text) + end)
    sys.stdout.flush()


def say(text: str, colour: str | None = None, end: str = "\n") -> None:
    """To standard error: dim, or in a colour, if that is a terminal."""
    text = visible(text)
    if sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
        text = click.style(text, fg=colour, dim=colour is None)
    sys.stderr.write(text + end)
    sys.stderr.flush()


def out_json(message: Message) -> None:
    out(MessageToJson(message, indent=None, always_print_fields_with_no_presence=True))


def out_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Aligned under a header in a terminal; in a pipe, only the rows, with tabs."""
    cells = [[visible(" ".join(cell.split())) for cell in row] for row in rows]
    if not sys.stdout.isatty():
        out("".join("\t".join(row) + "\n" for row in cells), end="")
        return
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    for row in [header, *cells]:
        out("  ".join(map(str.ljust, row, widths)).rstrip())
