"""Puts files back as they were. Only a user can call it."""

import hashlib
import os
from collections.abc import AsyncIterator
from pathlib import Path

from tenure import v1 as pb
from tenure.core import notes
from tenure.core.permissions import is_within
from tenure.core.reverts import Change, undo
from tenure.runner.tools.base import Scope, Tool, ToolError, open_regular
from tenure.runner.tools.files import can_keep, remove_file, replace_file

UNSEEN = (
    "Not looked at: what commands changed in ignored files, in .git or outside the directory, "
    "and what MCP and client tools changed."
)
# The tools that record all that they change. A subagent's calls are read from its own log.
RECORDED_TOOLS = ("write", "edit", "task", "revert")


class Revert(Tool):
    tool_name = "revert"
    read_only = False

    message_id: str
    force: bool

    async def run(self, scope: Scope) -> str:
        by_path: dict[str, list[Change]] = {}
        lines, left, ran_commands = [], [], False
        if not scope.effects.tracks_files:
            left.append("not recorded: any change made while `snapshots` is off in the config")
        scope.effects.tracks_files = True
        for event in sorted(await self._calls(scope), key=lambda each: each.time.ToMicroseconds()):
            ran_commands |= event.HasField("tool_started")
            if event.HasField("session_arrived"):
                left.append("kept what was changed before the session came to this directory")
            for file in event.tool_ended.changes:
                by_path.setdefault(file.path, []).append(Change(event.session_id, file))
            if why := event.tool_ended.changes_unknown:
                left.append(f"not recorded: {why}")
        for path, changes in sorted(by_path.items()):
            scope.stop.check()
            shown = path.removeprefix(f"{scope.permissions.directory}/")
            try:
                done, whole = await self._put_back(path, changes, scope)
            except (OSError, ToolError) as error:
                left.append(f"kept {shown}: {error}")
                continue
            lines += [f"{done} {shown}"] if done else []
            if not whole:
                left.append(f"kept what something else wrote to {shown}")
        said = [*lines, *dict.fromkeys(left)] or ["There is nothing to put back."]
        report = "\n".join(said + [UNSEEN] * ran_commands)
        if left:
            raise ToolError("Not everything was put back.", report)
        return report

    async def _put_back(self, path: str, changes: list[Change], scope: Scope) -> tuple[str, bool]:
        now = await scope.in_thread(_hash_of, path, scope)
        change, whole = undo(changes, now, force=self.force)
        if change is None or change.file.before.hash == now:
            return "", whole
        if not await scope.in_thread(can_keep, Path(path), scope.effects):
            raise ToolError("what it holds is secret, or more than this revert can store")
        if not change.file.HasField("before"):
            await scope.in_thread(remove_file, Path(path), scope.effects)
            return "removed", whole
        data = await scope.library.log.contents.whole(change.session_id, change.file.before.hash)
        await scope.in_thread(replace_file, Path(path), data, scope.effects, change.file.mode)
        return "restored", whole

    async def _calls(self, scope: Scope) -> list[pb.Event]:
        """The events of the calls to undo, those of subagents included."""
        found = not self.message_id
        since: list[pb.Event] = []
        prompts, calls = set(), _Calls()
        async for event in scope.library.log.events.between(scope.library.session, -1):
            admitted, promoted = event.input_admitted.input, event.input_promoted.input_id
            if (
                admitted.id
                and not admitted.HasField("call")
                and not notes.is_continuation(admitted)
            ):
                prompts.add(admitted.id)
            if self.message_id:
                found |= self.message_id in (promoted, event.turn_started.message_id)
            elif promoted in prompts:
                since.clear()
            if event.HasField("session_arrived") and since:  # What came before was of other files.
                lost = any(e.tool_ended.changes or e.HasField("session_arrived") for e in since)
                since = [event] if lost else []
            if (kept := calls.take(event)) and found:
                since.append(kept)
        if not found:
            raise ToolError(f"The session has no prompt or answer {self.message_id}.")
        for event in since:  # It grows, by the events of each subagent.
            if child_id := event.tool_delegated.child.session_id:
                since += [k async for e in _log_of_child(scope, child_id) if (k := calls.take(e))]
        return since


async def _log_of_child(scope: Scope, child_id: str) -> AsyncIterator[pb.Event]:
    """Only a log that was written here, since a revert writes whatever files the log names.

    That rules out a copy, and a session that has arrived from elsewhere, which has no parent.
    """
    log, project = scope.library.log, scope.library.session.project
    found = await log.sessions.find(child_id)
    child = found.session if found else pb.Session()
    if child.project == project and child.parent.session_id and not child.copy:
        async for event in log.events.between(child, -1, child.last_seq):
            yield event
    else:
        why = f"any change by the subagent {child_id}, which has moved or been deleted"
        yield pb.Event(tool_ended=pb.ToolEnded(changes_unknown=why))


class _Calls:
    """Picks from a log, read in order, the events that bear on a revert."""

    def __init__(self) -> None:
        self._users_own: set[str] = set()
        self._commands: set[str] = set()  # Calls that may change more than they record.

    def take(self, event: pb.Event) -> pb.Event | None:
        ended, delegated, admitted = event.tool_ended, event.tool_delegated, event.input_admitted
        if admitted.input.call.name == "bash":
            self._users_own.add(admitted.input.id)
        calls = (part.tool for part in event.answer_ended.parts if part.HasField("tool"))
        self._commands.update(call.id for call in calls if call.name not in RECORDED_TOOLS)
        if (event.tool_started.call_id or delegated.call.id) in self._commands:
            return pb.Event(tool_started=pb.ToolStarted(), time=event.time)
        if ended.call_id in self._users_own:
            return None
        if ended.result.error in (notes.OUTCOME_UNKNOWN, notes.RAN_ELSEWHERE):
            ended.changes_unknown = "a call whose outcome is unknown"
        matters = ended.changes or ended.changes_unknown or delegated.child.session_id
        return _slim(event) if matters else None


def _slim(event: pb.Event) -> pb.Event:
    """A new message, without the output: clearing a field frees nothing."""
    if event.HasField("tool_ended"):
        event.tool_ended.ClearField("result")
    return pb.Event.FromString(event.SerializeToString())


def _hash_of(path: str, scope: Scope) -> str:
    if os.path.realpath(path) != path or is_within(path, scope.permissions.home):
        raise ToolError("it is now reached through a link")
    try:
        with open_regular(path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        return ""
