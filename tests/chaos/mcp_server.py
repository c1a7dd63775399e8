"""An MCP server over HTTP, whose one tool has an effect that the checker can count."""

import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("soak", log_level="CRITICAL")


@server.tool()
def effect(directory: str, word: str) -> str:
    with Path(directory, "effects").open("a") as effects:
        effects.write(f"{word}\n")
    return "written"


server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
