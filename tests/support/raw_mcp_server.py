"""An MCP server on standard input, written without the SDK so that it can break the rules.

Its argument is a JSON list of further tools. Each of them echoes its name and arguments.
"""

import json
import os
import sys
import time

OWN_TOOLS = [
    {"name": name, "inputSchema": {"type": "object"}} for name in ("give", "wait", "where")
]


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(name, arguments, capabilities):
    if name == "give":
        return arguments
    if name == "wait":
        open(arguments["started"], "w").close()
        while not os.path.exists(arguments["until"]):
            time.sleep(0.01)
    answer = {"name": name, "arguments": arguments}
    if name in ("wait", "where"):
        answer = {"pid": os.getpid(), "cwd": os.getcwd(), "roots": None}
        if "roots" in capabilities:
            send(id="roots", method="roots/list")
            answer["roots"] = json.loads(sys.stdin.readline())["result"]["roots"]
    return {"content": [{"type": "text", "text": json.dumps(answer)}]}


def reply(request, tools=(), capabilities=()):
    match request["method"]:
        case "initialize":
            result = {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "raw", "version": "1"},
            }
        case "tools/list":
            result = {"tools": [*OWN_TOOLS, *tools]}
        case "tools/call":
            params = request["params"]
            result = call(params["name"], params.get("arguments", {}), capabilities)
        case _:
            return {"id": request["id"], "error": {"code": -32601, "message": "unknown method"}}
    return {"id": request["id"], "result": result}


def serve(tools):
    capabilities = {}
    while line := sys.stdin.readline():
        request = json.loads(line)
        if request["method"] == "initialize":
            capabilities = request["params"]["capabilities"]
        if "id" in request:
            send(**reply(request, tools, capabilities))


def config(name, tools=(), settings=""):
    command = [sys.executable, "-I", "-S", __file__, json.dumps(list(tools))]
    return f"[mcp.{name}]\ncommand = {json.dumps(command)}\nstart_timeout_s = 60\n{settings}\n"


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
