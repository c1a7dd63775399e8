"""Finding permission rules that can match nothing. Someone may be relying on one as a guard."""

import difflib
import re
from collections.abc import Collection

from tenure.core import command_patterns, path_patterns
from tenure.core.call_repair import repair_name
from tenure.core.path_patterns import matches
from tenure.core.permissions import Rule, Verdict

FILE_TOOLS = ("read", "write", "edit", "glob", "grep")
BUILT_IN_TOOLS = (*FILE_TOOLS, "bash", "recall", "skill", "task")
# Programs that people guard against. In a pipeline, nothing is fed to those of the first list.
TAKE_NO_INPUT = ("rm", "rmdir", "mv", "cp", "chmod", "chown", "kill", "git", "wget", "npm", "pip")
PROGRAMS = (*TAKE_NO_INPUT, "sudo", "curl", "ssh", "dd", "docker", "kubectl", "terraform")

ONE_EACH = "a rule takes one pattern, so write a rule for each"
_BRACES = re.compile(r"\{[^{}]*\}")
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_ARGUMENT_NAME = re.compile(r"(?:command|cmd|path|file_path)\s*[:=](?!\*$)")
_SECOND_RULE = re.compile(r"\)[\s,]*\w+\(")
_LIST_OF_PATHS = re.compile(r"[,|;]|\s(?:\*+[./]|\.\w|~?/)")
_LIST_OF_COMMANDS = re.compile(
    r"""
      ^[^\s,]*, | ,\s | \*, | \{\S*,\S*\}  # rm,mv    rm *, mv *    git {push,reset}
    | [\w*]\|[\w-]                         # rm|mv    rm *|mv *
    | ^\w+(?:\s*[|;]+\s*\w+)+$             # rm | mv    rm; mv
    """
    rf"| [|;]\s*(?:{'|'.join(TAKE_NO_INPUT)})(?:[\s:]|$)",
    re.VERBOSE,
)
_QUOTED_COMMAND = re.compile(r"""`|"(?![./~])[^"]*[\s*]|'(?![./~])[^']*[\s*]""")
_REGULAR_EXPRESSION = re.compile(r"^\^|^\.\*|\\[sb]|\.\+")


def problem_of(rule: Rule, agents: Collection[str], servers: Collection[str]) -> str:
    """Why the rule can match nothing, and what to write instead. Empty if it can match."""
    if problem := _name_problem(rule.tool, servers):
        return problem
    if rule.pattern is None:
        return ""
    if not rule.pattern:
        return "its pattern is blank"
    if rule.tool in BUILT_IN_TOOLS and _ARGUMENT_NAME.match(rule.pattern):
        return "write the pattern alone, without the name of the tool's argument"
    if rule.tool in FILE_TOOLS:
        return _path_problem(rule.pattern)
    if rule.tool == "skill" and re.search(r"""[,|{"']""", rule.pattern):
        return f"{ONE_EACH}, without quotes"
    if rule.tool == "bash":
        return _command_problem(rule.verdict, rule.pattern)
    if rule.tool == "task" and not any(matches(agent, rule.pattern) for agent in agents):
        return f"there is no such agent; they are {', '.join(agents)}"
    if rule.tool == "recall" and rule.pattern.strip("*"):
        return "recall takes no pattern"
    if not any(matches(tool, rule.tool) for tool in BUILT_IN_TOOLS):
        return _arguments_problem(rule.pattern)
    return ""


def _name_problem(name: str, servers: Collection[str]) -> str:
    """A name that is unknown here may be a client's tool, unless it looks like a mistake."""
    if any(matches(tool, name) for tool in BUILT_IN_TOOLS):
        return ""
    if any(name.startswith(f"{server}__") for server in servers):
        return ""
    if name.startswith("mcp__") or name in servers:
        return "the tools of an MCP server are named SERVER__TOOL, and all of them SERVER__*"
    server, separator, tool = name.partition("__")
    if separator and "*" not in server and (meant := _misspelt(server, servers)):
        return f"there is no such MCP server; did you mean {meant}__{tool}?"
    if "*" not in name and (meant := _built_in_meant(name)):
        return f"did you mean {meant}? For a client's tool of this name, write {name}*"
    return ""


def _built_in_meant(name: str) -> str:
    if name in PROGRAMS:
        return f"bash({name} *)"
    ours = repair_name(name, BUILT_IN_TOOLS)  # It knows what other agents call our tools.
    return ours if ours in BUILT_IN_TOOLS else _misspelt(name, BUILT_IN_TOOLS)


def _misspelt(name: str, known: Collection[str]) -> str:
    """The known name that differs only in case, in the order of its letters, or by about one."""
    reordered = [each for each in known if sorted(each.lower()) == sorted(name.lower())]
    close = reordered or difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.85)
    return close[0] if close else ""


def _path_problem(pattern: str) -> str:
    if pattern.startswith(("$", "~")) and not pattern.startswith(("~/", "~$")):
        return "only ~/ is expanded in a path; write * before a name that begins like this"
    if pattern.startswith("!"):
        return "a pattern cannot be negated"
    if pattern.startswith("^") or pattern.endswith("$"):
        return "a pattern is not a regular expression: write * for any text"
    if pattern.startswith(("'", '"', "`")) or "\\" in pattern:
        return "a path is written with / and without quotes or backslashes"
    if pattern.endswith(":*"):
        return "a folder's path is enough to cover all that is in it"
    try:
        spellings = path_patterns.alternatives(pattern)
    except ValueError as error:
        return str(error)
    if _SECOND_RULE.search(pattern) or any(
        _LIST_OF_PATHS.search(each) for each in spellings if not _BRACES.search(each)
    ):
        return f"{ONE_EACH}; if this is one name, write * for the character that divides it"
    if ", " in pattern:
        return "write {a,b} without a space"
    if pattern.startswith("{") and any(each.startswith("~/") for each in spellings):
        return "~/ is expanded only at the start of a pattern, so write a rule for each path"
    return ""


def _command_problem(verdict: Verdict, pattern: str) -> str:
    if pattern.startswith("^"):
        return "a pattern is not a regular expression: only * is special"
    if pattern.startswith("!") and not pattern.startswith("! "):
        return "a pattern cannot be negated"
    if verdict is Verdict.ALLOW and not command_patterns.can_allow(pattern):
        return (
            "with *, it must be one command, with no variable, substitution or redirection; "
            "allow each command of a line by itself"
        )
    return "" if verdict is Verdict.ALLOW else _guard_problem(pattern)


def _guard_problem(pattern: str) -> str:
    """These could be a command's exact text, but as a guard they would miss what they name."""
    unquoted = _QUOTED.sub("_", pattern)
    if _QUOTED_COMMAND.match(pattern):
        return "write the command without quotes around it, like bash(rm *)"
    if _LIST_OF_COMMANDS.search(unquoted) or _SECOND_RULE.search(unquoted):
        return (
            f"{ONE_EACH}, like bash(rm *) and bash(mv *); a pipeline is written like "
            "bash(curl * | sh), and an argument that has a comma in quotes"
        )
    if _REGULAR_EXPRESSION.search(unquoted):
        return "a pattern is not a regular expression: only * is special"
    return ""


def _arguments_problem(pattern: str) -> str:
    if pattern.startswith(("{", "*")):
        return ""
    return (
        f"the built-in tools are {', '.join(BUILT_IN_TOOLS)}; any other tool's pattern is held "
        "against its arguments as JSON, and so begins with { or *"
    )
