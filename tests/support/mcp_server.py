"""An MCP server, on standard input or, given a port, over HTTP."""

import os
import sys
import time
from pathlib import Path

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("tests", log_level="CRITICAL")


@server.tool(name="math.add")
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def variables() -> str:
    return " ".join(sorted(os.environ))


@server.tool()
def authorization(context: Context) -> str:
    return context.request_context.request.headers["authorization"]


@server.tool()
def picture() -> Image:
    return Image(data=b"\x89PNG\r\n\x1a\n", format="png")


@server.tool()
def large_picture(size: int) -> Image:
    return Image(data=b"\x89PNG\r\n\x1a\n".ljust(size), format="png")


@server.tool()
def fail() -> str:
    raise ToolError("it went wrong")


@server.tool()
async def hang(pid_file: str = os.devnull) -> None:
    Path(pid_file).write_text(str(os.getpid()))
    time.sleep(600)  # Not awaited: the whole server hangs.


@server.tool()
def die() -> None:
    os._exit(1)


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
