"""Corrects a tool call that is slightly wrong, where the tool's schema shows what was meant.

This happens once, before the answer is stored. So the permission rules, approvals, clients and
summaries all see the call that runs. What is not plain is left as it is, and fails with an error.
"""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from pydantic import FiniteFloat, TypeAdapter

from tenure.core.text import well_formed

Schema = Mapping[str, Any]

# What other agents call our tools and their arguments. Case, `_` and `-` make no difference.
TOOL_SYNONYMS = {
    "read": "read_file view view_file open_file",
    "write": "write_file write_to_file create_file",
    "edit": "edit_file str_replace replace replace_in_file search_replace",
    "bash": "shell sh terminal exec exec_command execute_bash execute_command run_command "
    "run_shell_command run_terminal_cmd shell_command",
    "glob": "find_files glob_file_search",
    "grep": "grep_search grep_files ripgrep rg search_file_content",
    "skill": "load_skill use_skill activate_skill",
    "task": "agent subagent spawn_agent",
}
ARGUMENT_SYNONYMS = {
    "path": "file file_path file_name absolute_path target_file dir dir_path directory folder "
    "target_directory",
    "offset": "start_line line_offset",
    "limit": "max_lines num_lines line_count",
    "content": "contents text file_text file_content",
    "old": "old_string old_str old_text search find",
    "new": "new_string new_str new_text replace replacement",
    "all": "replace_all",
    "command": "cmd script",
    "timeout_s": "timeout timeout_seconds timeout_sec timeout_secs timeout_ms",
    "pattern": "regex query glob glob_pattern",
    "include": "glob include_pattern file_pattern",
    "ignore_case": "i case_insensitive",
    "name": "skill skill_name",
    "agent": "agent_name agent_type subagent subagent_type",
    "prompt": "task instructions",
}
# Keys in which a model only explains itself. Any other unknown key may be meant to have an effect.
REMARKS = {"description", "explanation", "justification", "reason", "reasoning", "thought"}
WRAPPERS = {"arguments", "args", "input", "parameters", "params"}
# The namespace in which some models see their tools, and tokens that leak from a chat template.
NAME_DEBRIS = re.compile(r"^(?:functions?|tools?|default_api)[.:]|^mcp__|<\|.*", re.DOTALL)
# A bare `timeout` is in seconds for some agents, and in milliseconds for others.
MILLISECONDS_FROM = 1000
MAX_GROWTH = 256  # In characters, so that an answer keeps to its limit.
# Repair runs on the event loop. A call that would take more comparisons is left as it is.
MAX_STEPS = 10_000

JSON_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
}
SCALARS: dict[str, TypeAdapter[Any]] = {
    "integer": TypeAdapter(int),
    "number": TypeAdapter(FiniteFloat),
    "boolean": TypeAdapter(bool),
}


def _folded(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name).lower()


def _are_synonyms(given: str, name: str, table: Mapping[str, str]) -> bool:
    return _folded(given) in map(_folded, table.get(name, "").split())


def repair_name(given: str, names: Collection[str]) -> str:
    if given in names:
        return given
    bare = NAME_DEBRIS.sub("", given.strip())
    alike = [name for name in names if _folded(name) == _folded(bare)]
    meant = alike or [name for name in names if _are_synonyms(bare, name, TOOL_SYNONYMS)]
    return meant[0] if len(meant) == 1 else given


def repair_arguments(arguments: str, schema: Schema) -> str:
    """Arguments that need no repair come back as the same text."""
    # The arguments are a model's and the schema may be a server's, so either can have any shape.
    with suppress(ValueError, TypeError, AttributeError, ArithmeticError, RecursionError):
        given = json.loads(arguments, strict=False)  # This takes raw line feeds in strings.
        repaired = _Repair(schema).value(_unwrapped(given, schema), schema)
        if isinstance(repaired, dict) and not (repaired is given and _is_json(arguments)):
            text = well_formed(json.dumps(repaired, ensure_ascii=False, allow_nan=False))
            escapes = arguments.count("\n") + arguments.count("\t")
            if len(text) <= len(arguments) + escapes + MAX_GROWTH:
                return text
    return arguments


def _is_json(text: str) -> bool:
    if "\n" in text or "\t" in text or "\r" in text:
        try:
            json.loads(text)
        except ValueError:
            return False
    return True


def _unwrapped(given: Any, schema: Schema) -> Any:
    """The object itself, if it was encoded again, or put in a list or under a key of its own."""
    if isinstance(given, str):
        return _unwrapped(json.loads(given, strict=False), schema)
    if isinstance(given, list) and len(given) == 1:
        return _unwrapped(given[0], schema)
    if isinstance(given, dict) and len(given) == 1 and not _takes_any_key(schema):
        [(key, inner)] = given.items()
        if key in WRAPPERS and key not in schema["properties"]:
            with suppress(ValueError):
                if isinstance(inner := _unwrapped(inner, schema), dict):
                    return inner
    return given


