"""`glob` and `grep`. Patterns run on RE2, whose time is linear whatever the pattern."""

import itertools
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import bracex
import pathspec
import re2
from pydantic import Field

from tenure.core import limits
from tenure.core.permissions import is_secret, is_within
from tenure.runner.tools.base import PathTool, Scope, ToolError, is_binary, open_regular

MAX_RESULTS = 10_000
SEARCH_S = 60
LINE_BYTES = 500
BLOCK_BYTES = 4 * limits.MIB

Ignores = list[tuple[str, pathspec.GitIgnoreSpec]]


class Glob(PathTool):
    """List files by a pattern such as `*.py` (at any depth) or `src/**/*.{ts,tsx}`.

    Files that git ignores are left out.
    """

    tool_name = "glob"
    read_only = True

    pattern: str = Field(min_length=1, max_length=1000)
    path: str = Field(".", description="The folder to look in.")

    def work(self, scope: Scope) -> str:
        root = scope.path.rstrip("/") + "/"
        try:
            patterns = bracex.expand(self.pattern, keep_escapes=True, limit=100)
            wanted = pathspec.PathSpec.from_lines("gitignore", (_rooted(p, root) for p in patterns))
        except (ValueError, bracex.ExpansionLimitException) as error:
            raise ToolError(f"the pattern is not valid: {error}") from None
        found = (p for p in _walk(scope) if wanted.match_file(_valid(p.removeprefix(root))))
        return _report((_shown(path, scope) for path in found), "No files match.")


def _rooted(pattern: str, root: str) -> str:
    """A pattern that begins with its folder, as one that is anchored there."""
    for prefix in (root, "./"):
        if pattern.startswith(prefix):
            return "/" + pattern.removeprefix(prefix)
    return pattern


class Grep(PathTool):
    """Search files for lines that match a regular expression (RE2 syntax; `(?i)` ignores case).

    Binary files, `.env` files and files that git ignores are left out.
    """

    tool_name = "grep"
    read_only = True

    pattern: str = Field(min_length=1)
    path: str = Field(".", description="The folder or the file to search.")

    def work(self, scope: Scope) -> str:
        options = re2.Options()
        options.log_errors, options.never_nl, options.never_capture = False, True, True
        try:
            regex = re2.compile(b"(?m)" + self.pattern.encode(), options)
        except re2.error as error:
            raise ToolError(f"the pattern is not valid: {os.fsdecode(error.args[0])}") from None
        if os.path.isdir(scope.path):
            return _report(_search_folder(regex, scope), "No lines match.")
        return _report(_search_file(regex, scope.path, scope), "No lines match.")


def _search_folder(regex: Any, scope: Scope) -> Iterator[str]:
    for path in _walk(scope):
        if not is_secret(path):
            # Links, pipes and unreadable files are passed over; being stopped is not.
            with suppress(OSError, ToolError):
                yield from _search_file(regex, path, scope)


def _search_file(regex: Any, path: str, scope: Scope) -> Iterator[str]:
    with open_regular(path) as file:
        number = 1
        while block := file.read(BLOCK_BYTES) + file.readline(BLOCK_BYTES):
            scope.stop.check()
            if is_binary(block):
                return
            # So that `^` and `$` work in files saved on Windows.
            block = block.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
            position = 0
            while position < len(block) and (match := regex.search(block, position)):
                start = block.rfind(b"\n", 0, match.start()) + 1
                if start == len(block):
                    break
                end = block.find(b"\n", match.start()) % (len(block) + 1)
                number += block.count(b"\n", position, start)
                start = max(start, min(match.start() - LINE_BYTES // 2, end - LINE_BYTES))
                line = block[start : min(end, start + LINE_BYTES)].decode(errors="replace")
                yield f"{_shown(path, scope)}:{number}:{line}"
                position, number = end + 1, number + (end < len(block))
            number += block.count(b"\n", position)


def _walk(scope: Scope) -> Iterator[str]:
    """The files under the call's path, folder by folder. Links are listed but not entered."""
    if not os.path.isdir(scope.path):
        raise ToolError(f"{scope.path} is not a directory")
    deadline = time.monotonic() + SEARCH_S
    folders = [(scope.path, _ignores_above(scope))]
    while folders:
        folder, ignores = folders.pop()
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError:
            continue
        ignores = ignores + _ignores_in(folder)
        below = []
        for entry in entries:
            scope.stop.check()
            if time.monotonic() > deadline:
                raise TimeoutError
            is_folder = entry.is_dir(follow_symlinks=False)
            if entry.name == ".git" or _ignored(entry.path + "/" * is_folder, ignores):
                continue
            if not is_folder:
                if not scope.permissions.hides(entry.path):
                    yield entry.path
            elif entry.path != scope.permissions.home:
                below.append((entry.path, ignores))
        folders += reversed(below)
    scope.stop.check()


def _ignores_above(scope: Scope) -> Ignores:
    """The rules between the session's directory and the call's path, unless they ignore that."""
    ignores: Ignores = []
    folder = scope.path
    while folder != scope.permissions.directory and is_within(folder, scope.permissions.directory):
        folder = folder.rpartition("/")[0] or "/"
        ignores = _ignores_in(folder) + ignores
    return [] if _ignored(scope.path + "/", ignores) else ignores


def _ignores_in(folder: str) -> Ignores:
    folder = folder.rstrip("/") + "/"
    try:
        with open_regular(folder + ".gitignore") as file:
            lines = file.read(limits.MIB).decode("utf-8-sig", "replace").splitlines()
        return [(folder, pathspec.GitIgnoreSpec.from_lines(lines))]
    except (OSError, ToolError, ValueError):
        return []


def _ignored(path: str, ignores: Ignores) -> bool:
    for folder, rules in reversed(ignores):  # The nearest file decides.
        if (verdict := rules.check_file(_valid(path.removeprefix(folder))).include) is not None:
            return verdict
    return False


def _valid(path: str) -> str:
    return path if path.isascii() else os.fsencode(path).decode(errors="replace")


def _shown(path: str, scope: Scope) -> str:
    return _valid(path.removeprefix(scope.permissions.directory + "/"))


def _report(results: Iterator[str], nothing: str) -> str:
    lines: list[str] = []
    try:
        lines.extend(itertools.islice(results, MAX_RESULTS + 1))
    except TimeoutError:
        raise ToolError(f"the search took over {SEARCH_S} s; narrow it", "\n".join(lines)) from None
    if len(lines) > MAX_RESULTS:
        lines[-1] = f"[There are more than {MAX_RESULTS} results; narrow the search.]"
    return "\n".join(lines) or nothing
