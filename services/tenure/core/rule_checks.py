"""Finding permission rules that can match nothing. Someone may be relying on one as a guard."""

import difflib
from collections.abc import Collection

from tenure.core import command_patterns, path_patterns
from tenure.core.path_patterns import matches
from tenure.core.permissions import Rule, Verdict

FILE_TOOLS = ("read", "write", "edit", "glob", "grep")
BUILT_IN_TOOLS = (*FILE_TOOLS, "bash", "recall", "skill", "task")


def problem_of(rule: Rule, agents: Collection[str], servers: Collection[str]) -> str:
    """Why the rule can match nothing, and what to write instead. Empty if it can match."""
    if problem := _name_problem(rule.tool, servers):
        return problem
    if rule.pattern is None:
        return ""
    if not rule.pattern:
        return "its pattern is blank"
    if rule.tool in FILE_TOOLS:
        return _path_problem(rule.pattern)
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
    if "*" not in name and (meant := _misspelt(name, BUILT_IN_TOOLS)):
        return f"did you mean {meant}? For a client's tool of this name, write {name}*"
    return ""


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
    if pattern.startswith(("'", '"')) or "\\" in pattern:
        return "a path is written with / and without quotes or backslashes"
    if pattern.endswith(":*"):
        return "a folder's path is enough to cover all that is in it"
    try:
        path_patterns.alternatives(pattern)
    except ValueError as error:
        return str(error)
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
    return ""


def _arguments_problem(pattern: str) -> str:
    if pattern.startswith(("{", "*")):
        return ""
    return (
        f"the built-in tools are {', '.join(BUILT_IN_TOOLS)}; any other tool's pattern is held "
        "against its arguments as JSON, and so begins with { or *"
    )
