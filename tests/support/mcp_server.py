"""An MCP server on the official SDK: `python mcp_server.py [paged | odd | http]`."""

import asyncio
import json
import os
import socket
import sys
from pathlib import Path

import mcp_types as types
import uvicorn
from mcp.server import MCPServer, Server
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.stdio import stdio_server

server = MCPServer("fixture", log_level="ERROR")
READS = types.ToolAnnotations(read_only_hint=True)


@server.tool(annotations=READS)
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(annotations=READS)
def pid() -> int:
    return os.getpid()


@server.tool(annotations=READS)
def variable(name: str) -> str:
    value = os.environ.get(name, "unset")
    print(f"looked up {value}", file=sys.stderr, flush=True)
    return value


@server.tool(annotations=READS)
def header(name: str, ctx: Context) -> str:
    return ctx.request_context.request.headers[name]


@server.tool(name="notes.add")
def note(text: str) -> str:
    with Path("notes.txt").open("a") as file:
        file.write(text)
    return "noted"


@server.tool()
def picture() -> Image:
    return Image(data=b"not really", format="png")


@server.tool()
def fail() -> str:
    raise ToolError("out of paper")


@server.tool()
async def hang() -> str:
    await asyncio.sleep(120)
    return "late"


@server.tool()
def die() -> str:
    os._exit(1)


async def serve_pages():
    async def list_tools(ctx, params):
        page = int(params.cursor) if params and params.cursor else 0
        tool = types.Tool(name=f"{'long' * 20}{page}", input_schema={"type": "object"})
        return types.ListToolsResult(tools=[tool], next_cursor=str(page + 1) if page < 2 else None)

    print("a banner that is not JSON:", os.environ.get("TOKEN"), flush=True)
    paged = Server("paged", on_list_tools=list_tools)
    async with stdio_server() as (reader, writer):
        await paged.run(reader, writer, paged.create_initialization_options())


def serve_oddly():
    """By hand, since the SDK would refuse to send these."""
    either = [{"properties": {name: {"type": "array"}}} for name in "ab"]
    tools = [
        {"name": "untyped", "inputSchema": {}, "outputSchema": {"type": "array"}},
        {"name": "either", "inputSchema": {"type": "object", "oneOf": either}},
        {"name": "broken", "inputSchema": {"type": "object", "properties": ["a"]}},
        {"name": "echo", "inputSchema": {"type": "object"}},
    ]
    about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "odd", "version": "1"}}
    for request in map(json.loads, sys.stdin):
        result = {
            "initialize": {"protocolVersion": "2025-06-18", **about},
            "tools/list": {"tools": tools},
            "tools/call": request.get("params", {}).get("arguments"),
        }.get(request["method"])
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "no"}}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)


def serve_http():
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).run([listener])


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["paged"]:
            asyncio.run(serve_pages())
        case ["odd"]:
            serve_oddly()
        case ["http"]:
            serve_http()
        case _:
            server.run()
