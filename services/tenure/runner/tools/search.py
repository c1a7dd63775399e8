"""`glob` and `grep`. Patterns run on RE2, whose time is linear whatever the pattern."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import bracex
import pathspec
import re2
from pydantic import Field

from tenure.core.encoding import NotText
from tenure.core.permissions import is_secret
from tenure.runner.tools.base import PathTool, Scope, ToolError, open_regular
from tenure.runner.tools.pools import Steps, run_in_slices
from tenure.runner.tools.text_files import BLOCK, TextBlocks
from tenure.runner.tools.walk import Skip, Skipped, shown, valid, walk

MAX_RESULTS = 10_000
SEARCH_S = 60
LINE_BYTES = 500
# In a pattern: an escape, a class of characters, or any other one character.
PATTERN_PART = re.compile(r"\\.[?*]?|\[\^?\]?(?:\\.|[^]\\])*\]?|.", re.DOTALL)


class Full(Exception):
    """The search has as many results as it may give."""


class Results:
    def __init__(self, directory: str) -> None:
        self.lines: list[str] = []
        self.skipped = Skipped(directory)
        self._directory = directory

    def add(self, path: str, detail: str = "") -> None:
        if len(self.lines) == MAX_RESULTS:
            self.lines.append(f"[There are more than {MAX_RESULTS} results; narrow the search.]")
            raise Full
        self.lines.append(shown(path, self._directory) + detail)


class Search(PathTool):
    read_only = True

    async def run(self, scope: Scope) -> str:
        results = Results(scope.permissions.directory)

        def check(worked_s: float) -> None:
            scope.stop.check()
            if worked_s > SEARCH_S:
                so_far = "\n".join(results.lines)
                raise ToolError(f"the search took over {SEARCH_S} s; narrow it", so_far)

        return await run_in_slices(scope.library.session.id, self._report(scope, results), check)

    def _report(self, scope: Scope, results: Results) -> Steps[str]:
        with suppress(Full):
            yield from self.search(scope, results)
        notes = results.skipped.notes(found_any=bool(results.lines))
        return "\n".join([*(results.lines or [self.nothing_found()]), *notes])

    def search(self, scope: Scope, results: Results) -> Steps[None]:
        raise NotImplementedError

    def nothing_found(self) -> str:
        raise NotImplementedError


class Glob(Search):
    """List files by a pattern such as `*.py` (at any depth) or `src/**/*.{ts,tsx}`.

    `.git` and files that git ignores are left out.
    """

    tool_name = "glob"

    pattern: str = Field(min_length=1, max_length=1000)
    path: str = Field(".", description="The folder to look in.")

    def search(self, scope: Scope, results: Results) -> Steps[None]:
        def visit(entry: os.DirEntry[str]) -> Steps[None]:
            results.add(entry.path)
            yield

        wanted = _matcher(self.pattern, scope.path)
        return walk(scope.path, scope.permissions, wanted, visit, results.skipped)

    def nothing_found(self) -> str:
        return "No files match."


def _matcher(pattern: str, folder: str) -> Callable[[str], bool]:
    root = folder.rstrip("/") + "/"
    try:
        patterns = bracex.expand(pattern, keep_escapes=True, limit=100)
        spec = pathspec.PathSpec.from_lines("gitignore", [_as_rule(p, root) for p in patterns])
    except (ValueError, re.error, re2.error, bracex.ExpansionLimitException) as error:
        raise ToolError(f"the pattern is not valid: {error}") from None
    return lambda path: spec.match_file(valid(path.removeprefix(root)))


def _as_rule(pattern: str, root: str) -> str:
    """The pattern as a line of a `.gitignore` in `root`. Refuses what could never match there."""
    for prefix in (root, "./"):
        if pattern.startswith(prefix):
            pattern = "/" + pattern.removeprefix(prefix)
            break
    else:
        first = pattern.lstrip("/").partition("/")[0]
        if pattern.startswith("/") and first and not os.path.lexists(root + first):
            is_absolute = os.path.lexists(f"/{first}")
        else:
            is_absolute = pattern.startswith("~/")
        if is_absolute:
            raise ToolError(f"the pattern leads out of {root}; give that folder as `path`")
    if {"..", ".git"} & set(pattern.split("/")):
        raise ToolError("a pattern cannot lead into `..` or `.git`; give that folder as `path`")
    if pattern.startswith("!"):
        raise ToolError("a pattern cannot be negated; for a name that begins with `!`, write `\\!`")
    return "\\" * pattern.startswith("#") + pattern


class Grep(Search):
    """Search files for lines that match a regular expression (RE2 syntax).

    Binary files, `.env` files, `.git` and files that git ignores are left out.
    """

    tool_name = "grep"

    pattern: str = Field(min_length=1)
    path: str = Field(".", description="The folder or the file to search.")
    include: str = Field("", max_length=1000, description="Only files like this, such as `*.py`.")
    ignore_case: bool = False

    def search(self, scope: Scope, results: Results) -> Steps[None]:
        regex = self._compile()
        if os.path.isdir(scope.path):
            wanted = _matcher(self.include, scope.path) if self.include else lambda _: True
            visit = partial(_search_entry, regex, results)
            yield from walk(scope.path, scope.permissions, wanted, visit, results.skipped)
            return
        try:
            yield from _search_file(regex, results, scope.path)
        except NotText as why:
            raise ToolError(f"{self.path} {why}", "\n".join(results.lines)) from None

    def nothing_found(self) -> str:
        parts = PATTERN_PART.findall(self.pattern)
        if {"\n", r"\n", r"\r"} & set(parts):
            return "No lines match. Each line is searched alone, so a line end matches nothing."
        if r"\|" in parts:
            return r"No lines match. In RE2, `\|` is a literal bar, and `|` means or."
        return "No lines match."

    def _compile(self) -> Any:
        options = re2.Options()
        options.log_errors, options.never_nl, options.never_capture = False, True, True
        options.case_sensitive = not self.ignore_case
        try:
            return re2.compile(b"(?m)" + self.pattern.encode(), options)
        except re2.error as error:
            raise ToolError(f"the pattern is not valid: {os.fsdecode(error.args[0])}") from None


def _search_entry(regex: Any, results: Results, entry: os.DirEntry[str]) -> Steps[None]:
    if entry.is_symlink():
        results.skipped.add(Skip.LINK, entry.path)
    elif is_secret(entry.path):
        results.skipped.add(Skip.SECRET, entry.path)
    elif entry.is_file():  # Pipes and devices hold no text.
        try:
            yield from _search_file(regex, results, entry.path)
        except NotText:
            results.skipped.add(Skip.BINARY, entry.path)
        except (OSError, ToolError):
            results.skipped.add(Skip.UNREADABLE, entry.path)


def _search_file(regex: Any, results: Results, path: str) -> Steps[None]:
    first_line, split_a_line = 1, False
    with open_regular(path) as file:
        blocks = TextBlocks(file)
        for text in blocks:
            # So that `$` works in files saved on Windows.
            block = text.encode().replace(b"\r\n", b"\n")
            for index, line in _matching_lines(regex, block):
                results.add(path, f":{first_line + index}:{line}")
            first_line += block.count(b"\n")
            split_a_line |= len(text) > BLOCK and not text.endswith("\n")
            yield
    if blocks.lossy:
        results.skipped.add(Skip.UNDECODABLE, path)
    if split_a_line:
        results.skipped.add(Skip.LONG_LINE, path)


def _matching_lines(regex: Any, block: bytes) -> Iterator[tuple[int, str]]:
    """Each with its index in the block. Of a long line, only the part around the match."""
    position = index = 0
    while position < len(block) and (match := regex.search(block, position)):
        start = block.rfind(b"\n", 0, match.start()) + 1
        if start == len(block):
            return
        end = block.find(b"\n", match.start()) % (len(block) + 1)
        index += block.count(b"\n", position, start)
        left = max(start, min(match.start() - LINE_BYTES // 2, end - LINE_BYTES))
        right = min(end, left + LINE_BYTES)
        # Only a character that a cut went through can be invalid.
        part = block[left:right].decode(errors="ignore")
        yield index, "…" * (left > start) + part + "…" * (right < end)
        position, index = end + 1, index + 1
