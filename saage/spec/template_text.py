"""How a value reads when a template prints it."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import Any

UNSET = "\ue000([^\ue001]*)\ue001"  # A pattern for `unset_mark`, with the name as its group.

_is_json_number = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?").fullmatch
_encode = json.JSONEncoder(ensure_ascii=False, default=str).encode


def unset_mark(name: str) -> str:
    return f"\ue000{name}\ue001"


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return as_json(value) if isinstance(value, (list, tuple, Mapping)) else str(value)


def as_json(value: Any, indent: int | None = None, depth: int = 0) -> str:
    """JSON that keeps a number's spelling where JSON allows it, which `json.dumps` cannot."""
    if isinstance(value, float):
        if not math.isfinite(value):
            return f'"{value}"'
        return repr(value) if _is_json_number(repr(value)) else repr(float(value))
    if isinstance(value, (list, tuple)):
        brackets, items = "[]", [as_json(item, indent, depth + 1) for item in value]
    elif isinstance(value, Mapping):
        brackets = "{}"
        items = [f"{_encode(str(k))}: {as_json(v, indent, depth + 1)}" for k, v in value.items()]
    else:
        return str(value) if type(value) is int else _encode(value)
    if indent is None or not items:
        return brackets[0] + ", ".join(items) + brackets[1]
    outer = "\n" + " " * indent * depth
    inner = outer + " " * indent
    return brackets[0] + inner + f",{inner}".join(items) + outer + brackets[1]
