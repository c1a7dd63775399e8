"""Reading a command line far enough to hold it against permission rules."""

import re
import shlex

_BARE = r"[\w@%+=:,./~^*?\[\]-]"
_WORD = rf"""(?:{_BARE}|'[^']*+'|"[^"$`\\!]*+")++"""
_HARMLESS_REDIRECTION = r"(?:2>&1|[12]?>[ \t]?/dev/null)(?=[\s;&|]|$)"
_TOKEN = re.compile(rf"[ \t]*+(?:({_HARMLESS_REDIRECTION})|({_WORD})|(&&|\|\||[;|\n]))")
_MAY_BEGIN_A_COMMAND = re.compile(r"[;&|\n(){}`<>]")


def plain_commands(line: str) -> list[str] | None:
    """The commands that the line chains or pipes, with their quoting made uniform.

    None if it has anything else, such as a variable, a substitution or a redirection: what it
    would do then cannot be told from its text.
    """
    commands: list[list[str]] = [[]]
    line, position = line.strip(" \t\n"), 0
    while position < len(line):
        if (token := _TOKEN.match(line, position)) is None:
            return None
        if word := token[2]:
            commands[-1].append(_uniform(word))
        elif token[3]:
            commands.append([])
        position = token.end()
    return [" ".join(words) for words in commands if words]


def possible_commands(line: str) -> list[str]:
    """Whatever in the line may be a command. It errs towards too many."""
    if (plain := plain_commands(line)) is not None:
        return plain
    unquoted = re.sub(r"""\\\n|["'\\]""", "", line)
    return [" ".join(piece.split()) for piece in _MAY_BEGIN_A_COMMAND.split(unquoted)]


def _uniform(word: str) -> str:
    meant = re.sub(r"""'([^']*)'|"([^"]*)\"""", lambda quoted: quoted[1] or quoted[2] or "", word)
    return meant if re.fullmatch(f"{_BARE}+", meant) else shlex.quote(meant)
