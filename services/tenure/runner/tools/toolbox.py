"""From a model's call to a judged intent, and from there to a result."""

import json
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from opentelemetry.context import Context
from pydantic import ValidationError

from tenure import v1 as pb
from tenure.core import limits, notes
from tenure.core.call_repair import repair_arguments, repair_name
from tenure.core.calls import Intent, Performer
from tenure.core.files import content_of
from tenure.core.permissions import Permissions, Verdict, is_within
from tenure.core.text import one_line, shorten, well_formed
from tenure.llm.lowering import is_json_object
from tenure.runner import spans
from tenure.runner.sources import Surroundings, paths_in_command
from tenure.runner.tools.base import (
    PATH_CHARACTERS,
    Effects,
    Library,
    PathTool,
    Scope,
    Stop,
    Tool,
    ToolError,
)
from tenure.runner.tools.environment import CommandEnvironment
from tenure.runner.tools.files import Edit, Write
from tenure.runner.tools.offer import BUILT_IN, Offer, Task
from tenure.runner.tools.pools import SCANS
from tenure.runner.tools.previews import CHANGED_SINCE, preview
from tenure.runner.tools.revert import Revert
from tenure.runner.tools.shell import COMMAND_BYTES, Bash
from tenure.runner.tools.snapshots import Snapshots

SomeTool = TypeVar("SomeTool", bound=Tool)
Outcome = tuple[pb.ToolEnded, list[bytes]]  # With the content that it refers to.

# Looking at this many folders costs less than handing the work to a thread.
FOLDERS_IN_PLACE = 16


@dataclass(frozen=True, slots=True)
class _Prepared:
    intent: Intent
    run: Callable[[Scope], Awaitable[str]] | None = None
    paths: Sequence[str] = ()  # Where it may work, as far as its arguments show.
    preview: Callable[[], bytes] | None = None  # Makes the diff for its approval.


