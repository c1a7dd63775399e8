"""Holding a command line against the pattern of a permission rule.

The two questions err in opposite directions. A rule that allows must be sure of all that a line
runs. A rule that asks or denies holds whenever the line may run what it names.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

from tenure.core.command_lines import (
    evenly_spaced,
    operators,
    plain_commands,
    possible_commands,
    program_name,
)
from tenure.core.path_patterns import matches

# One-letter options written together, like `-rf`. A longer word is a name, like `-delete`.
_LETTERS = re.compile(r"-[A-Za-z]{1,4}")


def runs_only(line: str, patterns: Sequence[str]) -> bool:
    """Whether every command of the line is certain to be one of these."""
    if "*" in patterns or (line in patterns and "*" not in line):
        return True
    commands = plain_commands(line) if patterns else None
    allowed = [each for pattern in patterns for each in _single_commands(pattern)]
    return bool(commands) and all(
        any(_is(command, pattern) for pattern in allowed) for command in commands or ()
    )


def can_allow(pattern: str) -> bool:
    """Whether `runs_only` takes any line for this pattern."""
    return "*" not in pattern or bool(_single_commands(pattern))


def may_run(line: str, commands: Sequence[list[str]], pattern: str) -> bool:
    """`commands` are the line's `possible_commands`."""
    if not (joints := operators(pattern)):
        return _has_command(commands, pattern)
    # A pattern like `curl * | sh` is about more than one command.
    spaced = f" {evenly_spaced(line)} "
    if any(matches(spaced, f"*{gap}{evenly_spaced(pattern)} *") for gap in " /"):
        return True
    parts = plain_commands(pattern) or []
    if len(parts) < 2 or not all(joint in line for joint in joints):
        return False
    return any(
        all(_has_command([commands[first + n]], part) for n, part in enumerate(parts))
        for first in range(len(commands) - len(parts) + 1)
    )


def _has_command(commands: Sequence[list[str]], pattern: str) -> bool:
    start = _start_of_program(pattern)  # Most commands of a long script lack even this.
    return any(
        _has_text(text, spelling) or _has_words(words, _words_of(spelling))
        for words in commands
        if start in (text := " ".join(words))
        for spelling in _spellings(pattern)
    )


def _spellings(pattern: str) -> list[str]:
    """Other agents write `rm:*` for `rm *`. In `npm run test:*` the colon may be meant too."""
    return [pattern, f"{pattern[:-2]} *"] if pattern.endswith(":*") else [pattern]


@lru_cache(maxsize=4096)
def _single_commands(pattern: str) -> list[str]:
    """The pattern's spellings that are one plain command, quoted as `plain_commands` quotes."""
    parsed = (plain_commands(spelling) or [] for spelling in _spellings(pattern))
    return [commands[0] for commands in parsed if len(commands) == 1]


@lru_cache(maxsize=4096)
def _words_of(pattern: str) -> list[str]:
    commands = possible_commands(pattern)
    return commands[0] if plain_commands(pattern) else evenly_spaced(pattern).split()


@lru_cache(maxsize=4096)
def _start_of_program(pattern: str) -> str:
    return re.split(r"[*:'-]", program_name("".join(_words_of(pattern)[:1])))[0]


def _is(command: str, pattern: str) -> bool:
    return matches(command, pattern) or matches(f"{command} ", pattern)  # `git *` has `git`.


def _has_text(command: str, pattern: str) -> bool:
    """Here a `*` may span words, as in `psql*production`."""
    return any(_is(command, before + pattern) for before in ("", "* ", "*/"))


def _has_words(words: list[str], pattern: list[str]) -> bool:
    """Whether the command has the pattern's options anywhere, and its other words in order."""
    options = [word for word in pattern if word.startswith("-")]
    operands = [word for word in pattern if not word.startswith("-")]
    return _has_operands(words, operands) and all(_has_option(words, each) for each in options)


def _has_option(words: list[str], option: str) -> bool:
    if any(matches(word, option) or word.startswith(f"{option}=") for word in words):
        return True
    given = {letter for word in words if _LETTERS.fullmatch(word) for letter in word}
    wanted = option.rstrip("*")
    return bool(_LETTERS.fullmatch(wanted)) and given.issuperset(wanted)


def _has_operands(words: list[str], operands: list[str]) -> bool:
    """The first may be any word, as a wrapper such as `sudo` or `xargs` may come before it.

    Between the operands there may be options, each perhaps with a value, and assignments.
    """
    # For each way to read the words so far: how many of the operands it has found.
    counts, previous = _past_stars({0}, operands), ""
    for word in words:
        if len(operands) in counts:
            return True
        skippable = word.startswith(("-", "+")) or "=" in word or _may_take_value(previous)
        waiting = {count for count in counts if skippable or operands[count] == "*"}
        found = {count + 1 for count in counts if _is_operand(word, operands[count], count == 0)}
        counts, previous = _past_stars({0} | waiting | found, operands), word
    return len(operands) in counts


def _past_stars(counts: set[int], operands: list[str]) -> set[int]:
    """A `*` may stand for no word at all."""
    for index, operand in enumerate(operands):
        if operand == "*" and index in counts:
            counts.add(index + 1)
    return counts


def _may_take_value(word: str) -> bool:
    return word.startswith("-") and "=" not in word


def _is_operand(word: str, operand: str, is_program: bool) -> bool:
    if is_program and "/" in operand and "*" not in operand:
        operand = program_name(operand) or operand
    return matches(word, operand) or (is_program and matches(program_name(word), operand))
