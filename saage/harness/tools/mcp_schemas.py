"""Mends a server's list of tools. One odd tool would make the SDK refuse the whole list."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

Json = dict[str, Any]
_COMBINED = ("allOf", "anyOf", "oneOf")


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
        except (msgspec.ValidationError, RecursionError) as error:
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
    """Services want a plain object at the top. The server still checks the arguments itself."""
    schema = {key: value for key, value in given.items() if value is not None}
    own = msgspec.convert(schema, _Arguments)
    properties: Json = {}
    required = own.required
    for key in _COMBINED:
        for part in msgspec.convert(schema.pop(key, []), list[Json]):
            name = str(part.get("$ref")).rpartition("/")[2]
            definitions = msgspec.convert(
                given.get("$defs") or given.get("definitions") or {}, Json
            )
            arguments = msgspec.convert(definitions.get(name, part), _Arguments)
            required = required + arguments.required if key == "allOf" else required
            for argument, shape in arguments.properties.items():
                known = properties.get(argument, shape)
                properties[argument] = shape if known == shape else {"anyOf": [known, shape]}
    schema |= {"type": "object", "properties": properties | own.properties}
    if required:
        schema["required"] = list(dict.fromkeys(required))
    mended: Json = _with_items(schema)
    return mended


def _with_items(node: Any) -> Any:
    """OpenAI refuses an array that does not say what it holds."""
    if isinstance(node, list):
        return [_with_items(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _with_items(value) for key, value in node.items()}
    types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    return node | {"items": {}} if "array" in types and "items" not in node else node
