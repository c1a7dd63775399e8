"""What every tool is made of."""

import asyncio
import io
import os
import stat
from collections.abc import Awaitable, Callable, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict

from tenure import v1 as pb
from tenure.core import limits, notes
from tenure.core.files import content_of, file_of
from tenure.core.permissions import Permissions
from tenure.core.skills import Skill
from tenure.core.text import well_formed
from tenure.runner.tools.environment import CommandEnvironment
from tenure.runner.tools.pools import FILES
from tenure.store.log import Log

T = TypeVar("T")

PATH_CHARACTERS = 4096  # No system takes a longer path, and resolving one takes quadratic time.
CHANGE_BYTES = 200  # What a `FileChange` takes beside its path.


class ToolError(Exception):
    """Becomes the call's result. `output` is what the call gave before it failed."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


class Stop:
    """Asks running calls to end. Unlike a cancelled task, a stopped call still gives a result."""

    def __init__(self, lease_stands: Callable[[], bool]) -> None:
        self._lease_stands = lease_stands
        self.reason = ""
        self.requested: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def set(self, reason: str) -> None:
        if not self.reason:
            self.reason = reason
            self.requested.set_result(reason)

    async def wait(self) -> None:
        await asyncio.shield(self.requested)

    async def or_done(self, work: asyncio.Future[Any], timeout_s: float | None = None) -> None:
        """Wait until the work ends, a stop is requested or time is up. The work goes on."""
        await asyncio.wait([work, self.requested], timeout=timeout_s, return_when="FIRST_COMPLETED")

    def check(self) -> None:
        """Safe to call from a thread."""
        if self.reason or not self._lease_stands():  # The process may have been frozen.
            raise ToolError(self.reason or notes.SHUT_DOWN)


class Image(NamedTuple):
    """A file at one moment."""

    data: bytes
    mode: int


class Effects:
    """What a call leaves beside its output: files for the model, and changes for a revert."""

    def __init__(self, ended: pb.ToolEnded, *, tracks_files: bool) -> None:
        self.ended, self.tracks_files = ended, tracks_files
        self.contents: list[bytes] = []
        self._missed = False
        self._event_room, self._content_room = limits.MIB, limits.SNAPSHOT_CALL_BYTES

    def attach(self, name: str, data: bytes) -> None:
        sizes = [file.content.size_bytes for file in self.ended.result.files]
        limits.check_attachments([*sizes, len(data)])
        self.ended.result.files.append(file_of(name, data))
        self.contents.append(data)

    def has_room(self, path: str, size: int) -> bool:
        return self._event_room >= len(path.encode()) + CHANGE_BYTES and self._content_room >= size

    def changed(self, path: str, before: Image | None, after: bytes | None) -> None:
        if path != well_formed(path):
            self._miss("a file's name is not UTF-8")
        elif not self.has_room(path, len(before.data) if before else 0):
            self._miss("one call changed too many files")
        elif before or not self._missed:
            change = pb.FileChange(
                path=path, after_hash="" if after is None else content_of(after).hash
            )
            if before:
                change.before.CopyFrom(content_of(before.data))
                change.mode = before.mode
                self.contents.append(before.data)
            self._event_room -= change.ByteSize()
            self._content_room -= change.before.size_bytes
            self.ended.changes.append(change)

    def _miss(self, why: str) -> None:
        """A new file may be a moved one whose removal is missing, and so must not be reverted."""
        if not self._missed:
            kept = [copy(change) for change in self.ended.changes if change.HasField("before")]
            self.ended.ClearField("changes")
            self.ended.changes.extend(kept)
        self._missed, self.ended.changes_unknown = True, why


@dataclass(frozen=True)
class Library:
    """What a session can look up."""

    session: pb.Session  # As it was when the execution began.
    log: Log
    skills: Callable[[], Awaitable[Mapping[str, Skill]]]


@dataclass(frozen=True, slots=True)
class Scope:
    """Where a call runs."""

    permissions: Permissions
    environment: CommandEnvironment
    library: Library
    stop: Stop
    output_bytes: int
    path: str  # The call's own path as it was judged, with its links resolved.
    effects: Effects

    async def in_thread(self, function: Callable[..., T], *arguments: object) -> T:
        """For work that would hold up other sessions on the event loop, and has a bound."""
        return await FILES.run(self.library.session.id, function, *arguments)


class Tool(BaseModel):
    """A subclass is a tool: its fields are the arguments, and its docstring is for the model."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    tool_name: ClassVar[str]
    read_only: ClassVar[bool]

    async def run(self, scope: Scope) -> str:
        raise NotImplementedError


class PathTool(Tool):
    """A tool that works on a file or a folder."""

    path: str

    def full_path(self, directory: str) -> str:
        """The path as the call names it, from the root and with its links left as they are."""
        return os.path.join(directory, os.path.expanduser(self.path))


def open_regular(path: str) -> io.BufferedReader:
    """Open for reading, but not a pipe or a device, and not through a link made since judging."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode):
        os.close(descriptor)
        kind = "a directory; list it with glob" if stat.S_ISDIR(mode) else "not a regular file"
        raise ToolError(f"{path} is {kind}")
    return os.fdopen(descriptor, "rb")
