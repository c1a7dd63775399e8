"""From a model's call to a judged intent, and from there to a result."""

import inspect
import json
import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from opentelemetry.context import Context
from pydantic import ValidationError

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.calls import Intent
from tenure.core.permissions import Permissions, Verdict
from tenure.core.text import one_line, shorten, well_formed
from tenure.runner import spans
from tenure.runner.tools.base import Library, PathTool, Scope, Stop, Tool, ToolError, in_thread
from tenure.runner.tools.files import Edit, Read, Write
from tenure.runner.tools.memory import LoadSkill, Recall
from tenure.runner.tools.search import Glob, Grep
from tenure.runner.tools.shell import Bash

TOOLS: dict[str, type[Tool]] = {
    tool.tool_name: tool for tool in (Read, Write, Edit, Bash, Glob, Grep, Recall, LoadSkill)
}
ERROR_WIDTH = 1000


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


DEFINITIONS = [_define(tool) for tool in TOOLS.values()]


@dataclass(frozen=True, slots=True)
class _Prepared:
    intent: Intent
    tool: Tool | None = None


class Toolbox:
    def __init__(
        self, permissions: Permissions, secret_variables: Collection[str], library: Library
    ) -> None:
        self._permissions, self._library = permissions, library
        self._secret_variables = secret_variables
        self._prepared: dict[str, _Prepared] = {}

    def intent_of(self, call: pb.ToolCall) -> Intent:
        if call.id not in self._prepared:
            self._prepared[call.id] = self._prepare(call)
        return self._prepared[call.id].intent

    def forget_calls(self) -> None:
        self._prepared.clear()

    async def run(
        self, call: pb.ToolCall, output_bytes: int, parent: Context, stop: Stop
    ) -> tuple[pb.ToolResult, bytes | None]:
        """The result and, if it shows only part of the output, the whole."""
        prepared = self._prepared[call.id]
        assert prepared.tool is not None
        path = prepared.intent.subject
        scope = Scope(
            self._permissions, self._secret_variables, self._library, stop, output_bytes, path
        )
        span = spans.start_tool(parent, call)
        try:
            stop.check()
            output, error = await prepared.tool.run(scope), ""
        except ToolError as failure:
            output, error = failure.output, str(failure)
        except Exception as failure:
            output, error = "", f"{type(failure).__name__}: {failure}"
        if len(output) > limits.MIB:  # Hashing it would hold up every other session.
            result, whole = await in_thread(shorten, output, output_bytes)
        else:
            result, whole = shorten(output, output_bytes)
        result.error = well_formed(error[:ERROR_WIDTH])
        spans.end_tool(span, result)
        return result, whole

    def _prepare(self, call: pb.ToolCall) -> _Prepared:
        try:
            tool = _parse(call)
            if isinstance(tool, PathTool):
                return _Prepared(self._judge_path(tool), tool)
        except ToolError as error:
            return _Prepared(Intent(refusal=one_line(well_formed(str(error)), ERROR_WIDTH)))
        if isinstance(tool, Bash):
            return _Prepared(Intent(tool.command, needs_consent=True), tool)
        return _Prepared(Intent(read_only=True), tool)

    def _judge_path(self, tool: PathTool) -> Intent:
        try:
            named = os.path.join(self._permissions.directory, os.path.expanduser(tool.path))
            path = os.path.realpath(named)
            path.encode()
        except (ValueError, OSError) as error:
            raise ToolError(f"{tool.path!r} is not a usable path: {error}") from None
        verdict = self._permissions.judge_path(path, named=tool.path, read_only=tool.read_only)
        if verdict is Verdict.DENY:
            raise ToolError(f"{tool.path} is in Tenure's own folder, which no tool may reach")
        return Intent(path, tool.read_only, needs_consent=verdict is Verdict.ASK, file=path)


def _parse(call: pb.ToolCall) -> Tool:
    if call.name not in TOOLS:
        raise ToolError(f"There is no tool {call.name[:100]!r}. The tools are {', '.join(TOOLS)}.")
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError) as error:
        raise ToolError(f"The arguments are not valid JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ToolError("The arguments must be a JSON object.")
    given = {
        well_formed(name): well_formed(value) if isinstance(value, str) else value
        for name, value in arguments.items()
        if value is not None  # Models write null for what they leave out.
    }
    try:
        return TOOLS[call.name].model_validate(given)
    except ValidationError as invalid:
        problems = (f"{error['loc'][0]}: {error['msg']}" for error in invalid.errors())
        raise ToolError(f"The arguments are not valid. {'; '.join(problems)}") from None