def _takes_any_key(schema: Schema) -> bool:
    """Whether the schema may give meaning to keys that are not among its properties."""
    others = ("patternProperties", "allOf", "anyOf", "oneOf")
    is_open = schema.get("additionalProperties", False) is not False
    return is_open or "properties" not in schema or any(key in schema for key in others)


class _Repair:
    """Each method returns the very object that it was given, if that needs no repair."""

    def __init__(self, root: Schema) -> None:
        self._root, self._steps_left = root, MAX_STEPS

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise ValueError("the call is too large to repair")

    def value(self, given: Any, schema: Schema) -> Any:
        choices = self._choices(schema)
        self._spend(len(choices))
        if not any(_fits(given, choice) for choice in choices):
            given = _converted(given, choices)
        fitting = [choice for choice in choices if _fits(given, choice)]
        if len(fitting) != 1:
            return given
        if isinstance(given, dict):
            return self._object(given, fitting[0])
        if isinstance(given, list) and isinstance(each := fitting[0].get("items"), dict):
            items = [self.value(item, each) for item in given]
            return given if all(a is b for a, b in zip(items, given, strict=True)) else items
        if isinstance(given, str) and given not in (allowed := fitting[0].get("enum", [given])):
            alike = [
                one for one in allowed if isinstance(one, str) and one.lower() == given.lower()
            ]
            return alike[0] if len(alike) == 1 else given
        return given

    def _choices(self, schema: Schema) -> list[Schema]:
        """The alternatives that the schema allows, each with at most one type."""
        if not isinstance(schema, dict):
            return [{}]
        if "$ref" in schema:
            target = self._root
            for step in schema["$ref"].split("/")[1:]:
                target = target.get(step, {})
            return [{}] if target.keys() & {"$ref", "anyOf", "oneOf"} else self._choices(target)
        if "type" not in schema and (options := schema.get("anyOf") or schema.get("oneOf")):
            return [choice for option in options for choice in self._choices(option)]
        if isinstance(schema.get("type"), list):
            return [schema | {"type": kind} for kind in schema["type"]]
        return [schema]

    def _object(self, given: dict[str, Any], schema: Schema) -> dict[str, Any]:
        properties, required = schema.get("properties", {}), schema.get("required", ())
        is_closed = schema.get("additionalProperties") is False
        self._spend(len(given.keys() - properties) * (1 + len(properties)))
        repaired: dict[str, Any] = {}
        for key, value in given.items():
            name = key if key in properties else _name_meant(key, given, schema)
            if name not in properties:
                if not (is_closed and (_folded(key) in REMARKS or value in (None, "", [], {}))):
                    repaired[key] = value
                continue
            fixed = self.value(value, properties[name])
            # Models write these for an argument that they mean to leave out.
            left_out = value in (None, "") and name not in required
            if left_out and not any(_fits(fixed, one) for one in self._choices(properties[name])):
                continue
            if name == "timeout_s" and name != key:
                fixed = _in_seconds(key, fixed)
            if name != key and given.get(name, repaired.get(name, fixed)) != fixed:
                repaired[key] = value  # Two values for one argument: neither is plainly meant.
            else:
                repaired[name] = fixed
        same = repaired.keys() == given.keys() and all(repaired[k] is given[k] for k in given)
        return given if same else repaired


def _name_meant(key: str, given: Collection[str], schema: Schema) -> str:
    if _takes_any_key(schema):
        return key
    names = schema["properties"]
    meant = [name for name in names if _folded(name) == _folded(key)]
    if not meant:
        # A schema that does not forbid other keys may have a use for this one.
        needed = (
            names if schema.get("additionalProperties") is False else schema.get("required", ())
        )
        meant = [name for name in needed if _are_synonyms(key, name, ARGUMENT_SYNONYMS)]
    if len(meant) > 1:
        meant = [name for name in meant if name not in given]
    return meant[0] if len(meant) == 1 else key


def _fits(value: Any, schema: Schema) -> bool:
    kind = JSON_TYPES[type(value)]
    wanted = schema.get("type", kind)
    if value is None and schema.get("nullable"):
        return True
    return wanted == kind or (wanted, kind) == ("number", "integer")


def _converted(given: Any, choices: list[Schema]) -> Any:
    """The value as the first type that it plainly spells, or else unchanged."""
    for choice in choices:
        wanted = choice.get("type", "")
        with suppress(ValueError):
            if isinstance(given, str) and _fits(decoded := json.loads(given), choice):
                return decoded
        with suppress(ValueError):
            if wanted in SCALARS and not isinstance(given, bool):
                return SCALARS[wanted].validate_python(given)
        if wanted == "string" and type(given) is int:
            return str(given)
    return given


def _in_seconds(key: str, value: Any) -> Any:
    if not isinstance(value, int | float):
        return value
    unit = _folded(key).removeprefix("timeout")
    return value / 1000 if unit == "ms" or (not unit and value >= MILLISECONDS_FROM) else value
