"""Adapts a tool's JSON Schema to what a service takes. The tool still checks its own arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Json = dict[str, Any]

_COMBINED = ("allOf", "anyOf", "oneOf")
_NOT_AT_TOP = (*_COMBINED, "$ref", "enum", "const", "not")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = (*_COMBINED, "items", "prefixItems", "additionalProperties", "not", "if", "then", "else")
_GEMINI_KEYWORDS = (
    *("type", "description", "nullable", "enum", "properties", "required", "items", "anyOf"),
    *("default", "minimum", "maximum", "minItems", "maxItems", "minLength", "maxLength", "pattern"),
)
_DEEPEST = 4  # references are followed no further, since they can form a circle


def adapted(schema: Json, model: str) -> Json:
    """Every service wants a plain object at the top, and `items` in each array."""
    schema = _flattened(schema, schema, _DEEPEST)
    if "gemini" in model.lower():
        schema = _for_gemini(schema, schema, _DEEPEST)
    return _with_items(schema)


def _flattened(node: Json, root: Json, depth: int) -> Json:
    """One object with the arguments of all its parts. It requires what all of them need."""
    node = _resolved(node, root)
    properties: Json = {}
    required = _field(node, "required", list)
    for key in _COMBINED if depth else ():
        given = (part for part in _field(node, key, list) if isinstance(part, dict))
        parts = [_flattened(part, root, depth - 1) for part in given]
        needs = [part.get("required", []) for part in parts]
        is_needed = any if key == "allOf" else all
        required += [n for names in needs for n in names if is_needed(n in each for each in needs)]
        for name, shape in (item for part in parts for item in part["properties"].items()):
            known = properties.get(name, shape)
            properties[name] = shape if known == shape else {"anyOf": [known, shape]}
    flat = {key: value for key, value in node.items() if key not in _NOT_AT_TOP}
    flat |= {"type": "object", "properties": properties | _field(node, "properties", dict)}
    names = list(dict.fromkeys(map(str, required)))
    return flat | {"required": names} if names else flat


def _with_items(node: Json) -> Json:
    node = _with_children(node, _with_items)
    return {"items": {}} | node if "array" in _types(node) and "items" not in node else node


def _for_gemini(node: Json, root: Json, depth: int) -> Json:
    """Gemini refuses any keyword outside its own subset of OpenAPI."""
    if "$ref" in node:
        node, depth = _resolved(node, root) if depth else {}, depth - 1
    if len(parts := _field(node, "allOf", list)) == 1 and isinstance(parts[0], dict):
        return _for_gemini(parts[0] | {k: v for k, v in node.items() if k != "allOf"}, root, depth)
    fitted = {key: node[key] for key in _GEMINI_KEYWORDS if node.get(key) not in (None, {}, [])}
    if "oneOf" in node:
        fitted["anyOf"] = node["oneOf"]
    values = [node["const"]] if "const" in node else _field(node, "enum", list)
    if values and all(isinstance(value, str) for value in values):
        fitted |= {"type": "string", "enum": values}
    elif values:
        fitted.pop("enum", None)
        fitted["description"] = f"{node.get('description', '')} One of: {values}".lstrip()
    if isinstance(fitted.get("type"), list):
        types = [name for name in fitted.pop("type") if name != "null"]
        if len(types) > 1:
            return _for_gemini({"anyOf": [node | {"type": name} for name in types]}, root, depth)
        fitted |= {"type": types[0] if types else "null", "nullable": "null" in node["type"]}
    if not isinstance(fitted.get("items", {}), dict):  # a tuple, or `false`
        del fitted["items"]
    if "required" in fitted:
        known = list(_field(node, "properties", dict))
        fitted["required"] = [name for name in _field(node, "required", list) if name in known]
    return _with_children(fitted, lambda child: _for_gemini(child, root, depth))


def _with_children(node: Json, change: Callable[[Json], Json]) -> Json:
    """Visits only sub-schemas: a `default` or a property's name can look like a keyword."""

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(changed, value))
        return change(value) if isinstance(value, dict) else {} if value is True else value

    node = node.copy()
    for key, value in node.items():
        if key in _SCHEMAS and not isinstance(value, bool):
            node[key] = changed(value)
        elif key in _NAMED_SCHEMAS and isinstance(value, dict):
            node[key] = {name: changed(child) for name, child in value.items()}
    return node


def _resolved(node: Json, root: Json) -> Json:
    """With the keywords of what its `$ref` points at, if that is in the same schema."""
    if not (reference := _field(node, "$ref", str)).startswith("#"):
        return node
    for name in reference.split("/")[1:]:
        root = _field(root, name.replace("~1", "/").replace("~0", "~"), dict)
    return root | {key: value for key, value in node.items() if key != "$ref"}


def _types(node: Json) -> list[Any]:
    return _field(node, "type", list) or [node.get("type")]


def _field(node: Json, key: str, kind: type) -> Any:
    """A copy of the value, or an empty one if it is missing or of another kind."""
    return kind(node[key]) if isinstance(node.get(key), kind) else kind()