class Toolbox:
    def __init__(
        self,
        offer: Offer,
        permissions: Permissions,
        environment: CommandEnvironment,
        library: Library,
        snapshots: Snapshots | None,
        surroundings: Surroundings,
    ) -> None:
        self._surroundings = surroundings
        self._offer, self._permissions, self._library = offer, permissions, library
        self._environment, self._snapshots = environment, snapshots
        self._prepared: dict[str, _Prepared] = {}

    def repair(self, call: pb.ToolCall) -> None:
        """Correct a model's call in place. This must come before it is stored or judged."""
        if call.name in self._offer.names and _is_exact(call):
            return
        call.name = repair_name(call.name, self._offer.known_names)
        if schema := self._offer.schema_of(call.name):
            call.arguments = repair_arguments(call.arguments, schema)

    def intent_of(self, call: pb.ToolCall, by_user: bool) -> Intent:
        if call.id not in self._prepared:
            try:
                self._prepared[call.id] = self._errand(call) if by_user else self._prepare(call)
            except ToolError as error:
                refusal = one_line(well_formed(str(error)), limits.TOOL_ERROR_CHARACTERS)
                self._prepared[call.id] = _Prepared(Intent(refusal=refusal))
        return self._prepared[call.id].intent

    def forget_calls(self) -> None:
        self._prepared.clear()

    async def add_diffs(self, events: Sequence[pb.Event]) -> list[bytes]:
        """Complete the approvals that these events ask for, and return what is to be stored."""
        diffs = []
        for event in events:
            approval = event.approval_requested.approval
            if approval.id and self._prepared[approval.id].preview:
                diffs.append(diff := await self._diff(self._prepared[approval.id]))
                approval.diff.CopyFrom(content_of(diff))
        return diffs

    async def run(
        self, call: pb.ToolCall, approved_diff: str, output_bytes: int, parent: Context, stop: Stop
    ) -> Outcome:
        prepared = self._prepared[call.id]
        assert prepared.run is not None
        effects = Effects(pb.ToolEnded(call_id=call.id), tracks_files=self._snapshots is not None)
        scope = Scope(
            self._permissions,
            self._environment,
            self._library,
            stop,
            output_bytes,
            prepared.intent.subject,
            effects,
        )
        span = spans.start_tool(parent, call)
        try:
            if approved_diff and content_of(await self._diff(prepared)).hash != approved_diff:
                raise ToolError(CHANGED_SINCE)
            stop.check()
            output, error = await prepared.run(scope), ""
        except ToolError as failure:
            output, error = failure.output, str(failure)
        except Exception as failure:
            output, error = "", f"{type(failure).__name__}: {failure}"
        if len(output) > limits.MIB:  # Hashing it would hold up every other session.
            result, whole = await scope.in_thread(shorten, output, output_bytes)
        else:
            result, whole = shorten(output, output_bytes)
        result.error = well_formed(error[: limits.TOOL_ERROR_CHARACTERS])
        spans.end_tool(span, result)
        effects.ended.result.MergeFrom(result)
        effects.ended.instruction_folders.extend(await self._instruction_folders(prepared, scope))
        return effects.ended, [*effects.contents, whole] if whole else effects.contents

    async def _instruction_folders(self, prepared: _Prepared, scope: Scope) -> list[str]:
        """This takes a few `stat` calls for each folder on the paths, and opens no file."""
        find, paths = self._surroundings.instruction_folders, prepared.paths
        if sum(1 + path.count("/") for path in paths) <= FOLDERS_IN_PLACE:
            return find(paths)
        return await scope.in_thread(find, paths)

    async def _diff(self, prepared: _Prepared) -> bytes:
        assert prepared.preview is not None
        return await SCANS.run(self._library.session.id, prepared.preview)

    def _errand(self, call: pb.ToolCall) -> _Prepared:
        if call.name == Revert.tool_name:
            return _Prepared(Intent(), _parse(Revert, call).run)
        prepared = self._command(_parse(Bash, call))
        return replace(prepared, intent=replace(prepared.intent, needs_consent=False))

    def _prepare(self, call: pb.ToolCall) -> _Prepared:
        if call.name in BUILT_IN and call.name in self._offer.names:
            return self._built_in(_parse(BUILT_IN[call.name], call))
        if call.name in self._offer.of_client:
            return _Prepared(self._outside(call, call.name, Verdict.ALLOW, Performer.CLIENT))
        for server in self._offer.servers:
            if server.may_have(call.name):
                intent = self._outside(
                    call, server.rule_name(call.name), Verdict.ASK, Performer.RUNNER
                )
                return _Prepared(intent, partial(server.call, call.name, _arguments(call)))
        offered = ", ".join(tool.name for tool in self._offer.definitions)
        raise ToolError(f"There is no tool {call.name[:100]!r}. The tools are {offered}.")

    def _built_in(self, tool: Tool) -> _Prepared:
        judge = partial(self._permissions.judge, tool.tool_name, default=Verdict.ALLOW)
        if isinstance(tool, Write | Edit):
            if os.path.basename(tool.path) in ("", ".", ".."):  # Resolving the path would hide it.
                raise ToolError(
                    f"{tool.path!r} names a folder. Give a file's path: write makes the folders "
                    "above a file."
                )
            intent = replace(self._judge_path(tool), has_diff=True)
            diff = partial(preview, tool, intent.subject, self._permissions)
            return _Prepared(intent, tool.run, [intent.subject], diff)
        if isinstance(tool, PathTool):
            intent = self._judge_path(tool)
            return _Prepared(intent, tool.run, [intent.subject])
        if isinstance(tool, Bash):
            return self._command(tool)
        if isinstance(tool, Task):
            if tool.agent not in self._offer.agents:
                raise ToolError(
                    f"There is no such agent. They are {', '.join(self._offer.agents)}."
                )
            asks, task = _asks(judge(tool.agent)), f"{tool.agent}: {tool.prompt}"
            return _Prepared(Intent(task, needs_consent=asks, performer=Performer.CHILD))
        subject = getattr(tool, "name", "")  # A skill's.
        return _Prepared(Intent(subject, True, needs_consent=_asks(judge(subject))), tool.run)

    def _command(self, tool: Bash) -> _Prepared:
        if len(tool.command.encode()) > COMMAND_BYTES:
            raise ToolError("The command is over the limit of 128 KiB. Put long text in a file.")
        intent = Intent(
            tool.command, needs_consent=_asks(self._permissions.judge_command(tool.command))
        )
        run = partial(self._snapshots.around, tool.run) if self._snapshots else tool.run
        return _Prepared(intent, run, paths_in_command(tool.command))

    def _outside(
        self, call: pb.ToolCall, rule_name: str, default: Verdict, performer: Performer
    ) -> Intent:
        """The intent of a call to an MCP or client tool, whose effects the runner cannot tell."""
        arguments = _arguments(call)
        if not is_json_object(call.arguments or "{}"):  # Python reads more than other languages do.
            raise ToolError("The arguments are not valid JSON.")
        try:
            verdict = self._permissions.judge_arguments(
                rule_name, arguments, call.arguments, default
            )
        except RecursionError:
            raise ToolError("The arguments are nested too deeply.") from None
        asks = _asks(verdict)
        return Intent(call.arguments, needs_consent=asks, whole_tool=True, performer=performer)

    def _judge_path(self, tool: PathTool) -> Intent:
        if len(tool.path) > PATH_CHARACTERS:
            raise ToolError(f"The path is over the limit of {PATH_CHARACTERS} characters.")
        try:
            named = tool.full_path(self._permissions.directory)
            path = os.path.realpath(named)
            path.encode()
        except (ValueError, OSError) as error:
            raise ToolError(f"{tool.path!r} is not a usable path: {error}") from None
        if is_within(path, self._permissions.home):
            raise ToolError(f"{tool.path} is in Tenure's own folder, which no tool may reach")
        verdict = self._permissions.judge_path(
            tool.tool_name, path, named=os.path.normpath(named), read_only=tool.read_only
        )
        return Intent(path, tool.read_only, needs_consent=_asks(verdict), file=path)


def _asks(verdict: Verdict) -> bool:
    if verdict is Verdict.DENY:
        raise ToolError(notes.FORBIDDEN)
    return verdict is Verdict.ASK


def _is_exact(call: pb.ToolCall) -> bool:
    """Whether a built-in tool takes the call as it is. Most calls are, and this is quick to see."""
    if call.name == Task.tool_name:  # Its class does not know the names of the agents.
        return False
    try:
        BUILT_IN[call.name].model_validate_json(call.arguments, strict=True)
    except ValidationError:
        return False
    return True


def _arguments(call: pb.ToolCall) -> dict[str, Any]:
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError) as error:
        raise ToolError(f"The arguments are not valid JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ToolError("The arguments must be a JSON object.")
    return arguments


def _parse(tool: type[SomeTool], call: pb.ToolCall) -> SomeTool:
    given = {
        well_formed(name): well_formed(value) if isinstance(value, str) else value
        for name, value in _arguments(call).items()
        if value is not None  # Models write null for what they leave out.
    }
    try:
        return tool.model_validate(given)
    except ValidationError as invalid:
        problems = (f"{error['loc'][0]}: {error['msg']}" for error in invalid.errors())
        takes = f"{tool.tool_name} takes {', '.join(tool.model_fields)}"
        raise ToolError(f"The arguments are not valid. {'; '.join(problems)}. {takes}.") from None
