"""Reading a command line far enough to hold it against permission rules."""

import re
import shlex

_BARE = r"[\w@%+=:,./~^*?\[\]-]"
_WORD = rf"""(?:{_BARE}|'[^']*+'|"[^"$`\\!]*+")++"""
_HARMLESS_REDIRECTION = r"(?:2>&1|[12]?>[ \t]?/dev/null)(?=[\s;&|]|$)"
_TOKEN = re.compile(rf"[ \t]*+(?:({_HARMLESS_REDIRECTION})|({_WORD})|(&&|\|\||[;|\n]))")
_MAY_BEGIN_A_COMMAND = re.compile(r"[;&|\n(){}`<>]")
_QUOTING = re.compile(r"""\\\n|\$?["']|\\""")
_SUBSTITUTION = re.compile(r"\$\([^()]*+\)|\$\{[^{}]*+\}|`[^`]*+`")
_QUOTED = re.compile(r"""'[^']*+'|"[^"]*+\"""")
_REDIRECTION = re.compile(r"\d?&?[<>]{1,3}&?[ \t]*+[^\s;&|<>()]++")
_OPERATOR = re.compile(r"[;&|<>]+")
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "fish"})
# Words after which one argument may be a whole command line, as in `bash -c 'rm x'`.
_TAKE_A_LINE = (
    _SHELLS
    | {"eval", "su", "ssh", "env", "watch", "trap", "flock", "script", "parallel", "nix-shell"}
    | {"tmux", "--exec", "foreach", "rebase"}
)
_OPTION_BEFORE_A_LINE = re.compile(r"^'--[\w-]+=")  # As in `--exec='make test'`.


def plain_commands(line: str) -> list[str] | None:
    """The commands that the line chains or pipes, with their quoting made uniform.

    None if it has anything else, such as a variable, a substitution or a redirection: what it
    would do then cannot be told from its text.
    """
    commands = _plain_words(line)
    return None if commands is None else [" ".join(words) for words in commands]


def possible_commands(line: str) -> list[list[str]]:
    """The words of whatever in the line may be a command. It errs towards too many."""
    commands = _plain_words(line)
    if commands is None:
        # The first reading finds the commands inside quotes and substitutions. The second finds
        # the command around them, as in `git -C "$(pwd)" push`.
        return _split_anywhere(line) + _split_anywhere(_with_simple_words(line))
    feeds_a_shell = any(map(_runs_its_input, commands))
    inner_lines = (
        " ".join(_OPTION_BEFORE_A_LINE.sub("", word) for word in words)
        for words in commands
        if feeds_a_shell or not _TAKE_A_LINE.isdisjoint(map(program_name, words))
    )
    return commands + [inner for text in inner_lines for inner in _split_anywhere(text)]


def program_name(word: str) -> str:
    return word.rpartition("/")[2]


def operators(line: str) -> list[str]:
    """Those that chain, pipe or redirect, outside quotes."""
    return _OPERATOR.findall(_QUOTED.sub("", line))


def evenly_spaced(line: str) -> str:
    """Without quotes, and with one space around each word and operator."""
    return " ".join(_OPERATOR.sub(r" \g<0> ", _QUOTING.sub("", line)).split())


def _plain_words(line: str) -> list[list[str]] | None:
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
    return [words for words in commands if words]


def _runs_its_input(words: list[str]) -> bool:
    """Whether it is a shell that is given no script, as at the end of `echo 'rm x' | sh`."""
    operands = [word for word in words if not word.startswith("-")]
    return bool(operands) and program_name(operands[-1]) in _SHELLS


def _split_anywhere(line: str) -> list[list[str]]:
    pieces = _MAY_BEGIN_A_COMMAND.split(_QUOTING.sub("", line))
    return [words for piece in pieces if (words := piece.split())]


def _with_simple_words(line: str) -> str:
    """Without redirections, and with each substitution or quoted text as one plain word."""
    line = _SUBSTITUTION.sub("_", line).replace("{}", "_")
    line = _QUOTED.sub(lambda quoted: re.sub(r"[\s;&|(){}<>]", "_", quoted[0]), line)
    return _REDIRECTION.sub(" ", line.replace("\\ ", "_"))


def _uniform(word: str) -> str:
    meant = re.sub(r"""'([^']*)'|"([^"]*)\"""", lambda quoted: quoted[1] or quoted[2] or "", word)
    return meant if re.fullmatch(f"{_BARE}+", meant) else shlex.quote(meant)
