"""The connection to one MCP server, which is made again whenever it fails."""

import asyncio
import importlib
import logging
import re
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

from tenure.concurrency import Background, Bell
from tenure.core.text import one_line
from tenure.core.tool_sets import ToolSet, server_tools
from tenure.hosting.config import McpConfig
from tenure.runner.tools import mcp_client
from tenure.runner.tools.base import Scope, ToolError
from tenure.runner.tools.mcp_results import output_of

if TYPE_CHECKING:
    from mcp import Client

LIST_EVERY_S = 60
LIST_S = 5
MAX_PAUSE_S = 30
# What a server prints may hold its keys, so it is not quoted to the model or stored in a session.
SEE_LOGS = "; its standard error is in the runner's log (`tenure logs runner`)"

log = logging.getLogger(__name__)


class McpServer:
    def __init__(
        self, name: str, config: McpConfig, directory: str | None, background: Background
    ) -> None:
        """With a directory, the server is a process that serves that directory alone."""
        self.name, self.config, self.directory = name, config, directory
        self.tools = ToolSet()  # As last listed, so that requests stay the same.
        self.trouble = ""  # Why it cannot be reached.
        # Done once it has been reached, or has failed to be.
        self.tried: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._attempt = self.tried
        self._entries: list[object] = []
        self._client: Client | None = None
        self._calls = 0
        self._listed = False  # On the current connection.
        self._doubted, self._wanted = Bell(), Bell()
        self.keeper = background.spawn(self._keep_connected())
        self.keeper.add_done_callback(lambda _: self._end_attempt())

    def may_have(self, tool: str) -> bool:
        usable = self.tools.usable
        return tool in usable if usable else tool.startswith(f"{self.name}__")

    def rule_name(self, tool: str) -> str:
        """What permission rules call one of its tools."""
        known = self.tools.usable.get(tool)
        return known.rule_name if known else tool

    async def call(self, tool: str, arguments: dict[str, Any], scope: Scope) -> str:
        if self._client is None:
            self._wanted.ring()
            await scope.stop.or_done(self._attempt, 2 * LIST_S + self.config.start_timeout_s)
            scope.stop.check()
        if self._client is None:
            why = self.trouble or "it did not answer in time"
            raise ToolError(
                f"The call was not made. The MCP server {self.name} cannot be reached: {why}."
            )
        if (known := self.tools.usable.get(tool)) is None:
            raise ToolError("The call was not made. There is no such tool.")
        calling = asyncio.create_task(
            mcp_client.call_tool(self._client, known.own_name, known.own_arguments(arguments))
        )
        self._calls += 1
        try:
            await scope.stop.or_done(calling, self.config.timeout_s)
        finally:
            self._calls -= 1
            unanswered = calling.cancel()
        if unanswered:
            scope.stop.check()
        if unanswered or calling.exception():
            self._doubt()
            why = (
                f"no answer in {self.config.timeout_s:g} s"
                if unanswered
                else _cause(calling.exception())
            )
            raise ToolError(
                f"The MCP server {self.name} failed: {why}. The call may have had effects."
            )
        return await scope.in_thread(output_of, calling.result(), scope.effects.attach)

    def _doubt(self) -> None:
        """Later calls wait until the server has shown that it lives, or has been replaced."""
        self._client = None
        self._doubted.ring()

    async def _keep_connected(self) -> None:
        await asyncio.to_thread(importlib.import_module, "mcp")  # It takes two seconds.
        for name in ("mcp", "httpx2"):  # What they would report, callers are told.
            logging.getLogger(name).setLevel(logging.CRITICAL)
        pause_s = 0.0
        while True:
            self._listed = False
            try:
                await self._stay_connected()
            except Exception as error:
                self._client = None
                self.trouble = _cause(error)
                if self.config.command and not isinstance(error, LookupError):  # It was started.
                    self.trouble += SEE_LOGS
                log.warning("the MCP server %s cannot be reached: %s", self.name, self.trouble)
            if self._listed:
                pause_s = 0
                continue
            self._end_attempt()
            self._wanted.forget()
            await self._wanted.wait(pause_s := min(2 * pause_s + 1, MAX_PAUSE_S))

    async def _stay_connected(self) -> None:
        async with AsyncExitStack() as stack:
            async with asyncio.timeout(self.config.start_timeout_s):
                client = await mcp_client.connect(self.config, self.directory, stack)
                entries = await mcp_client.list_tools(client)
            while True:
                await self._learn(entries)
                self._listed = True
                self._client, self.trouble = client, ""
                self._end_attempt()
                # A server that is busy with a call may be slow to list, and is not to be blamed.
                while not await self._doubted.wait(LIST_EVERY_S) and self._calls:
                    pass
                async with asyncio.timeout(LIST_S):
                    entries = await mcp_client.list_tools(client)

    def _end_attempt(self) -> None:
        if not self._attempt.done():
            self._attempt.set_result(None)
        if not self.keeper.done():
            self._attempt = asyncio.get_running_loop().create_future()

    async def _learn(self, entries: list[object]) -> None:
        if entries != self._entries:
            self.tools = await asyncio.to_thread(server_tools, self.name, entries)
            self._entries = entries


def _cause(error: BaseException | None) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    # An address may hold a key.
    return one_line(re.sub(r"https?://\S+", "its URL", str(error)) or type(error).__name__, 300)
