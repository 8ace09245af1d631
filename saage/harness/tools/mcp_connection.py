"""One connection to an MCP server, and what the server writes to stderr."""

from __future__ import annotations

import asyncio
import logging
import os
import re
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TextIO

import httpx2
import mcp_types
import msgspec
from anyio.abc import ObjectReceiveStream
from mcp import Client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError
from msgspec import Struct

from saage.config import McpServer
from saage.errors import Halt
from saage.harness.tools.base import ToolError
from saage.masking import Masker
from saage.threads import in_daemon_thread

START_SECONDS = 120.0  # `npx` and `uvx` may first download the server
_SESSION_LOST = re.compile(r"session (terminated|not found|expired)", re.IGNORECASE)
CALL_SECONDS = 600.0
_MOST_PAGES = 1000
_LOG_BYTES = 10 * 1024 * 1024
_TAIL_BYTES = 1500
# Without these, `npx` and `uvx` cannot fetch a server from behind a proxy.
_NETWORK_VARIABLES = re.compile(
    r"(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL|AWS)_CA_BUNDLE|GIT_SSL_CAINFO|PIP_CERT"
    r"|NODE_(EXTRA_CA_CERTS|USE_ENV_PROXY|USE_SYSTEM_CA)|UV_(NATIVE_TLS|SYSTEM_CERTS)"
    r"|NPM_CONFIG_(CAFILE|PROXY|HTTPS_PROXY|NOPROXY)",
    re.IGNORECASE,
)


class ServerLog:
    """Masks a server's stderr on its way to a file."""

    def __init__(self, path: Path, masker: Masker) -> None:
        self.masker = masker
        self._path = path
        self._tail = b""
        self._pump: threading.Thread | None = None

    @contextmanager
    def pipe(self) -> Iterator[TextIO]:
        reader, writer = os.pipe()
        self._pump = threading.Thread(target=self._copy, args=(reader,), daemon=True)
        self._pump.start()
        with open(writer, "w") as file:
            yield file

    async def tail(self) -> str:
        """The last lines of a server that has ended."""
        if self._pump is not None:
            await in_daemon_thread(partial(self._pump.join, 1.0))
        return self._tail.decode(errors="replace").strip()

    def _copy(self, reader: int) -> None:
        kept = 0
        with open(reader, "rb", buffering=0) as pipe:
            for chunk in filter(None, self.masker.chunks(iter(partial(pipe.read, 65536), b""))):
                self._tail = (self._tail + chunk)[-_TAIL_BYTES:]
                kept += len(chunk)
                with suppress(OSError):  # a full disk must not leave the server blocked on its pipe
                    if kept <= _LOG_BYTES:
                        self._path.parent.mkdir(parents=True, exist_ok=True)
                        with self._path.open("ab") as file:
                            file.write(chunk)


class _Arguments(Struct):
    properties: dict[str, dict[str, Any] | bool] = {}
    required: list[str] = []


class _Tool(Struct, rename="camel"):
    name: str
    title: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    annotations: dict[str, Any] | None = None


class _ToolFixer(ObjectReceiveStream[Any]):
    """Fixes incoming lists of tools, since one odd tool would make the SDK refuse the whole list.

    It fixes only what the SDK insists on. `providers/tool_schemas.py` adapts them to each service.
    """

    def __init__(self, stream: Any, warn: Callable[[str], None]) -> None:
        self._stream, self._warn = stream, warn

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def aclose(self) -> None:
        await self._stream.aclose()

    async def receive(self) -> Any:
        item = await self._stream.receive()
        result = getattr(getattr(item, "message", None), "result", None)
        if isinstance(result, dict) and isinstance(result.get("tools"), list):
            result["tools"] = list(filter(None, map(self._fixed, result["tools"])))
        return item

    def _fixed(self, given: Any) -> dict[str, Any] | None:
        try:
            tool = msgspec.convert(given, _Tool)
            schema = {k: v for k, v in (tool.input_schema or {}).items() if v is not None}
            properties = msgspec.convert(schema, _Arguments).properties
        except msgspec.ValidationError as error:
            name = given.get("name") if isinstance(given, dict) else None
            self._warn(f"its tool {name!r} is left out, since its definition is invalid: {error}")
            return None
        return {
            "name": tool.name,
            "description": tool.description or tool.title or tool.name,
            "inputSchema": schema | {"type": "object", "properties": properties},
            "annotations": {"readOnlyHint": (tool.annotations or {}).get("readOnlyHint") is True},
        }


@asynccontextmanager
async def _fixing_tools(transport: Any, warn: Callable[[str], None]) -> AsyncIterator[Any]:
    async with transport as (reader, writer):
        yield _ToolFixer(reader, warn), writer


