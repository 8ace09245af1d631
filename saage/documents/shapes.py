"""For each kind of type: how a node becomes a value of it, and its JSON Schema.

Conversion reports a problem and goes on with a blank value, so that one pass finds them all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from saage.documents.nodes import MAX_NESTING, TOO_DEEP, Node
from saage.documents.problems import Mark, Reading, Site
from saage.documents.scalars import scalar

Schema = dict[str, Any]


class Shape:
    noun = "a value"
    rank = 0  # in a union, the lowest that fits is taken

    def fits(self, node: Node) -> bool:
        return True

    def blank(self) -> Any:
        return None

    def read(self, node: Node, reading: Reading) -> Any:
        """The value of a node that fits."""
        raise NotImplementedError

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        raise NotImplementedError

    def convert(self, node: Node, reading: Reading) -> Any:
        if not node.broken and self.fits(node):
            return self.read(node, reading)
        reading.reject(node, f"must be {self.noun}, not {node}")
        return self.blank()


class Anything(Shape):
    def read(self, node: Node, reading: Reading, depth: int = 1) -> Any:
        value = node.value
        if not isinstance(value, (list, dict)):
            return value
        if depth > MAX_NESTING:
            reading.report(node.line, TOO_DEEP)
            return None
        if isinstance(value, list):
            return [self.read(item, reading, depth + 1) for item in value]
        return {key: self.read(item, reading, depth + 1) for key, item in value.items()}

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        return {}


class Text(Shape):
    """Any scalar, as it is spelled: `run: true`, `model: 4.10`."""

    noun = "text"
    rank = 1

    def fits(self, node: Node) -> bool:
        return node.text is not None

    def blank(self) -> str:
        return ""

    def read(self, node: Node, reading: Reading) -> str | None:
        return node.text

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        return {"type": ["string", "number", "boolean"]}


class Scalar(Shape):
    """A number or a boolean, with or without quotes."""

    def __init__(self, noun: str, json_type: str, cast: Callable[[Any], Any]) -> None:
        self.noun, self.json_type = noun, json_type
        self.cast = cast  # gives None for a value of another type

    def _value(self, node: Node) -> Any:
        return self.cast(scalar(node.value.strip()) if isinstance(node.value, str) else node.value)

    def fits(self, node: Node) -> bool:
        return self._value(node) is not None

    def read(self, node: Node, reading: Reading) -> Any:
        return self._value(node)

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        return {"type": self.json_type}


def _number(value: Any) -> float | None:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value if type(value) is int and abs(value) < 1e300 else None


def _integer(value: Any) -> int | None:
    number = _number(value)
    return int(number) if number is not None and number == int(number) else None


NUMBER = Scalar("a number", "number", _number)
INTEGER = Scalar("a whole number", "integer", _integer)
BOOLEAN = Scalar("true or false", "boolean", lambda v: v if isinstance(v, bool) else None)


class Null(Shape):
    noun = ""
    rank = -1

    def fits(self, node: Node) -> bool:
        return node.value is None

    def read(self, node: Node, reading: Reading) -> None:
        return None

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        return {"type": "null"}


class Choice(Shape):
    def __init__(self, choices: Sequence[Any]) -> None:
        self.choices = {str(choice): choice for choice in choices}
        self.noun = f"one of {', '.join(self.choices)}"

    def fits(self, node: Node) -> bool:
        return node.text is not None

    def read(self, node: Node, reading: Reading) -> Any:
        text = str(node.text)
        if text not in self.choices:
            hint = reading.suggest(text.lower(), self.choices)
            reading.reject(node, f"must be {self.noun}, not {node}{hint}")
        return self.choices.get(text)

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        return {"enum": list(self.choices.values())}


class Many(Shape):
    """A list. One item may stand for a list of it, and nothing for an empty one."""

    noun = "a list"
    rank = 2

    def __init__(self, item: Shape, container: type) -> None:
        self.item, self.container = item, container

    def fits(self, node: Node) -> bool:
        if isinstance(node.value, dict) and isinstance(self.item, Anything):
            return False
        return node.value is None or isinstance(node.value, list) or self.item.fits(node)

    def blank(self) -> Any:
        return self.container()

    def read(self, node: Node, reading: Reading) -> Any:
        if node.value is None:
            return self.container()
        values = []
        for part in node.value if isinstance(node.value, list) else [node]:
            value = self.item.convert(part, reading)
            if value is not None or (part.value is None and self.item.fits(part)):
                values.append(value)
        return self.container(values)

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        item = self.item.schema(definitions)
        alone = item or {"not": {"type": "object"}}
        return {"if": {"type": ["array", "null"]}, "then": {"items": item}, "else": alone}


class Table(Shape):
    """A mapping with keys of the writer's choosing."""

    noun = "a mapping"

    def __init__(self, item: Shape) -> None:
        self.item = item

    def fits(self, node: Node) -> bool:
        return node.value is None or isinstance(node.value, dict)

    def blank(self) -> dict[str, Any]:
        return {}

    def read(self, node: Node, reading: Reading) -> dict[str, Any]:
        outer, values = reading.key, {}
        for key, part in (node.value or {}).items():
            reading.key = f"{outer}.{key}" if outer else key
            values[key] = self.item.convert(part, reading)
        reading.key = outer
        return values

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        return {"type": ["object", "null"], "additionalProperties": self.item.schema(definitions)}


class Either(Shape):
    def __init__(self, options: Sequence[Shape]) -> None:
        self.options = sorted(options, key=lambda option: option.rank)
        self.noun = " or ".join(option.noun for option in self.options if option.noun)

    def fits(self, node: Node) -> bool:
        return any(option.fits(node) for option in self.options)

    def blank(self) -> Any:
        return self.options[0].blank()

    def read(self, node: Node, reading: Reading) -> Any:
        option = next(option for option in self.options if option.fits(node))
        return option.convert(node, reading)

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        return {"anyOf": [option.schema(definitions) for option in self.options]}


class Marked(Shape):
    def __init__(self, inner: Shape, notes: Sequence[object]) -> None:
        self.inner = inner
        self.marks = [note for note in notes if isinstance(note, Mark)]
        self.descriptions = [note for note in notes if isinstance(note, str)]
        self.noun, self.rank = inner.noun, inner.rank

    def fits(self, node: Node) -> bool:
        for mark in self.marks:
            node = mark.expand(node) if mark.expand else node
        return self.inner.fits(node)

    def blank(self) -> Any:
        return self.inner.blank()

    def convert(self, node: Node, reading: Reading) -> Any:
        for mark in self.marks:
            if not node.broken and (expand := reading.expanders.get(mark, mark.expand)):
                node = expand(node)
        skipped = reading.skipped
        value = self.inner.convert(node, reading)
        for mark in self.marks:
            if value is None or (reading.skipped > skipped and mark.check):
                break
            if mark.check and (complaint := mark.check(value)):
                reading.reject(node, complaint)
                break
            reading.sites.append(Site(mark, value, node, reading.key))
        return value

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        schema = self.inner.schema(definitions)
        for mark in self.marks:
            schema = {**schema, **(mark.narrow or {})}
            if mark.short_form:
                schema = {"anyOf": [schema, dict(mark.short_form)]}
        return {**schema, "description": self.descriptions[-1]} if self.descriptions else schema
