"""Puts the tools on an MCP server."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from saage import __version__
from saage.errors import Halt, UsageError
from saage.mcp import tools
from saage.mcp.results import Result
from saage.values import head_and_tail

_Tool = Callable[..., Awaitable[Result]]

_INSTRUCTIONS = (
    "saage runs flows: loops of commands and LLM agents whose control flow is code. A job is one "
    "run of a flow, in the background. After launch_flow, ask your user whether to wait, and if so "
    "call wait_for_job once; never poll. Gates are for people: show the user the gate, and never "
    "answer it yourself, by any means. After writing a flow, call validate_flow and test_flow."
)


def build_server() -> MCPServer:
    server = MCPServer("saage", instructions=_INSTRUCTIONS, version=__version__, log_level="ERROR")
    reading: list[_Tool] = [
        tools.list_flows,
        tools.validate_flow,
        tools.wait_for_job,
        tools.job_status,
        tools.job_logs,
    ]
    acting: list[_Tool] = [tools.launch_flow, tools.cancel_job, tools.resume_job, tools.test_flow]
    for tool in (*reading, *acting):
        server.add_tool(
            _explaining(tool),
            description=" ".join((tool.__doc__ or "").split()),
            annotations=ToolAnnotations(read_only_hint=tool in reading),
        )
    return server


def _explaining(tool: _Tool) -> _Tool:
    """The SDK hides the message of any other exception."""

    @wraps(tool)
    async def call(**arguments: Any) -> Result:
        for name, value in arguments.items():
            if isinstance(value, str) and "\0" in value:  # each is a path or a name
                raise ToolError(f"`{name}` holds a NUL character")
        try:
            return await tool(**arguments)
        except (UsageError, Halt, OSError) as error:
            raise ToolError(head_and_tail(str(error), 6000)) from None

    return call
