"""What a tool may do: by the rules of the config or, where none applies, by default."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple, Self

from tenure.core.command_lines import plain_commands, possible_commands

RULE = re.compile(r"([A-Za-z0-9_*-]+)(?:\((.+)\))?", re.DOTALL)
# Whose rules hold for a tool beside its own. Otherwise one would be a way round the other.
KIN = {"grep": "read", "glob": "read", "write": "edit", "edit": "write"}


class Verdict(IntEnum):
    """From the mildest to the strictest."""

    ALLOW = auto()
    ASK = auto()
    DENY = auto()


class Rule(NamedTuple):
    verdict: Verdict
    tool: str
    pattern: str | None  # None: any call of the tool.

    @classmethod
    def parse(cls, verdict: Verdict, text: str) -> Self:
        parts = RULE.fullmatch(text)
        assert parts is not None
        return cls(verdict, parts[1], parts[2])


def is_within(path: str, directory: str) -> bool:
    return f"{path}/".startswith(directory.rstrip("/") + "/")


def is_secret(path: str) -> bool:
    name = path.rpartition("/")[2].lower()  # Some file systems ignore case.
    return name == ".env" or name.startswith(".env.")


def matches(text: str, pattern: str) -> bool:
    """`*` stands for any text, and nothing else is special."""
    return fnmatchcase(text, pattern.replace("[", "[[]").replace("?", "[?]"))


@dataclass(frozen=True)
class Permissions:
    directory: str
    home: str  # Tenure's own: it holds the database and the tokens.
    references: tuple[str, ...] = ()  # Other directories that the config offers for reading.
    # The rules of the session's agent, and of each agent above it. The strictest verdict holds.
    lineage: Sequence[Sequence[Rule]] = ((),)

    def offers(self, tool: str) -> bool:
        every = (rule for rules in self.lineage for rule in _about(tool, rules))
        return not any(rule.verdict is Verdict.DENY and rule.pattern is None for rule in every)

    def judge(self, tool: str, subject: str, default: Verdict) -> Verdict:
        def holds(rule: Rule) -> bool:
            return rule.pattern is None or matches(subject, rule.pattern)

        return max(_verdict(tool, rules, holds) or default for rules in self.lineage)

    def judge_path(self, tool: str, path: str, *, named: str, read_only: bool) -> Verdict:
        """`path` has its links resolved, and `named` has not: either may be what a rule means."""
        if is_within(path, self.home):
            return Verdict.DENY
        secret = is_secret(path) or is_secret(named)

        def holds(rule: Rule) -> bool:
            if rule.verdict is not Verdict.ALLOW:
                return self._covers(rule, path) or self._covers(rule, named)
            return self._covers(rule, path) and (not secret or ".env" in (rule.pattern or ""))

        offered = any(is_within(path, folder) for folder in (self.directory, *self.references))
        default = Verdict.ALLOW if read_only and offered and not secret else Verdict.ASK
        return max(_verdict(tool, rules, holds) or default for rules in self.lineage)

    def judge_command(self, line: str) -> Verdict:
        return max(_command_verdict(line, list(_about("bash", rules))) for rules in self.lineage)

    def hides(self, path: str) -> bool:
        """Whether a rule has a search of a folder pass over this file."""
        return any(self._covers(rule, path) for rule in self._against_reading)

    @cached_property
    def _against_reading(self) -> list[Rule]:
        every = (rule for rules in self.lineage for rule in _about("grep", rules))
        return [rule for rule in every if rule.verdict is not Verdict.ALLOW and rule.pattern]

    def _covers(self, rule: Rule, path: str) -> bool:
        if rule.pattern is None:
            return True
        pattern = posixpath.normpath(rule.pattern)
        if pattern.partition("/")[0] in (".", ".."):
            pattern = posixpath.normpath(f"{self.directory}/{pattern}")
        if not pattern.startswith("/"):
            if not is_within(path, self.directory):
                return False
            path = path.removeprefix(self.directory).lstrip("/")
        # A rule about a folder is about all that is in it, and the other way round.
        pattern = pattern.rstrip("/")
        return matches(path, pattern) or any(
            matches(f"{path}/", each) for each in (pattern, f"{pattern}/*")
        )


def _about(tool: str, rules: Sequence[Rule]) -> Iterator[Rule]:
    return (rule for rule in rules if matches(tool, rule.tool) or rule.tool == KIN.get(tool))


def _verdict(tool: str, rules: Sequence[Rule], holds: Callable[[Rule], bool]) -> Verdict | None:
    return max((rule.verdict for rule in _about(tool, rules) if holds(rule)), default=None)


def _command_verdict(line: str, rules: list[Rule]) -> Verdict:
    """One command is enough to stop a line. To allow it, every command must be allowed."""
    against = [rule for rule in rules if rule.verdict is not Verdict.ALLOW]
    possible = possible_commands(line) if against else []
    for rule in sorted(against, key=lambda rule: rule.verdict, reverse=True):
        if rule.pattern is None or any(_mentions(each, rule.pattern) for each in possible):
            return rule.verdict
    allowed = [rule.pattern or "*" for rule in rules if rule.verdict is Verdict.ALLOW]
    if "*" in allowed or (line in allowed and "*" not in line):
        return Verdict.ALLOW
    commands = plain_commands(line) if allowed else None
    if commands and all(any(_is(command, pattern) for pattern in allowed) for command in commands):
        return Verdict.ALLOW
    return Verdict.ASK


def _is(command: str, pattern: str) -> bool:
    return matches(command, pattern) or matches(f"{command} ", pattern)  # `git *` has `git`.


def _mentions(command: str, pattern: str) -> bool:
    """Also behind a wrapper or a path, as in `sudo rm` and `/bin/rm`."""
    return any(_is(command, before + pattern) for before in ("", "* ", "*/"))
