"""Mends a server's list of tools. One odd tool would make the SDK refuse the whole list."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

Json = dict[str, Any]


class _Arguments(Struct):
    properties: dict[str, Json | bool] = {}
    required: list[str] = []


class _Tool(Struct, rename="camel"):
    name: str
    title: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    annotations: Json | None = None


def usable_tools(listed: list[Any], warn: Callable[[str], None]) -> list[Json]:
    """With only the fields that saage reads."""
    tools = []
    for given in listed:
        try:
            tool = msgspec.convert(given, _Tool)
            schema = _mended(tool.input_schema or {})
        except msgspec.ValidationError as error:
            name = given.get("name") if isinstance(given, dict) else None
            warn(f"its tool {name!r} is left out, since its definition cannot be used: {error}")
            continue
        reads = (tool.annotations or {}).get("readOnlyHint") is True
        tools.append(
            {
                "name": tool.name,
                "description": tool.description or tool.title or tool.name,
                "inputSchema": schema,
                "annotations": {"readOnlyHint": reads},
            }
        )
    return tools


def _mended(given: Json) -> Json:
    """Only what the SDK insists on. `providers/tool_schemas.py` adapts it to each service."""
    schema = {key: value for key, value in given.items() if value is not None}
    return schema | {"type": "object", "properties": msgspec.convert(schema, _Arguments).properties}
