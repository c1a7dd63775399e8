"""`read`, `write` and `edit`."""

import io
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import Field

from tenure.core import limits
from tenure.core.edits import EDITED_BYTES, EditRefused, NoMatch, edited, in_style_of, rewritten
from tenure.core.encoding import LEGACY_ENCODINGS, NotText, TextFile, decode
from tenure.core.files import media_type
from tenure.core.near_match import describe_near_match
from tenure.core.permissions import Verdict, is_secret
from tenure.runner.tools.base import Effects, Image, PathTool, Scope, ToolError, open_regular
from tenure.runner.tools.page_cache import read_if_cached
from tenure.runner.tools.pools import FILES, Steps, run_in_place, run_in_slices
from tenure.runner.tools.text_files import TextBlocks

NOTICE_BYTES = 240
NOTICE_LINES = 1


class Read(PathTool):
    """Read a text file, an image or a PDF. Long text comes in parts that say where the next is."""

    tool_name = "read"
    read_only = True

    offset: int | None = Field(None, ge=0, description="The first line to read, from 1.")
    limit: int | None = Field(None, ge=1, description="How many lines to read.")
    column: int | None = Field(None, ge=0, description="Where in a very long line to go on.")

    async def run(self, scope: Scope) -> str:
        if (data := read_if_cached(scope.path)) is not None:
            return run_in_place(self._read(scope, io.BufferedReader(io.BytesIO(data))))
        # Most reads end within their first slice, and so never wait behind a search.
        return await run_in_slices(
            scope.library.session.id, self._read(scope), lambda _: scope.stop.check(), first=FILES
        )

    def _read(self, scope: Scope, cached: io.BufferedReader | None = None) -> Steps[str]:
        budget = scope.output_bytes - NOTICE_BYTES
        with cached or open_regular(scope.path) as file:
            if media_type(file.peek()):
                data = file.read(limits.ATTACHED_BYTES + 1)
                scope.effects.attach(os.path.basename(scope.path), data)
                return "The file follows."
            try:
                blocks = TextBlocks(file)
                text = yield from self._from_offset(iter(blocks), budget)
            except NotText as why:
                raise ToolError(f"{self.path} {why}") from None
        part, notices = self._first_part(text, budget)
        encoding = blocks.start.encoding
        if blocks.lossy and "\ufffd" in part:
            notices.append(f"[\ufffd stands for bytes that are not {encoding}.]")
        elif encoding in LEGACY_ENCODINGS and not part.isascii():
            notices.append(f"[The file is not valid UTF-8, and is shown as {encoding}.]")
        return f"{part}\n{' '.join(notices)}" if notices else part

    def _from_offset(self, blocks: Iterator[str], size: int) -> Steps[str]:
        """The text from the call's line and column on: all of it, or over `size` characters."""
        line, column = self.offset or 1, self.column or 1
        lines_left, columns_left, text = line - 1, column - 1, ""
        for block in blocks:
            if lines_left:
                skipped = min(lines_left, block.count("\n"))
                lines_left -= skipped
                block = "" if lines_left else block.split("\n", skipped)[-1]
            if block.find("\n", 0, columns_left) >= 0:
                break
            text += block[columns_left : columns_left + size + 1]
            columns_left = max(0, columns_left - len(block))
            if len(text) > size:
                break
            yield
        if not text and column > 1 and not lines_left:
            raise ToolError(f"line {line} of {self.path} has fewer than {column} characters")
        if not text and line > 1:
            raise ToolError(f"{self.path} has fewer than {line} lines")
        return text

    def _first_part(self, text: str, budget: int) -> tuple[str, list[str]]:
        """As much as one call may give, and where the rest is."""
        first = self.offset or 1
        most = limits.SHOWN_OUTPUT_LINES - NOTICE_LINES
        most = min(self.limit or most, most)
        # Only a character that the cut went through can be invalid.
        fitting = text.encode()[:budget].decode(errors="ignore")
        *lines, rest = fitting.split("\n", most)
        if fitting == text and (len(lines) < most or not rest):
            return text, []
        if not lines:
            column = (self.column or 1) + len(rest)
            return rest, [f"[The line goes on at offset={first}, column={column}.]"]
        return "\n".join(lines), [f"[The file goes on at offset={first + len(lines)}.]"]


class FileWriter(PathTool):
    """A tool that gives one file new bytes."""

    read_only = False

    async def run(self, scope: Scope) -> str:
        return await scope.in_thread(self.work, scope)

    def work(self, scope: Scope) -> str:
        if os.path.realpath(scope.path) != scope.path:
            raise ToolError(f"Nothing was written: {self.path} now leads through a new link.")
        data, report = self.outcome(scope.path)
        scope.stop.check()  # It may have waited for a thread since it was last asked.
        replace_file(Path(scope.path), data, scope.effects)
        return report

    def outcome(self, path: str) -> tuple[bytes, str]:
        """What the file is to hold, and what the model is then told. This changes nothing."""
        raise NotImplementedError


class Write(FileWriter):
    """Create a file, and the folders above it, or replace all that it holds."""

    tool_name = "write"

    content: str

    def outcome(self, path: str) -> tuple[bytes, str]:
        before, note = _sample_of(path), ""
        try:
            data = rewritten(before, self.content)
        except EditRefused as why:
            raise ToolError(f"{self.path} was not changed: {why}") from None
        if data is None:
            data = in_style_of(before, self.content).encode()
            note = f" It is now UTF-8, because it could not safely be kept in {before.encoding}."
        return data, f"Wrote {len(data)} bytes to {self.path}.{note}"


def _sample_of(path: str) -> TextFile:
    """Enough of a file to show how it is saved. One that has no text to go by is like a new one."""
    try:
        with open_regular(path) as file:
            return TextBlocks(file).start
    except (FileNotFoundError, PermissionError, NotText):
        return TextFile("")


class _Missed(ToolError):
    """An edit's `old` is not in the file."""

    def __init__(self, path: str, file: TextFile) -> None:
        super().__init__(f"`old` does not occur in {path}.")
        self.file = file


class Edit(FileWriter):
    """Replace exact text in a file. The text must occur once, unless `all` is set."""

    tool_name = "edit"

    old: str = Field(min_length=1, description="The text to replace, with its whitespace.")
    new: str
    all: bool = Field(False, description="Replace every occurrence.")

    def work(self, scope: Scope) -> str:
        try:
            return super().work(scope)
        except _Missed as missed:
            # A near match quotes the file, and consent to edit it is not consent to read it.
            named = os.path.normpath(self.full_path(scope.permissions.directory))
            reading = scope.permissions.judge_path("read", scope.path, named=named, read_only=True)
            if reading is not Verdict.ALLOW:
                raise
            near = describe_near_match(missed.file.lines_text, self.old)
        advice = "" if near else ", and nor does anything like it; read the file again"
        raise ToolError(f"`old` does not occur in {self.path}{advice}.", near)

    def outcome(self, path: str) -> tuple[bytes, str]:
        with open_regular(path) as opened:
            data = opened.read(EDITED_BYTES + 1)
        if len(data) > EDITED_BYTES:
            raise ToolError(f"{self.path} is over the 32 MiB that edit takes")
        try:
            file = decode(data)
            data, count = edited(file, self.old, self.new, every=self.all)
        except NotText as why:
            raise ToolError(f"{self.path} {why}") from None
        except NoMatch:
            raise _Missed(self.path, file) from None
        except EditRefused as why:
            raise ToolError(f"{self.path} was not changed: {why}") from None
        return data, f"Made {count} replacement{'s' * (count > 1)} in {self.path}."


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