class Connection:
    """The SDK's contexts must end in the task that began them, so one task holds them all."""

    def __init__(
        self, name: str, server: McpServer, cwd: Path, log: ServerLog, warn: Callable[[str], None]
    ) -> None:
        self._warn = warn
        self.tools: list[mcp_types.Tool] = []
        self.is_broken = False
        self._name, self._server, self._cwd, self._log = name, server, cwd, log
        self._client: Client | None = None
        self._failure = "it was stopped"
        self._settled, self._closing = asyncio.Event(), asyncio.Event()
        _quieten_sdk()
        self._holder = asyncio.create_task(self._hold())

    async def ready(self) -> None:
        try:
            await asyncio.wait_for(self._settled.wait(), START_SECONDS)
        except asyncio.TimeoutError:
            self._failure = f"it did not answer within {START_SECONDS:g} s"
            await self.close()
        if self._client is None:
            message = f"cannot start the MCP server '{self._name}': {self._failure}"
            raise Halt("provider", f"{message}\n{await self._log.tail()}".rstrip())

    async def call(self, tool: str, arguments: dict[str, Any]) -> mcp_types.CallToolResult:
        assert self._client is not None
        try:
            return await self._client.call_tool(tool, arguments, CALL_SECONDS)
        except MCPError as error:
            # By code, since the SDK's release for Python 3.10 has no class for each of these.
            if error.code == mcp_types.REQUEST_TIMEOUT:
                problem = f"did not answer within {CALL_SECONDS:g} s"
            elif error.code == mcp_types.CONNECTION_CLOSED or _SESSION_LOST.search(error.message):
                self.is_broken = True
                problem = f"disconnected ({self._describe(error)}); the next call connects again"
            else:
                raise ToolError(self._describe(error)) from None
        except Exception as error:
            raise ToolError(self._describe(error)) from None
        raise ToolError(f"the MCP server '{self._name}' {problem}. This call's outcome is unknown.")

    async def close(self) -> None:
        if not self._closing.is_set() and self._client is None:
            self._holder.cancel()
        self.is_broken = True
        self._closing.set()
        await asyncio.wait([self._holder])
        await self._log.tail()

    async def _hold(self) -> None:
        try:
            async with AsyncExitStack() as stack:
                client = await self._enter(stack)
                self.tools, self._client = await _all_tools(client), client
                self._settled.set()
                await self._closing.wait()
        except Exception as error:
            self._failure = self._describe(error)
        finally:
            self.is_broken = True
            self._settled.set()

    async def _enter(self, stack: AsyncExitStack) -> Client:
        server = self._server
        if server.url:
            timeout = httpx2.Timeout(30, read=CALL_SECONDS + 30)
            http = httpx2.AsyncClient(headers=server.headers, timeout=timeout)
            await stack.enter_async_context(http)
            transport = streamable_http_client(server.url, http_client=http)
        else:
            env = {k: v for k, v in os.environ.items() if _NETWORK_VARIABLES.fullmatch(k)}
            program = StdioServerParameters(
                command=server.command or "",
                args=list(server.args),
                env=env | server.env,
                cwd=self._cwd,
            )
            transport = stdio_client(program, stack.enter_context(self._log.pipe()))
        client = Client(
            _fixing_tools(transport, lambda text: self._warn(f"MCP server '{self._name}': {text}")),
            read_timeout_seconds=CALL_SECONDS,
            client_info=mcp_types.Implementation(name="saage", version=version("saage")),
        )
        # The model reads the result as text; a call that worked must not look as if it failed.
        client.validate_tool_results = False
        return await stack.enter_async_context(client)

    def _describe(self, error: BaseException) -> str:
        while inner := getattr(error, "exceptions", None):  # a group, from the SDK's tasks
            error = inner[0]
        return self._log.masker.text(str(error) or type(error).__name__)


async def _all_tools(client: Client) -> list[mcp_types.Tool]:
    if client.server_capabilities.tools is None:
        return []
    tools: dict[str, mcp_types.Tool] = {}
    cursor = None
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools.update((tool.name, tool) for tool in page.tools)
        if not (cursor := page.next_cursor):
            return [tools[name] for name in sorted(tools)]  # one order keeps prompts cacheable
    raise ValueError("its list of tools never ends")


def _quieten_sdk() -> None:
    """With no handler set up, Python would print the SDK's tracebacks, which quote the server."""
    for name in ("mcp.client", "mcp.shared", "client"):
        if not (logger := logging.getLogger(name)).hasHandlers():
            logger.setLevel(logging.CRITICAL)
