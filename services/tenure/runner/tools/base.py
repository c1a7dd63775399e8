"""What every tool is made of."""

import asyncio
import os
import stat
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import BinaryIO, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict

from tenure.core.permissions import Permissions
from tenure.store.events import Events

T = TypeVar("T")

# Apart from the loop's own pool, so that slow searches cannot hold up name lookups.
_THREADS = ThreadPoolExecutor(64, "tool")


class ToolError(Exception):
    """Becomes the call's result. `output` is what the call gave before it failed."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


class Stop:
    """Asks running calls to end. Unlike a cancelled task, a stopped call still gives a result."""

    def __init__(self) -> None:
        self.reason = ""
        self.requested: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def set(self, reason: str) -> None:
        if not self.reason:
            self.reason = reason
            self.requested.set_result(reason)

    async def wait(self) -> None:
        await asyncio.shield(self.requested)

    def check(self) -> None:
        """Safe to call from a thread."""
        if self.reason:
            raise ToolError(self.reason)


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    folder: str
    text: str


@dataclass(frozen=True)
class Library:
    """What a session can look up."""

    session_id: str
    events: Events
    skills: Callable[[], Mapping[str, Skill]]


@dataclass(frozen=True, slots=True)
class Scope:
    """Where a call runs."""

    permissions: Permissions
    secret_variables: Collection[str]
    library: Library
    stop: Stop
    output_bytes: int
    path: str  # The call's own path as it was judged, with its links resolved.


class Tool(BaseModel):
    """A subclass is a tool: its fields are the arguments, and its docstring is for the model."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    tool_name: ClassVar[str]
    read_only: ClassVar[bool]

    async def run(self, scope: Scope) -> str:
        raise NotImplementedError


class PathTool(Tool):
    """A tool that works on a file or a folder, with blocking calls."""

    path: str

    async def run(self, scope: Scope) -> str:
        return await in_thread(self.work, scope)

    def work(self, scope: Scope) -> str:
        raise NotImplementedError


def in_thread(function: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(_THREADS, function, *arguments)


def open_regular(path: str) -> BinaryIO:
    """Open for reading, but not a pipe or a device, and not through a link made since judging."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode):
        os.close(descriptor)
        kind = "a directory; list it with glob" if stat.S_ISDIR(mode) else "not a regular file"
        raise ToolError(f"{path} is {kind}")
    return os.fdopen(descriptor, "rb")


def is_binary(start: bytes) -> bool:
    """Text may hold a stray NUL. Executables, images and UTF-16 are full of them."""
    sample = start[:8192]
    return sample.count(0) > max(4, len(sample) // 100)
