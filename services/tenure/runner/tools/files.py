"""`read`, `write` and `edit`."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pydantic import Field

from tenure.core import limits
from tenure.core.files import media_type
from tenure.core.permissions import is_secret
from tenure.runner.tools.base import (
    Effects,
    Image,
    PathTool,
    Scope,
    Stop,
    ToolError,
    is_binary,
    open_regular,
)

EDITED_BYTES = 32 * limits.MIB
NOTICE_BYTES = 120


class Read(PathTool):
    """Read a text file, an image or a PDF. Long text comes in parts that say where the next is."""

    tool_name = "read"
    read_only = True

    offset: int | None = Field(None, ge=0, description="The first line to read, from 1.")
    limit: int | None = Field(None, ge=1, description="How many lines to read.")

    async def run(self, scope: Scope) -> str:
        # Reading a small file takes less time than handing it to a thread.
        small = os.stat(scope.path).st_size <= limits.SHOWN_OUTPUT_BYTES
        return self.work(scope) if small else await super().run(scope)

    def work(self, scope: Scope) -> str:
        first, budget = self.offset or 1, scope.output_bytes - NOTICE_BYTES
        with open_regular(scope.path) as file:
            _skip_lines(file, first - 1, scope.stop)
            data = file.read(budget + 1)
            if first == 1 and media_type(data):
                data += file.read(limits.ATTACHED_BYTES)
                scope.effects.attach(os.path.basename(scope.path), data)
                return "The file follows."
        if is_binary(data):
            raise ToolError(f"{self.path} is not UTF-8 text")
        if not data and first > 1:
            raise ToolError(f"{self.path} has fewer than {first} lines")

        most = min(self.limit or limits.SHOWN_OUTPUT_LINES, limits.SHOWN_OUTPUT_LINES - 1)
        *lines, rest = data[:budget].split(b"\n", most)
        if len(data) <= budget and (len(lines) < most or not rest):
            return data.decode("utf-8-sig", "replace")
        if not lines:
            notice = f"[Line {first} is cut here. The next is at offset={first + 1}.]"
            return f"{rest.decode('utf-8-sig', 'ignore')}\n{notice}"
        text = b"\n".join(lines).decode("utf-8-sig", "replace")
        return f"{text}\n[The file goes on at offset={first + len(lines)}.]"


def _skip_lines(file: BinaryIO, count: int, stop: Stop) -> None:
    while count and (block := file.read(limits.MIB)):
        stop.check()
        if (found := block.count(b"\n")) >= count:
            file.seek(-len(block.split(b"\n", count)[-1]), os.SEEK_CUR)
            return
        count -= found


class Write(PathTool):
    """Create a file, and the folders above it, or replace all that it holds."""

    tool_name = "write"
    read_only = False

    content: str

    def work(self, scope: Scope) -> str:
        data = self.content.encode()
        replace_file(Path(scope.path), data, scope.effects)
        return f"Wrote {len(data)} bytes to {self.path}."


class Edit(PathTool):
    """Replace exact text in a file. The text must occur once, unless `all` is set."""

    tool_name = "edit"
    read_only = False

    old: str = Field(min_length=1, description="The text to replace, with its whitespace.")
    new: str
    all: bool = Field(False, description="Replace every occurrence.")

    def work(self, scope: Scope) -> str:
        # Bytes, so that all that is not replaced stays as it was, whatever its encoding.
        with open_regular(scope.path) as file:
            data = file.read(EDITED_BYTES + 1)
        if len(data) > EDITED_BYTES:
            raise ToolError(f"{self.path} is over the 32 MiB that edit takes")

        old, new = self.old.encode(), self.new.encode()
        # Models write line feeds, whatever the file has.
        mostly_crlf = 2 * data.count(b"\r\n") > data.count(b"\n")
        if _crlf(old) in data and (mostly_crlf or old not in data):
            old, new = _crlf(old), _crlf(new)
        count = data.count(old)
        if count == 0:
            raise ToolError(f"`old` does not occur in {self.path}; read the file again")
        if count > 1 and not self.all:
            raise ToolError(f"`old` occurs {count} times in {self.path}; give more of it, or `all`")
        if len(data) + count * (len(new) - len(old)) > 2 * EDITED_BYTES:
            raise ToolError(f"the edit would make {self.path} larger than 64 MiB")
        replace_file(Path(scope.path), data.replace(old, new), scope.effects)
        return f"Made {count} replacement{'s' * (count > 1)} in {self.path}."


def _crlf(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")


def can_keep(path: Path, effects: Effects) -> bool:
    """Whether what the file holds now could be stored."""
    if not os.path.lexists(path):
        return True
    size = path.lstat().st_size
    fits = size <= limits.SNAPSHOT_FILE_BYTES and effects.has_room(str(path), size)
    # Consent to write a secret is not consent to copy the old one into the database.
    return fits and not is_secret(str(path)) and os.access(path, os.R_OK)


@contextmanager
def _recorded(path: Path, after: bytes | None, effects: Effects) -> Iterator[None]:
    before, recordable = None, effects.tracks_files and can_keep(path, effects)
    if recordable and os.path.lexists(path):
        with open_regular(str(path)) as file:
            before = Image(file.read(), stat.S_IMODE(os.fstat(file.fileno()).st_mode))
    yield
    if recordable and (before and before.data) != after:
        effects.changed(str(path), before, after)
    elif effects.tracks_files and not recordable:
        effects.ended.changes_unknown = f"{path} is secret, unreadable or over 8 MiB"


def remove_file(path: Path, effects: Effects) -> None:
    with _recorded(path, None, effects):
        path.unlink()


def replace_file(path: Path, data: bytes, effects: Effects, new_mode: int | None = None) -> None:
    """Put the content in place whole, so that no crash leaves half a file.

    A file that exists keeps its mode. One that is made has `new_mode`, or the usual one.
    """
    try:
        before = path.lstat()
    except FileNotFoundError:
        before = None
        path.parent.mkdir(parents=True, exist_ok=True)
    if before and not stat.S_ISREG(before.st_mode):
        raise ToolError(f"{path} is not a regular file")
    if before and not os.access(path, os.W_OK):
        raise ToolError(f"{path} is read-only")

    draft = path.with_name(f".tenure-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            if before:
                if os.geteuid() == 0:
                    os.fchown(file.fileno(), before.st_uid, before.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(before.st_mode))
            elif new_mode is not None:
                os.fchmod(file.fileno(), new_mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with _recorded(path, data, effects):
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
