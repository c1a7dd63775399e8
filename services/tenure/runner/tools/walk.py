"""Goes through the files under a folder, and keeps track of what it passes over."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable
from enum import Enum

from tenure.core.permissions import Permissions, is_within
from tenure.runner.tools.base import ToolError
from tenure.runner.tools.gitignore import ignored_under
from tenure.runner.tools.pools import Steps

NAMED = 8


class Skip(Enum):
    IGNORED = "ignored by git"
    LINK = "links"
    SECRET = "secret"
    BINARY = "binary"
    FORBIDDEN = "kept from searches by the permission rules"
    UNREADABLE = "unreadable"
    UNDECODABLE = "bytes that do not fit the file's encoding"
    LONG_LINE = "matches across the parts of a line of over 4 MiB"


# Every search passes over the other kinds, so they are worth a word only if nothing is found.
SURPRISING = (Skip.UNREADABLE, Skip.UNDECODABLE, Skip.LONG_LINE)


class Skipped:
    """What a search did not look at."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._counts = Counter[Skip]()
        self._names = defaultdict[Skip, list[str]](list)

    def add(self, why: Skip, path: str) -> None:
        self._counts[why] += 1
        if len(self._names[why]) < NAMED and why is not Skip.FORBIDDEN:
            self._names[why].append(shown(path, self._directory))

    def notes(self, *, found_any: bool) -> list[str]:
        kinds = [why for why in Skip if self._counts[why] and (why in SURPRISING or not found_any)]
        notes = [f"[Not searched, {why.value}: {self._listing(why)}]" for why in kinds]
        if Skip.IGNORED in kinds or Skip.LINK in kinds:
            notes.append("[To search a link or what git ignores, give it as `path`.]")
        return notes

    def _listing(self, why: Skip) -> str:
        names, count = self._names[why], self._counts[why]
        if not names:
            return f"{count} of the files"
        return ", ".join(names) + f" and {count - len(names)} more" * (count > len(names))


def walk(
    top: str,
    permissions: Permissions,
    wanted: Callable[[str], bool],
    visit: Callable[[os.DirEntry[str]], Steps[None]],
    skipped: Skipped,
) -> Steps[None]:
    """Visit the wanted files, folder by folder. Links are visited but not entered."""
    if not os.path.isdir(top):
        raise ToolError(
            f"{top} " + ("is not a directory" if os.path.exists(top) else "does not exist")
        )
    project = permissions.directory if is_within(top, permissions.directory) else top
    folders = [(top, set[str]())]
    while folders:
        folder, ignored = folders.pop()
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError:
            skipped.add(Skip.UNREADABLE, f"{folder}/")
            continue
        if folder == top or any(entry.name == ".git" for entry in entries):
            ignored = yield from ignored_under(folder, project)
        below = []
        for entry in entries:
            yield
            if entry.name == ".git" or entry.path == permissions.home:
                continue
            if entry.is_dir(follow_symlinks=False):
                if entry.path in ignored:
                    skipped.add(Skip.IGNORED, f"{entry.path}/")
                else:
                    below.append((entry.path, ignored))
            elif not wanted(entry.path):
                if entry.is_symlink() and os.path.isdir(entry.path):
                    skipped.add(Skip.LINK, entry.path)
            elif permissions.hides(entry.path):
                skipped.add(Skip.FORBIDDEN, entry.path)
            elif entry.path in ignored:
                skipped.add(Skip.IGNORED, entry.path)
            else:
                yield from visit(entry)
        folders += reversed(below)


def valid(path: str) -> str:
    """A file's name need not be UTF-8."""
    return path if path.isascii() else os.fsencode(path).decode(errors="replace")


def shown(path: str, directory: str) -> str:
    return valid(path.removeprefix(f"{directory}/"))
