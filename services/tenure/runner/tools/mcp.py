"""The configured MCP servers. A runner has one connection to each, which its sessions share."""

import asyncio
import importlib
import itertools
import logging
import os
import re
import shutil
import sys
from base64 import b64decode
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Any

import orjson

from tenure import v1 as pb
from tenure.concurrency import Background, Bell
from tenure.core import limits
from tenure.core.errors import TenureError
from tenure.core.text import one_line, well_formed
from tenure.hosting.config import Config, McpConfig
from tenure.runner.tools import reaper
from tenure.runner.tools.base import Scope, ToolError

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import CallToolResult

LIST_EVERY_S = 60
LIST_S = 5
MAX_PAUSE_S = 30
MAX_PAGES = 100
# Its input closes however the runner dies, but a server that hangs would not notice.
KEEPER = '("$1" -I -S "$2" --after-input <&0 >/dev/null 2>&1 &); exec -- "${@:3}"'

log = logging.getLogger(__name__)


class McpServer:
    def __init__(self, name: str, config: McpConfig, background: Background) -> None:
        self.name, self.config = name, config
        self.tools: list[pb.ToolDefinition] = []  # As last listed, so that requests stay the same.
        self.trouble = ""
        # Done once it has been reached, or has failed to be.
        self.tried: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._attempt = self.tried
        self._own_names: dict[str, str] = {}
        self._client: Client | None = None
        self._calls = 0
        self._listed = False  # On the current connection.
        self._doubted, self._wanted = Bell(), Bell()
        self.keeper = background.spawn(self._keep_connected())
        self.keeper.add_done_callback(lambda _: self._end_attempt())

    def may_have(self, tool: str) -> bool:
        return tool in self._own_names or (not self.tools and tool.startswith(f"{self.name}__"))

    async def call(self, tool: str, arguments: dict[str, Any], scope: Scope) -> str:
        if self._client is None:
            self._wanted.ring()
            await scope.stop.or_done(self._attempt, 2 * LIST_S + self.config.start_timeout_s)
            scope.stop.check()
        if self._client is None or tool not in self._own_names:
            raise ToolError(f"The call was not made. {self.trouble or 'There is no such tool.'}")
        calling = asyncio.create_task(self._client.call_tool(self._own_names[tool], arguments))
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
        return _output(calling.result(), scope)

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
                self.trouble = f"The MCP server {self.name} cannot be reached: {_cause(error)}."
                log.warning("%s", self.trouble)
            if self._listed:
                pause_s = 0
                continue
            self._end_attempt()
            self._wanted.forget()
            await self._wanted.wait(pause_s := min(2 * pause_s + 1, MAX_PAUSE_S))

    async def _stay_connected(self) -> None:
        async with AsyncExitStack() as stack:
            async with asyncio.timeout(self.config.start_timeout_s):
                client = await _connect(self.config, stack)
                await self._list(client)
            self._listed = True
            while True:
                self._client, self.trouble = client, ""
                self._end_attempt()
                # A server that is busy with a call may be slow to list, and is not to be blamed.
                while not await self._doubted.wait(LIST_EVERY_S) and self._calls:
                    pass
                async with asyncio.timeout(LIST_S):
                    await self._list(client)

    def _end_attempt(self) -> None:
        if not self._attempt.done():
            self._attempt.set_result(None)
        if not self.keeper.done():
            self._attempt = asyncio.get_running_loop().create_future()

    async def _list(self, client: "Client") -> None:
        tools: dict[str, pb.ToolDefinition] = {}
        own_names, cursor = {}, None
        for _ in range(MAX_PAGES):
            page = await client.list_tools(cursor=cursor, cache_mode="refresh")
            for tool in page.tools:
                name = _free_name(f"{self.name}__{tool.name}", tools.__contains__)
                schema = {"properties": {}, **tool.input_schema, "type": "object"}
                own_names[name] = tool.name
                tools[name] = pb.ToolDefinition(
                    name=name,
                    description=well_formed(tool.description or ""),
                    parameters=orjson.dumps(schema).decode(),
                )
            if not (cursor := page.next_cursor):
                break
        self.tools, self._own_names = [tools[name] for name in sorted(tools)], own_names


class McpServers:
    def __init__(self, background: Background) -> None:
        self._background = background
        self._servers: dict[str, McpServer] = {}

    def of(self, config: Config) -> list[McpServer]:
        """Those that the config now has. The others are let go."""
        for name, server in list(self._servers.items()):
            if config.mcp.get(name) != server.config:
                self._servers.pop(name).keeper.cancel()
        for name in config.mcp.keys() - self._servers.keys():
            self._servers[name] = McpServer(name, config.mcp[name], self._background)
        return [self._servers[name] for name in config.mcp]


async def _connect(config: McpConfig, stack: AsyncExitStack) -> "Client":
    import httpx2
    from mcp import Client, StdioServerParameters
    from mcp.client.streamable_http import streamable_http_client

    if missing := [name for name in config.secret_variables if not os.environ.get(name)]:
        raise LookupError(f"{missing[0]} is not set")
    if config.url is None:
        environment = config.env | {name: os.environ[name] for name in config.secret_env}
        if not shutil.which(config.command[0], path=environment.get("PATH")):
            raise LookupError(f"there is no program {config.command[0]}")
        kept = ["--norc", "-c", KEEPER, "bash", sys.executable, reaper.__file__, *config.command]
        bash = shutil.which("bash") or "bash"  # The server may be given a PATH without it.
        process = StdioServerParameters(command=bash, args=kept, env=environment)
        return await stack.enter_async_context(Client(process))
    headers = dict(config.headers)
    if config.token_env:
        headers["authorization"] = f"Bearer {os.environ[config.token_env].strip()}"
    http = httpx2.AsyncClient(headers=headers, timeout=None, limits=httpx2.Limits())
    await stack.enter_async_context(http)
    # Saying goodbye to a server that hangs would hang too.
    transport = streamable_http_client(str(config.url), http_client=http, terminate_on_close=False)
    return await stack.enter_async_context(Client(transport))


def _output(result: "CallToolResult", scope: Scope) -> str:
    texts = []
    for block in result.content:
        item = getattr(block, "resource", block)
        name = str(getattr(item, "uri", ""))
        if (text := getattr(item, "text", None)) is not None:
            texts.append(text)
            continue
        if encoded := getattr(item, "data", None) or getattr(item, "blob", None):
            with suppress(TenureError, ValueError):
                scope.effects.attach(name, b64decode(encoded))
                continue
        texts.append(f"[Not shown: {getattr(item, 'mime_type', None) or block.type} {name}]")
    # A server gives its structured result as text too, but may not do so for an error.
    if result.structured_content is not None and (result.is_error or not texts):
        texts.append(orjson.dumps(result.structured_content).decode())
    output = well_formed("\n".join(texts)[: limits.STORED_OUTPUT_BYTES])
    if result.is_error:
        raise ToolError("The tool reported an error.", output)
    return output


def _free_name(wanted: str, is_taken: Callable[[str], bool]) -> str:
    valid = re.sub(r"[^A-Za-z0-9_-]", "_", wanted)
    numbered = (f"{valid[:58]}_{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([valid[:64]], numbered) if not is_taken(name))


def _cause(error: BaseException | None) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    # An address may hold a key.
    return one_line(re.sub(r"https?://\S+", "its URL", str(error)) or type(error).__name__, 300)
