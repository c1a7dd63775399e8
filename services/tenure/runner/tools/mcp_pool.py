"""Which MCP servers a runner is connected to, and for how long.

Sessions share one connection to each configured server. On the local stack, a server that is a
command is instead started once for each directory that sessions work in.
"""

import asyncio
import os
from collections.abc import Hashable
from dataclasses import dataclass, field

from tenure import v1 as pb
from tenure.concurrency import Background
from tenure.core.omissions import omission
from tenure.hosting.config import Config, McpConfig
from tenure.runner.tools.mcp import McpServer

# Limits on the processes of one configured server. A process that no session uses is kept for a
# while, because it may hold state that the next prompt needs.
MAX_PROCESSES = 32
MAX_IDLE_PROCESSES = 4
IDLE_S = 1800


@dataclass(frozen=True)
class SessionServers:
    servers: list[McpServer] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)  # Those that have too many processes.

    def omissions(self) -> list[pb.Omission]:
        """A server that was reached once keeps its tools, so that requests stay the same."""
        down = (each for each in self.servers if each.trouble and not each.tools.usable)
        reasons = {server.name: f"it cannot be reached: {server.trouble}" for server in down}
        reasons |= dict.fromkeys(self.refused, f"it already runs in {MAX_PROCESSES} directories")
        return [omission(f"the MCP server {name}", reason) for name, reason in reasons.items()]


@dataclass(eq=False)
class _Entry:
    server: McpServer
    # The directory's inode. A process would stay behind in one that was removed and made again.
    inode: int | None
    users: set[Hashable] = field(default_factory=set)
    expiry: asyncio.TimerHandle | None = None


class McpPool:
    """A server that an execution has acquired stays until it is released, whatever the config."""

    def __init__(self, background: Background, config: Config, *, per_directory: bool) -> None:
        self._background, self._per_directory = background, per_directory
        self._configured = config.mcp
        self._entries: list[_Entry] = []  # The most recently released last.
        self._held: dict[Hashable, set[_Entry]] = {}
        for name, settings in config.mcp.items():
            if not self._is_per_directory(settings):
                self._start(name, settings, None)

    def acquire(self, user: Hashable, config: Config, directory: str) -> SessionServers:
        """The servers for a session in this directory. Those that do not run yet are started."""
        if config.mcp is not self._configured:
            self._configured = config.mcp
            self._close_unwanted()
        found = SessionServers()
        for name, settings in config.mcp.items():
            own = directory if self._is_per_directory(settings) else None
            if entry := self._find(name, settings, own) or self._start(name, settings, own):
                entry.users.add(user)
                self._held.setdefault(user, set()).add(entry)
                if entry.expiry:
                    entry.expiry.cancel()
                found.servers.append(entry.server)
            else:
                found.refused.append(name)
        return found

    def release(self, user: Hashable) -> None:
        for entry in self._held.pop(user, ()):
            entry.users.remove(user)
            if not entry.users:
                self._entries.remove(entry)
                self._entries.append(entry)
                if entry.server.directory:
                    entry.expiry = asyncio.get_running_loop().call_later(IDLE_S, self._close, entry)
                self._close_unwanted()

    def running(self, config: Config, directory: str) -> SessionServers:
        """Like `acquire`, for a look at their tools. It starts none."""
        entries = (
            self._find(name, settings, directory if self._is_per_directory(settings) else None)
            for name, settings in config.mcp.items()
        )
        return SessionServers([entry.server for entry in entries if entry])

    def _is_per_directory(self, settings: McpConfig) -> bool:
        return self._per_directory and bool(settings.command)

    def _find(self, name: str, settings: McpConfig, directory: str | None) -> _Entry | None:
        wanted = (name, directory, _inode(directory), settings)
        for entry in self._entries:
            server = entry.server
            if (server.name, server.directory, entry.inode, server.config) == wanted:
                return entry
        return None

    def _start(self, name: str, settings: McpConfig, directory: str | None) -> _Entry | None:
        in_use = sum(entry.server.name == name for entry in self._entries if entry.users)
        if directory and in_use >= MAX_PROCESSES:
            return None
        server = McpServer(name, settings, directory, self._background)
        self._entries.append(entry := _Entry(server, _inode(directory)))
        return entry

    def _close_unwanted(self) -> None:
        """Of those that nobody uses: any whose config is outdated, and the oldest of too many."""
        kept = dict.fromkeys(self._configured, 0)
        for entry in [each for each in reversed(self._entries) if not each.users]:
            name = entry.server.name
            if (
                self._configured.get(name) == entry.server.config
                and kept[name] < MAX_IDLE_PROCESSES
            ):
                kept[name] += 1
            else:
                self._close(entry)

    def _close(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        if entry.expiry:
            entry.expiry.cancel()
        entry.server.keeper.cancel()


def _inode(directory: str | None) -> int | None:
    try:
        return os.stat(directory).st_ino if directory else None
    except OSError:
        return None
