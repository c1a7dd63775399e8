"""Speaking to an MCP server through the official SDK, which is imported only when it is needed."""

import os
import shutil
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenure.core import limits
from tenure.hosting.config import McpConfig
from tenure.runner.tools import reaper

if TYPE_CHECKING:
    from mcp import Client
    from mcp.client import Transport
    from mcp.client.stdio import StdioServerParameters
    from mcp.types import ListRootsResult

Result = dict[str, Any]

MAX_PAGES = 100
AS_SENT = "tenure/as-sent"  # The key in `_meta` under which a result gets past the SDK's checks.
# Starts the server with a watcher beside it, which kills it once its input has closed. The input
# closes however the runner dies, but a server that hangs would not notice that by itself.
KEEPER = '("$1" -I -S "$2" --after-input <&0 >/dev/null 2>&1 &); exec -- "${@:3}"'


async def connect(config: McpConfig, directory: str | None, stack: AsyncExitStack) -> "Client":
    """With a directory, the server's command starts there, and is told that it is its root."""
    from mcp import Client
    from mcp.types import ListRootsResult

    async def list_roots(context: object) -> "ListRootsResult":
        root = Path(directory or "")
        return ListRootsResult.model_validate(
            {"roots": [{"uri": root.as_uri(), "name": root.name}]}
        )

    if missing := [name for name in config.secret_variables if not os.environ.get(name)]:
        raise LookupError(f"{missing[0]} is not set")
    client = Client(
        await _http_transport(config, stack) if config.url else _process(config, directory),
        list_roots_callback=list_roots if directory else None,
        # The call has had its effects, so the model needs its result, however that is shaped.
        validate_tool_results=False,
        middleware=[_pass_as_sent],
    )
    return await stack.enter_async_context(client)


async def list_tools(client: "Client") -> list[object]:
    """The entries as the server sent them."""
    entries: list[object] = []
    cursor = None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor, cache_mode="refresh")
        entries += (page.meta or {})[AS_SENT]["tools"]
        if not (cursor := page.next_cursor):
            break
    return entries


async def call_tool(client: "Client", name: str, arguments: dict[str, Any]) -> Result:
    """The result as the server sent it."""
    result = await client.call_tool(name, arguments)
    return dict((result.meta or {})[AS_SENT])


async def _pass_as_sent(message: Any, call_next: Callable[[Any], Awaitable[Result]]) -> Result:
    """The SDK refuses a whole list for one odd tool, and a whole result for one odd block.

    So it is shown only what it needs, and the rest travels past it.
    """
    result = await call_next(message)
    if message.method == "tools/list":
        checked = [reduced for tool in result["tools"] if (reduced := _for_headers(tool))]
        return result | {"tools": checked, "_meta": {AS_SENT: result}}
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
        return {"resultType": "complete", "content": [], "_meta": {AS_SENT: result}}
    return result


def _for_headers(tool: object) -> Result | None:
    """What the SDK needs of a tool to learn which of its arguments also go into HTTP headers."""
    match tool:
        case {"name": str(name), "inputSchema": {"properties": dict(given)}}:
            arguments = {key: each for key, each in given.items() if isinstance(each, dict)}
            return {"name": name, "inputSchema": {"type": "object", "properties": arguments}}
    return None


def _process(config: McpConfig, directory: str | None) -> "StdioServerParameters":
    from mcp import StdioServerParameters

    environment = config.env | {name: os.environ[name] for name in config.secret_env}
    program = config.command[0]
    path = os.path.join(directory or "", program) if "/" in program else program
    if not shutil.which(path, path=environment.get("PATH")):
        raise LookupError(f"there is no program {path}")
    kept = ["--norc", "-c", KEEPER, "bash", sys.executable, reaper.__file__, *config.command]
    bash = shutil.which("bash") or "bash"  # The server may be given a PATH without it.
    return StdioServerParameters(command=bash, args=kept, env=environment, cwd=directory)


async def _http_transport(config: McpConfig, stack: AsyncExitStack) -> "Transport":
    import httpx2
    from mcp.client.streamable_http import streamable_http_client

    headers = dict(config.headers)
    if config.token_env:
        headers["authorization"] = f"Bearer {os.environ[config.token_env].strip()}"
    http = httpx2.AsyncClient(headers=headers, timeout=None, limits=httpx2.Limits())
    await stack.enter_async_context(http)
    return streamable_http_client(
        str(config.url),
        http_client=http,
        terminate_on_close=False,  # Saying goodbye to a server that hangs would hang too.
        max_sse_event_size=limits.REQUEST_BYTES,  # Room for all the files that a call may give.
    )
