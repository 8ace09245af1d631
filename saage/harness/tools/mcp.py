"""Tools from MCP servers. The SDK is slow to import, so it loads with the first connection."""

from __future__ import annotations

import asyncio
import base64
import hashlib
import importlib
import io
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from saage import extras
from saage.config import McpServer
from saage.errors import Halt, UsageError
from saage.harness.tools import images
from saage.harness.tools.base import Output, Tool, ToolContext, ToolError, at_most_once
from saage.harness.tools.signature import LEGAL_NAME
from saage.masking import Masker
from saage.providers.base import ToolSchema
from saage.threads import in_daemon_thread

if TYPE_CHECKING:
    import mcp_types

    from saage.harness.tools.mcp_connection import Connection

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_MOST_IMAGES = 8  # of one result


def require_mcp() -> None:
    if needed := extras.missing("mcp"):
        raise UsageError(f"MCP needs {needed}")


def filled(
    name: str, server: McpServer, variables: Mapping[str, str]
) -> tuple[McpServer, dict[str, str]]:
    """The server with each `${NAME}` filled in, and the variables that were used."""
    if bool(server.command) == bool(server.url):
        raise Halt("provider", f"the MCP server '{name}' needs either a `command` or a `url`")
    used: dict[str, str] = {}

    def value_of(found: re.Match[str]) -> str:
        if found[1] not in variables:
            raise Halt(
                "provider",
                f"the MCP server '{name}' needs {found[0]}, which is not set. A secret must"
                " also be listed under the flow's `secrets`.",
            )
        return used.setdefault(found[1], variables[found[1]])

    env, headers = (
        {key: _VARIABLE.sub(value_of, value) for key, value in given.items()}
        for given in (server.env, server.headers)
    )
    return McpServer(server.command, server.args, env, server.url, headers), used


class McpServers:
    """The connections of one run. A program runs once for each workspace that uses it."""

    def __init__(
        self,
        variables: Mapping[str, str],
        masker: Masker,
        log_folder: Path,
        warn: Callable[[str], None],
    ) -> None:
        self._variables, self._masker = variables, masker
        self._log_folder, self._warn = log_folder, warn
        self._connections: dict[tuple[str, str, Path | None], Connection] = {}

    async def tools(self, name: str, server: McpServer, cwd: Path) -> list[Tool]:
        connection = await self._connect(name, server, cwd)
        return [self._tool(name, server, cwd, tool) for tool in connection.tools]

    async def aclose(self) -> None:
        connections, self._connections = self._connections, {}
        await asyncio.gather(*(connection.close() for connection in connections.values()))

    async def _connect(self, name: str, server: McpServer, cwd: Path) -> Connection:
        """A live connection. One that has broken is replaced."""
        if not self._connections:
            require_mcp()
            await in_daemon_thread(lambda: importlib.import_module("mcp"))
        key = (name, repr(server), None if server.url else cwd)
        if key not in self._connections:
            await self._close_leftovers()
        if (known := self._connections.get(key)) is not None and known.is_broken:
            await known.close()
        if (known := self._connections.get(key)) is None or known.is_broken:
            known = self._connections[key] = self._open(name, server, cwd)
        await known.ready()
        return known

    async def _close_leftovers(self) -> None:
        """Stop the programs of worktrees that are gone."""
        for key, connection in list(self._connections.items()):
            if key[2] is not None and not key[2].exists():
                await connection.close()
                self._connections.pop(key, None)

    def _open(self, name: str, server: McpServer, cwd: Path) -> Connection:
        from saage.harness.tools.mcp_connection import Connection, ServerLog

        ready, used = filled(name, server, self._variables)
        # A token can also be written into the settings themselves.
        written = {k: v for k, v in (server.env | server.headers).items() if "${" not in v}
        masker = self._masker.extended({**written, **used})
        log = ServerLog(self._log_folder / f"{_legal(f'mcp-{name}')}.log", masker)
        return Connection(name, ready, cwd, log, self._warn)

    def _tool(self, name: str, server: McpServer, cwd: Path, tool: mcp_types.Tool) -> Tool:
        reads = bool(tool.annotations and tool.annotations.read_only_hint)
        schema = ToolSchema(
            _legal(f"mcp__{name}__{tool.name}"), tool.description or tool.name, tool.input_schema
        )

        async def call(ctx: ToolContext, arguments: dict[str, Any]) -> Output:
            # Before the intent, so that a server that cannot start leaves no unknown outcome.
            connection = await self._connect(name, server, cwd)

            async def perform() -> Output:
                result = await connection.call(tool.name, arguments)
                return await in_daemon_thread(lambda: _output(result))

            return await (perform() if reads else at_most_once(ctx, schema.name, perform))

        return Tool(schema, "read" if reads else "full", call, reads, mcp_name=tool.name)


def _legal(name: str) -> str:
    """A name that providers accept. The digest keeps changed names apart."""
    if LEGAL_NAME.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:57]}_{digest}"


def _output(result: mcp_types.CallToolResult) -> Output:
    blocks: list[Output] = []
    for block in result.content:
        has_room = sum(len(each.images) for each in blocks) < _MOST_IMAGES
        blocks.append(_block(block, with_image=has_room and not result.is_error))
    texts, data = [block.text for block in blocks], result.structured_content
    if data is not None and not _is_repeated(data, texts):
        texts.append(json.dumps(data, ensure_ascii=False))
    text = "\n".join(texts)
    if result.is_error:
        raise ToolError(text or "the tool failed, and did not say why")
    shown = tuple(image for block in blocks for image in block.images)
    return Output(text or "[The tool gave no output.]", shown)


def _block(block: Any, with_image: bool) -> Output:
    part = getattr(block, "resource", block)
    if isinstance(text := getattr(part, "text", None), str):
        return Output(text)
    media_type, uri = getattr(part, "mime_type", None) or "", getattr(part, "uri", None)
    data = getattr(part, "data", None) or getattr(part, "blob", None)
    if with_image and data and media_type.startswith("image/"):
        try:
            return images.shown(io.BytesIO(base64.b64decode(data)), str(uri or media_type))
        except (ToolError, ValueError) as error:
            return Output(f"[Not shown: {error}]")
    return Output(f"[Not shown: {' '.join(map(str, filter(None, (block.type, media_type, uri))))}]")


def _is_repeated(data: Any, texts: list[str]) -> bool:
    """Most servers also give structured content as text: whole, its one field, or item by item."""
    values = list(map(_parsed, texts))
    if texts and isinstance(data, dict) and len(data) == 1:
        [inner] = data.values()
        if inner in (*texts, *values, texts, values):
            return True
    return data in values


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
