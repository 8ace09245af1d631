"""The kinds of field in a flow file, with their checks and short forms, for use in `Annotated`."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from saage.config.field_types import duration_problem, text_under
from saage.config.provider import PROVIDER as PROVIDER
from saage.documents.nodes import Node
from saage.documents.parse_context import Mark
from saage.spec.templates import is_template
from saage.spec.tool_allow_lists import split_tools
from saage.values import seconds

MAX_ITEMS = 1_000_000
_ID = r"[A-Za-z_][\w-]*"


def _spell_boolean(node: Node) -> Node:
    """YAML's `no` and `off` mean nothing in an expression."""
    return replace(node, text=str(node.value).lower()) if isinstance(node.value, bool) else node


def _expand_worktree(node: Node) -> Node:
    return Node({} if node.value else None, node.line) if isinstance(node.value, bool) else node


def _expand_tools(node: Node) -> Node:
    """An empty `tools:` grants none, never the defaults."""
    if node.value is not None and node.text is None:
        return node
    return Node([Node(tool, node.line, tool) for tool in split_tools(node.text or "")], node.line)


def _check_duration(value: object) -> str | None:
    return None if is_template(value) else duration_problem(value)


def _check_timeout(value: object) -> str | None:
    is_zero = not is_template(value) and seconds(value) == 0
    return "must be more than 0; leave it out for no limit" if is_zero else None


def _must(holds: Callable[[Any], object], be: str, **narrow: Any) -> Mark:
    return Mark(check=lambda v: None if holds(v) else f"must be {be}, not {v!r}", narrow=narrow)


def number_or_template(noun: str) -> Mark:
    def holds(value: object) -> bool:
        return not isinstance(value, str) or is_template(value)

    return _must(holds, f"{noun} or a template", pattern=r"\{[{%]|^[-+.0-9e ]+$")


def at_least(minimum: int) -> Mark:
    return _must(
        lambda v: isinstance(v, str) or v >= minimum, f"{minimum} or more", minimum=minimum
    )


# Text in the template language. Inside a list or mapping, TEMPLATE covers every text.
TEMPLATE = Mark()
COMMAND = Mark()
EXPRESSION = Mark()  # if the value is text
CONDITION = Mark(expand=_spell_boolean)

# Fields that the loader resolves: nested steps, a schema's file, a tool's name.
STEPS = Mark()
SCHEMA = Mark(short_form={"type": "string", "description": "A JSON or YAML file."})
TOOL = Mark()
KNOB = Mark(short_form={"type": "string", "pattern": r"^\{\{"})  # it may be `{{ knob }}`

SHOWN = Mark()  # displayed in the flow's graph

CAPTURE = Mark(expand=text_under("regex"), short_form={"type": "string"})
MEMBER = Mark(expand=text_under("skill"), short_form={"type": "string"})
WORKTREE = Mark(expand=_expand_worktree, short_form={"type": "boolean"})
TOOLS = Mark(expand=_expand_tools)

DURATION = Mark(
    check=_check_duration,
    narrow={"minimum": 0, "pattern": r"\{[{%]|^\s*[.0-9][-+.0-9e]*\s*(ms|s|m|h|d)?\s*$"},
)
TIMEOUT = Mark(check=_check_timeout, narrow={"exclusiveMinimum": 0})
ID = _must(
    lambda text: re.fullmatch(_ID, text),
    "letters, digits, _ and -, starting with a letter or _",
    type=["string", "boolean"],
    pattern=r"^[A-Za-z_][^\s./\[\]]*$",
)
NAME = _must(str.isidentifier, "a name that a template can read, such as item")
GOAL = _must(
    lambda text: text in ("max", "min") or is_template(text),
    "max or min",
    pattern=r"^(max|min)$|\{[{%]",
)
FILLED = Mark(
    check=lambda value: (
        None if (value.strip() if isinstance(value, str) else value) else "is empty"
    ),
    narrow={"minLength": 1, "minItems": 1},
)
ITEMS = Mark(
    check=lambda over: (
        f"has more than the limit of {MAX_ITEMS:,} items"
        if isinstance(over, list) and len(over) > MAX_ITEMS
        else None
    )
)
