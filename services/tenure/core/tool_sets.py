"""The tools of MCP servers and of clients, as they can be offered to any model."""

import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from tenure import v1 as pb
from tenure.core.ids import TOOL_NAME
from tenure.core.text import well_formed
from tenure.core.tool_schemas import PortableSchema, UnusableSchema, free_name, portable_schema

MAX_TOOLS = 128  # In one request. OpenAI and Groq refuse more.
DESCRIPTION_CHARACTERS = 32_000
FIRST_CHARACTER = re.compile(r"[A-Za-z_]")  # Of a tool's name. Gemini refuses any other.


@dataclass(frozen=True)
class ExternalTool:
    definition: pb.ToolDefinition
    own_name: str  # What its server calls it.
    rule_name: str  # What permission rules call it.
    schema: PortableSchema

    def own_arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {self.schema.renamed.get(name, name): value for name, value in given.items()}


@dataclass(frozen=True)
class ToolSet:
    """The tools of one server or one client, by the names under which they are offered."""

    usable: dict[str, ExternalTool] = field(default_factory=dict)
    unusable: dict[str, str] = field(default_factory=dict)  # With the reason.


def server_tools(server: str, listed: Iterable[object]) -> ToolSet:
    """From the entries of a `tools/list` result, whatever they hold."""
    named = {
        entry["name"]: entry
        for entry in listed
        if isinstance(entry, dict) and isinstance(entry.get("name"), str)
    }
    padding = "" if FIRST_CHARACTER.match(server) else "_"
    tools, taken = ToolSet(), set[str]()
    # Names must not depend on the order of the list, since consent is given by name.
    for own_name in sorted(named, key=lambda name: (not TOOL_NAME.fullmatch(name), name)):
        taken.add(name := free_name(f"{padding}{server}__{own_name}", taken))
        try:
            schema = portable_schema(named[own_name].get("inputSchema"))
        except UnusableSchema as error:
            tools.unusable[name] = str(error)
            continue
        definition = _definition(name, named[own_name].get("description"), schema)
        rule_name = name.removeprefix(padding)
        tools.usable[name] = ExternalTool(definition, own_name, rule_name, schema)
    return tools


def client_tools(declared: Iterable[pb.ToolDefinition]) -> ToolSet:
    """A client is handed a call as the model wrote it, so nothing can be renamed."""
    tools = ToolSet()
    for tool in declared:
        try:
            schema = _client_schema(tool.parameters)
        except UnusableSchema as error:
            tools.unusable[tool.name] = str(error)
            continue
        if not FIRST_CHARACTER.match(tool.name):
            tools.unusable[tool.name] = "a tool's name must begin with a letter or _"
        elif odd_name := next(iter(schema.renamed.values()), None):
            reason = f"an argument's name is 1 to 64 letters, digits and _ . - and not {odd_name!r}"
            tools.unusable[tool.name] = reason
        else:
            definition = _definition(tool.name, tool.description, schema)
            tools.usable[tool.name] = ExternalTool(definition, tool.name, tool.name, schema)
    return tools


def choose_tools(
    built_in: Collection[str],
    of_client: ToolSet,
    of_servers: Sequence[ToolSet],
    is_permitted: Callable[[str], bool],
) -> tuple[list[pb.ToolDefinition], list[tuple[str, str]]]:
    """The tools that follow the built-in ones in a request, and the others' names with reasons.

    The client's get their places first. Servers then take turns, so that one with hundreds of
    tools does not crowd out another.
    """
    left_out: list[tuple[str, str]] = []
    taken, queues = set(built_in), []
    for tools in (of_client, *of_servers):
        left_out += [each for each in tools.unusable.items() if is_permitted(each[0])]
        permitted = {n: t for n, t in tools.usable.items() if is_permitted(t.rule_name)}
        left_out += [(name, "another tool has that name") for name in permitted if name in taken]
        queues.append([tool.definition for name, tool in permitted.items() if name not in taken])
        taken.update(permitted)
    from_client, *from_servers = queues
    in_turns = (tool for turn in itertools.zip_longest(*from_servers) for tool in turn if tool)
    surplus = {tool.name for tool in [*from_client, *in_turns][MAX_TOOLS - len(built_in) :]}
    too_many = f"a request holds at most {MAX_TOOLS} tools; deny rules for others make room"
    left_out += [(name, too_many) for name in sorted(surplus)]
    candidates = itertools.chain(*from_servers, from_client)
    return [tool for tool in candidates if tool.name not in surplus], left_out


@lru_cache(256)  # A session with client tools needs them again after each of their calls.
def _client_schema(parameters: str) -> PortableSchema:
    try:
        return portable_schema(json.loads(parameters or "{}"))
    except (ValueError, RecursionError):
        raise UnusableSchema("its schema is not valid JSON") from None


def _definition(name: str, description: object, schema: PortableSchema) -> pb.ToolDefinition:
    text = description[:DESCRIPTION_CHARACTERS] if isinstance(description, str) else ""
    return pb.ToolDefinition(name=name, description=well_formed(text), parameters=schema.text)
