"""What a tool may do: by the rules of the config or, where none applies, by default."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property
from typing import NamedTuple, Self

from tenure.core import command_patterns, path_patterns
from tenure.core.command_lines import possible_commands
from tenure.core.path_patterns import matches

RULE = re.compile(r"([A-Za-z0-9_*-]+)(?:\((.+)\))?", re.DOTALL)
# A tool also obeys the rules of its kin here. Otherwise `grep` would show what `read` may not.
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
        return cls(verdict, parts[1], parts[2] and parts[2].strip())


def is_within(path: str, directory: str) -> bool:
    return f"{path}/".startswith(directory.rstrip("/") + "/")


def is_secret(path: str) -> bool:
    name = path.rpartition("/")[2].lower()  # Some file systems ignore case.
    return name == ".env" or name.startswith(".env.")


@dataclass(frozen=True)
class Permissions:
    directory: str
    home: str  # Tenure's own: it holds the database and the tokens.
    references: tuple[str, ...] = ()  # Other directories that the config offers for reading.
    # The rules of the session's agent, and of each agent above it. The strictest verdict holds.
    lineage: tuple[tuple[Rule, ...], ...] = ((),)

    def offers(self, tool: str) -> bool:
        every = (rule for rules in self.lineage for rule in _about(tool, rules))
        return not any(rule.verdict is Verdict.DENY and rule.pattern is None for rule in every)

    def judge(self, tool: str, subject: str, default: Verdict) -> Verdict:
        def holds(rule: Rule) -> bool:
            return rule.pattern is None or matches(subject, rule.pattern)

        return self._strictest(tool, holds, default)

    def judge_arguments(self, tool: str, value: object, written: str, default: Verdict) -> Verdict:
        """For an MCP or client tool. `value` is the JSON that the model has `written`, parsed."""
        meant = [
            json.dumps(value, ensure_ascii=False, separators=separators)
            for separators in ((", ", ": "), (",", ":"))
        ]

        def holds(rule: Rule) -> bool:
            # The text may repeat a key, of which the tool gets only the last value. So it can
            # stop a call, but cannot allow one.
            texts = meant if rule.verdict is Verdict.ALLOW else [*meant, written]
            return rule.pattern is None or any(matches(text, rule.pattern) for text in texts)

        return self._strictest(tool, holds, default)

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
        return self._strictest(tool, holds, default)

    def judge_command(self, line: str) -> Verdict:
        return max(_command_verdict(line, list(_about("bash", rules))) for rules in self.lineage)

    def hides(self, path: str) -> bool:
        """Whether a rule denies, or asks before, reading or searching this file."""
        return any(self._covers(rule, path) for rule in self._against_reading)

    @cached_property
    def _against_reading(self) -> list[Rule]:
        every = {
            rule
            for rules in self.lineage
            for tool in ("grep", "glob")
            for rule in _about(tool, rules)
        }
        return [rule for rule in every if rule.verdict is not Verdict.ALLOW and rule.pattern]

    def _strictest(self, tool: str, holds: Callable[[Rule], bool], default: Verdict) -> Verdict:
        return max(
            max((rule.verdict for rule in _about(tool, rules) if holds(rule)), default=default)
            for rules in self.lineage
        )

    def _covers(self, rule: Rule, path: str) -> bool:
        if rule.pattern is None:
            return True
        inside = is_within(path, self.directory)
        relative = path.removeprefix(self.directory).lstrip("/") if inside else None
        broadly = rule.verdict is not Verdict.ALLOW
        pattern = path_patterns.compile_pattern(rule.pattern, self.directory, broadly=broadly)
        return pattern.covers(path, relative)


def _about(tool: str, rules: Sequence[Rule]) -> Iterator[Rule]:
    return (rule for rule in rules if matches(tool, rule.tool) or rule.tool == KIN.get(tool))


def _command_verdict(line: str, rules: list[Rule]) -> Verdict:
    """One command is enough to stop a line. To allow it, every command must be allowed."""
    against = [rule for rule in rules if rule.verdict is not Verdict.ALLOW]
    possible = possible_commands(line) if against else []
    for rule in sorted(against, key=lambda rule: rule.verdict, reverse=True):
        if rule.pattern is None or command_patterns.may_run(line, possible, rule.pattern):
            return rule.verdict
    allowed = [
        "*" if rule.pattern is None else rule.pattern
        for rule in rules
        if rule.verdict is Verdict.ALLOW
    ]
    return Verdict.ALLOW if command_patterns.runs_only(line, allowed) else Verdict.ASK
