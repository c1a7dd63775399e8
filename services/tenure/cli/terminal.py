"""Writing for people and for programs. Text from a session never reaches a terminal as commands."""

import os
import re
import sys
import time
from collections.abc import Sequence
from typing import Self

import click
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message

# Control characters but for line feed and tab, and those that reorder text.
UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    return UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def exact(text: str) -> str:
    """For what is to be approved: also carriage returns, and characters with no shape, as text."""
    return "".join(
        char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text
    )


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


class Progress:
    """A line on standard error for work that turns out to be long. A terminal has it rewritten."""

    def __init__(self) -> None:
        self._in_place = sys.stderr.isatty()
        self._due = time.monotonic() + 0.5
        self._shown = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._clear()

    def show(self, text: str) -> None:
        if time.monotonic() >= self._due:
            self._clear()
            say(text, end="" if self._in_place else "\n")
            self._due, self._shown = time.monotonic() + (0.1 if self._in_place else 5), True

    def _clear(self) -> None:
        if self._shown and self._in_place:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()
