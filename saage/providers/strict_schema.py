"""Fits a JSON Schema to the subset that providers' structured output accepts."""

from __future__ import annotations

from typing import Any

_KEPT_KEYWORDS = ("type", "enum", "const", "description", "title")
# These shape the answer, so the schema means something else without them. Mere limits
# (`minimum`, `pattern`...) are left out instead: the answer is checked against them locally.
_UNSUPPORTED_KEYWORDS = {
    *("$ref", "$dynamicRef", "oneOf", "allOf", "not", "if", "prefixItems", "contains"),
    *("patternProperties", "dependentSchemas", "dependentRequired", "minProperties"),
}


class _Unfit(Exception):
    pass


def closed(schema: dict[str, Any], all_required: bool) -> dict[str, Any] | None:
    """`schema` with every object closed to other keys, or None if that would change its sense."""
    try:
        return _close(schema, all_required) if schema.get("type") == "object" else None
    except _Unfit:
        return None


def _close(node: Any, all_required: bool) -> dict[str, Any]:
    if not isinstance(node, dict) or _UNSUPPORTED_KEYWORDS.intersection(node):
        raise _Unfit
    fitted = {key: node[key] for key in _KEPT_KEYWORDS if key in node}
    if ("anyOf" in node) == any(key in node for key in ("type", "enum", "const")):
        raise _Unfit
    if "anyOf" in node:
        fitted["anyOf"] = [_close(option, all_required) for option in node["anyOf"]]
    types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    if len(types) > 1 and "enum" in node and not all_required:
        del fitted["type"]  # Anthropic refuses a list of types beside `enum`
    if "array" in types:
        fitted["items"] = _close(node.get("items"), all_required)
    if "object" in types:
        fitted |= _close_object(node, all_required)
    return fitted


def _close_object(node: dict[str, Any], all_required: bool) -> dict[str, Any]:
    properties, required = node.get("properties", {}), node.get("required", [])
    if (
        not properties
        or node.get("additionalProperties", False) is not False
        or not set(required) <= set(properties)
        or (all_required and set(required) != set(properties))
    ):
        raise _Unfit
    return {
        "properties": {name: _close(each, all_required) for name, each in properties.items()},
        "required": required,
        "additionalProperties": False,
    }
