"""The tools that one session has, and how they are described to its model."""

import inspect
import json
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.errors import bad_request
from tenure.core.family import MAX_DEPTH
from tenure.core.ids import TOOL_NAME
from tenure.core.omissions import omitted_tools
from tenure.core.permissions import Permissions
from tenure.core.tool_sets import ToolSet, choose_tools
from tenure.hosting.config import AgentConfig
from tenure.llm.lowering import is_json_object
from tenure.runner.tools.base import Tool
from tenure.runner.tools.files import Edit, Read, Write
from tenure.runner.tools.mcp_pool import SessionServers
from tenure.runner.tools.memory import LoadSkill, Recall
from tenure.runner.tools.search import Glob, Grep
from tenure.runner.tools.shell import Bash


class Task(Tool):
    """Have a subagent do a task in a context of its own, and return its answer."""

    tool_name = "task"
    read_only = False

    agent: str
    prompt: str = Field(
        pattern=r"\S",
        max_length=limits.PROMPT_BYTES,
        description="All that it needs to know: it sees nothing of this conversation.",
    )


BUILT_IN: dict[str, type[Tool]] = {
    tool.tool_name: tool for tool in (Read, Write, Edit, Bash, Glob, Grep, Recall, LoadSkill, Task)
}


def _define(tool: type[Tool]) -> pb.ToolDefinition:
    schema = tool.model_json_schema()
    parameters = {
        "type": "object",
        "properties": {name: _plain(field) for name, field in schema["properties"].items()},
        "required": schema.get("required", []),
    }
    description = " ".join((inspect.getdoc(tool) or "").split())
    return pb.ToolDefinition(
        name=tool.tool_name, description=description, parameters=json.dumps(parameters)
    )


def _plain(field: dict[str, Any]) -> dict[str, Any]:
    """Only a type and a description: servers differ in how much of JSON Schema they take."""
    field = field | field.get("anyOf", [{}])[0]
    return {key: field[key] for key in ("type", "description") if key in field}


_DEFINITIONS = {name: _define(tool) for name, tool in BUILT_IN.items()}
BUILT_IN_SCHEMAS: dict[str, dict[str, Any]] = {
    name: json.loads(tool.parameters) | {"additionalProperties": False}
    for name, tool in _DEFINITIONS.items()
}


class Offer:
    def __init__(
        self,
        permissions: Permissions,
        agents: Mapping[str, AgentConfig],
        mcp: SessionServers,
        of_client: ToolSet,
    ) -> None:
        self.agents, self.servers = list(agents), mcp.servers
        self.of_client = of_client.usable.keys()
        tools = _DEFINITIONS | {Task.tool_name: _task_for(agents)}
        if len(permissions.lineage) > MAX_DEPTH:
            del tools[Task.tool_name]
        self.names = list(tools)  # Of the built-in tools, whether or not the rules permit them.
        built_in = {name: tool for name, tool in tools.items() if permissions.offers(name)}
        of_servers = [server.tools for server in mcp.servers]
        others, left_out = choose_tools(built_in, of_client, of_servers, permissions.offers)
        self.definitions = [*built_in.values(), *others]
        # Of two tools with one name, the first gets the calls.
        self._external = ChainMap(of_client.usable, *(each.usable for each in of_servers))
        self.omissions = [*mcp.omissions(), *omitted_tools(left_out)]

    @property
    def known_names(self) -> set[str]:
        """With the tools that rules forbid, so that a call of one is not taken for another's."""
        return {*self.names, *self._external}

    def schema_of(self, name: str) -> Mapping[str, Any] | None:
        if name == Task.tool_name:
            task, agent = BUILT_IN_SCHEMAS[name], {"type": "string", "enum": self.agents}
            return task | {"properties": task["properties"] | {"agent": agent}}
        external = self._external.get(name)
        return external.schema.exact if external else BUILT_IN_SCHEMAS.get(name)


def _task_for(agents: Mapping[str, AgentConfig]) -> pb.ToolDefinition:
    task = pb.ToolDefinition()
    task.CopyFrom(_DEFINITIONS[Task.tool_name])
    listed = (f"{name}: {agent.description}".removesuffix(": ") for name, agent in agents.items())
    task.description += " The agents:\n- " + "\n- ".join(listed)
    return task


def check_client_tools(declared: pb.ClientTools) -> None:
    """Refuse what cannot be a tool, and fill in a schema for a tool with no arguments."""
    if len(declared.tools) > limits.CLIENT_TOOLS or declared.ByteSize() > limits.CLIENT_TOOL_BYTES:
        raise bad_request("client_tools is over the limit of 128 tools, and 256 KiB in all")
    taken = set(BUILT_IN)
    for tool in declared.tools:
        if not TOOL_NAME.fullmatch(tool.name):
            raise bad_request(
                f"a tool's name is 1 to 64 letters, digits, _ and -: {tool.name[:80]!r}"
            )
        if tool.name in taken:
            raise bad_request(f"there is already a tool named {tool.name}")
        taken.add(tool.name)
        tool.parameters = tool.parameters or '{"type": "object", "properties": {}}'
        if (
            not is_json_object(tool.parameters)
            or json.loads(tool.parameters).get("type", "object") != "object"
        ):
            raise bad_request(f'the parameters of {tool.name} must be a schema of "type": "object"')
