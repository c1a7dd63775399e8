"""Puts files back as they were. Only a user can call it."""

import hashlib
import os
from collections.abc import AsyncIterator
from pathlib import Path

from tenure import v1 as pb
from tenure.core import notes
from tenure.core.permissions import is_within
from tenure.core.reverts import Change, undo
from tenure.runner.tools.base import Scope, Tool, ToolError, in_thread, open_regular
from tenure.runner.tools.files import can_keep, remove_file, replace_file


class Revert(Tool):
    tool_name = "revert"
    read_only = False

    message_id: str
    force: bool

    async def run(self, scope: Scope) -> str:
        by_path: dict[str, list[Change]] = {}
        lines, left = [], []
        scope.effects.tracks_files = True
        for event in sorted(await self._calls(scope), key=lambda each: each.time.ToMicroseconds()):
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
        report = "\n".join([*lines, *dict.fromkeys(left)])
        if left:
            raise ToolError("Not everything was put back.", report)
        return report or "There is nothing to put back."

    async def _put_back(self, path: str, changes: list[Change], scope: Scope) -> tuple[str, bool]:
        now = await in_thread(_hash_of, path, scope)
        change, whole = undo(changes, now, force=self.force)
        if change is None or change.file.before.hash == now:
            return "", whole
        if not await in_thread(can_keep, Path(path), scope.effects):
            raise ToolError("what it holds is secret, or more than this revert can store")
        if not change.file.HasField("before"):
            await in_thread(remove_file, Path(path), scope.effects)
            return "removed", whole
        data = await scope.library.log.contents.whole(change.session_id, change.file.before.hash)
        await in_thread(replace_file, Path(path), data, scope.effects, change.file.mode)
        return "restored", whole

    async def _calls(self, scope: Scope) -> list[pb.Event]:
        """The ends of the calls to undo, those of subagents included."""
        found = not self.message_id
        since: list[pb.Event] = []
        prompts, users_own = set(), set()
        async for event in scope.library.log.events.between(scope.library.session, -1):
            admitted, promoted = event.input_admitted.input, event.input_promoted.input_id
            if (
                admitted.id
                and not admitted.HasField("call")
                and not notes.is_continuation(admitted)
            ):
                prompts.add(admitted.id)
            if admitted.call.name == "bash":
                users_own.add(admitted.id)
            if self.message_id:
                found |= self.message_id in (promoted, event.turn_started.message_id)
            elif promoted in prompts:
                since.clear()
            if event.HasField("session_arrived"):  # What came before was of other files.
                since.clear()
            if found and _matters(event) and event.tool_ended.call_id not in users_own:
                since.append(_slim(event))
        if not found:
            raise ToolError(f"The session has no prompt or answer {self.message_id}.")
        for event in since:  # It grows, by the events of each subagent.
            if child_id := event.tool_delegated.child.session_id:
                since += [_slim(e) async for e in _log_of_child(scope, child_id) if _matters(e)]
        return since


async def _log_of_child(scope: Scope, child_id: str) -> AsyncIterator[pb.Event]:
    """Nothing if the subagent has been deleted, even if another session now has its id."""
    log, project = scope.library.log, scope.library.session.project
    child = await log.sessions.find(child_id)
    if child and child.session.project == project and child.session.HasField("parent"):
        async for event in log.events.between(child.session, -1):
            yield event


def _matters(event: pb.Event) -> bool:
    ended = event.tool_ended
    return bool(ended.changes or ended.changes_unknown or event.tool_delegated.child.session_id)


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
