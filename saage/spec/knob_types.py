"""The types of knobs: what a value of each looks like, and how text is read as one."""

from __future__ import annotations

import json
import reprlib
from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec.structs import replace

from saage.config import Frozen
from saage.documents.nodes import Node
from saage.documents.parse_context import Mark, ParseContext
from saage.documents.parser import parse
from saage.documents.shapes import shape_of
from saage.errors import InvalidFile, did_you_mean
from saage.values import number_or_text

KnobType = Literal["string", "integer", "number", "boolean", "array", "object"]

_KINDS: dict[KnobType, tuple[Any, str]] = {  # a bool is an int, so it comes first
    "boolean": (bool, "true or false"),
    "integer": (int, "a whole number"),
    "number": (float, "a number"),
    "string": (str, "text"),
    "array": ((list, tuple), 'a list, such as ["a", "b"]'),
    "object": (dict, 'a mapping, such as {"a": 1}'),
}
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_PYTHON_NAMES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}


def _respell(node: Node) -> Node:
    name = _PYTHON_NAMES.get(node.text or "")
    return Node(name, node.line, name) if name else node


_PYTHON_SPELLING = Mark(expand=_respell, short_form={"enum": list(_PYTHON_NAMES)})


class Input(Frozen, frozen=True):
    """A knob with a type, checked before anything runs."""

    type: Annotated[
        KnobType | None, _PYTHON_SPELLING, "By default that of `default` or `choices`, else any."
    ] = None
    required: Annotated[bool, "Whether a run must give it."] = False
    description: Annotated[str, "What it is for."] = ""
    choices: Annotated[tuple[Any, ...], "The only values allowed."] = ()
    default: Annotated[Any, "Its value when none is given."] = ...

    def accept(self, value: Any) -> Any:
        """`value` as this input's type. A `ValueError` says what it must be."""
        if value is None and not self.required:
            return None
        value = read_as(self.type, value)
        choices = [read_as(self.type, choice) for choice in self.choices]
        if choices and value not in choices:
            names = list(map(str, choices))
            hint = did_you_mean(str(value)[:100], names)
            raise ValueError(f"must be one of {', '.join(names)}, not {reprlib.repr(value)}{hint}")
        return value


def type_of(value: object) -> KnobType | None:
    return next((name for name, (kind, _) in _KINDS.items() if isinstance(value, kind)), None)


def read_untyped(text: str) -> Any:
    """A number, else JSON, else the text itself."""
    number = number_or_text(text.strip())
    if not isinstance(number, str):
        return number
    try:
        return json.loads(text, parse_float=number_or_text)
    except (ValueError, RecursionError):
        return text


def read_as(knob_type: KnobType | None, given: Any) -> Any:
    if knob_type is None:
        return given
    value = given
    if knob_type == "string":
        if isinstance(value, (int, float)):
            value = str(value).lower() if isinstance(value, bool) else str(value)
    elif isinstance(value, str):
        is_boolean = knob_type == "boolean"
        value = _BOOLEANS.get(value.strip().lower()) if is_boolean else read_untyped(value)
        if isinstance(value, str) and knob_type in ("array", "object"):
            value = _read_yaml(value)
    if knob_type == "integer" and isinstance(value, float) and value.is_integer():
        value = int(value)
    found = type_of(value)
    if found != knob_type and (knob_type, found) != ("number", "integer"):
        raise ValueError(f"must be {_KINDS[knob_type][1]}, not {reprlib.repr(given)}")
    return list(value) if isinstance(value, tuple) else value


def _read_yaml(text: str) -> Any:
    context = ParseContext("")
    with suppress(InvalidFile):  # its problem is in the context too
        value = shape_of(Any).convert(parse(text, context), context)
    if not context.problems:
        return value
    if "\n" not in text.strip():
        return text
    problem = min(context.problems)
    raise ValueError(f"must be JSON or YAML; on line {problem.line}: {problem.message}")


def _expand(node: Node) -> Node:
    """Fill in a missing type, and keep the spelling of a string's values (`no`, `0x1F`)."""
    if not isinstance(node.value, dict):
        return node
    entries = dict(node.value)
    choices = entries["choices"].value if "choices" in entries else None
    choices = choices if isinstance(choices, list) else []
    if "type" not in entries:
        samples = [*choices, entries["default"]] if "default" in entries else choices
        types = {type_of(sample.value) for sample in samples} - {None}
        if not types:
            return node
        name = "number" if types == {"integer", "number"} else "string"
        name = str(types.pop()) if len(types) == 1 else name
        entries["type"] = Node(name, node.line, name)
    if entries["type"].text == "string":
        if "default" in entries:
            entries["default"] = _as_spelled(entries["default"])
        if choices:
            entries["choices"] = replace(entries["choices"], value=list(map(_as_spelled, choices)))
    return replace(node, value=entries)


def _as_spelled(node: Node) -> Node:
    return node if node.text is None else replace(node, value=node.text)


def _check(declared: Input) -> str | None:
    part = "a choice"
    try:
        for choice in declared.choices:
            read_as(declared.type, choice)
        part = "a default"
        if declared.default is not ... and declared.default is not None:
            declared.accept(declared.default)
    except ValueError as error:
        return f"has {part} that {error}"
    return None


INPUT = Mark(expand=_expand, check=_check)
