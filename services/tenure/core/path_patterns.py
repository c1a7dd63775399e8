"""Holding a path against the pattern of a permission rule."""

import posixpath
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase, translate
from functools import lru_cache
from itertools import product

import bracex

MAX_ALTERNATIVES = 256
MAX_DOUBLE_STARS = 4
_DOUBLE_STAR = re.compile(r"(?<![^/])\*\*/")


def matches(text: str, pattern: str) -> bool:
    """`*` stands for any text, and nothing else is special."""
    return fnmatchcase(text, _only_stars(pattern))


@dataclass(frozen=True)
class PathPattern:
    absolute: list[re.Pattern[str]]
    relative: list[re.Pattern[str]]  # To the session's directory.
    outside: list[re.Pattern[str]]  # For absolute paths that are not in that directory.

    def covers(self, path: str, relative_path: str | None) -> bool:
        """`relative_path` is None if the path is outside the session's directory."""
        if relative_path is None:
            return _any_covers(self.absolute + self.outside, path)
        return _any_covers(self.absolute, path) or _any_covers(self.relative, relative_path)


@lru_cache(maxsize=4096)
def compile_pattern(pattern: str, directory: str, *, broadly: bool) -> PathPattern:
    """`broadly` is for rules that stop a call: where a pattern has two readings, both hold.

    `[id]` is then a folder's name and also a set of letters, `**/` also reaches files outside the
    session's directory, and a pattern also means what it would in a `.gitignore` there.
    """
    compiled = PathPattern([], [], [])
    spellings = alternatives(pattern)
    if broadly:
        spellings |= {_as_in_gitignore(spelling) for spelling in spellings}
    for spelling in spellings:
        spelling = posixpath.normpath(re.sub("^/+", "/", spelling))
        if spelling.partition("/")[0] in (".", ".."):
            spelling = posixpath.normpath(f"{directory}/{spelling}")
        group = compiled.absolute if spelling.startswith("/") else compiled.relative
        spelling = spelling.rstrip("/")
        globs = {_only_stars(spelling), spelling} if broadly else {_only_stars(spelling)}
        # A rule about a folder is about all that is in it.
        expressions = [re.compile(translate(glob + end)) for glob in globs for end in ("", "/*")]
        group += expressions
        if broadly and pattern.startswith("**/"):
            compiled.outside.extend(expressions)
    return compiled


def alternatives(pattern: str) -> set[str]:
    """The pattern with `{a,b}` and `**/` spelled out. Raises ValueError if they are too many."""
    try:
        expanded = {pattern, *bracex.expand(pattern, keep_escapes=True, limit=MAX_ALTERNATIVES)}
    except bracex.ExpansionLimitException:
        raise ValueError(f"it has over {MAX_ALTERNATIVES} alternatives") from None
    spellings = set()
    for each in expanded:
        first, *rest = _DOUBLE_STAR.split(each)
        if len(rest) > MAX_DOUBLE_STARS:
            raise ValueError(f"it has ** more than {MAX_DOUBLE_STARS} times")
        for choice in product(*([part, f"*/{part}"] for part in rest)):  # No folders, or some.
            spellings.add(first + "".join(choice))
    return spellings


def _as_in_gitignore(spelling: str) -> str:
    """A bare name is at any depth, and one leading slash stands for the session's directory."""
    name = spelling.rstrip("/")
    if name in ("", ".", "..") or name.startswith("//"):
        return spelling
    return name.removeprefix("/") if "/" in name else f"*/{name}"


def _only_stars(pattern: str) -> str:
    return pattern.replace("[", "[[]").replace("?", "[?]")


def _any_covers(expressions: list[re.Pattern[str]], path: str) -> bool:
    # With the slash, a rule about all that is in a folder is about the folder too.
    return any(each.match(path) or each.match(f"{path}/") for each in expressions)
