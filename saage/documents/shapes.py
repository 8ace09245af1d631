"""For each kind of type: how a node becomes a value of it, and its JSON Schema.

Conversion reports a problem and continues with a blank value, so that one pass finds them all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from msgspec import Struct, structs

from saage.documents.nodes import MAX_NESTING, TOO_DEEP, Node
from saage.documents.parse_context import Mark, MarkedValue, Origin, ParseContext
from saage.documents.parser import scalar

Schema = dict[str, Any]


class Shape:
    noun = "a value"
    rank = 0  # in a union, the lowest that fits is taken

    def fits(self, node: Node) -> bool:
        return True

    def blank(self) -> Any:
        return None

    def read(self, node: Node, context: ParseContext) -> Any:
        """The value of a node that fits."""
        raise NotImplementedError

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        raise NotImplementedError

    def convert(self, node: Node, context: ParseContext) -> Any:
        if not node.broken and self.fits(node):
            return self.read(node, context)
        context.reject(node, f"must be {self.noun}, not {node}")
        return self.blank()


class Anything(Shape):
    def read(self, node: Node, context: ParseContext, depth: int = 1) -> Any:
        value = node.value
        if not isinstance(value, (list, dict)):
            return value
        if depth > MAX_NESTING:
            context.report(node.line, TOO_DEEP)
            return None
        if isinstance(value, list):
            return [self.read(item, context, depth + 1) for item in value]
        return {key: self.read(item, context, depth + 1) for key, item in value.items()}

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

    def read(self, node: Node, context: ParseContext) -> str | None:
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

    def read(self, node: Node, context: ParseContext) -> Any:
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

    def read(self, node: Node, context: ParseContext) -> None:
        return None

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        return {"type": "null"}


class Choice(Shape):
    def __init__(self, choices: Sequence[Any]) -> None:
        self.choices = {str(choice): choice for choice in choices}
        self.noun = f"one of {', '.join(self.choices)}"

    def fits(self, node: Node) -> bool:
        return node.text is not None

    def read(self, node: Node, context: ParseContext) -> Any:
        text = str(node.text)
        if text not in self.choices:
            hint = context.suggest(text.lower(), self.choices)
            context.reject(node, f"must be {self.noun}, not {node}{hint}")
        return self.choices.get(text)

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        return {"enum": list(self.choices.values())}


class ListOf(Shape):
    """A single item is read as a list of one, and null as an empty list."""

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

    def read(self, node: Node, context: ParseContext) -> Any:
        if node.value is None:
            return self.container()
        values = []
        for part in node.value if isinstance(node.value, list) else [node]:
            value = self.item.convert(part, context)
            if value is not None or (part.value is None and self.item.fits(part)):
                values.append(value)
        return self.container(values)

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        item = self.item.schema(definitions)
        alone = item or {"not": {"type": "object"}}
        return {"if": {"type": ["array", "null"]}, "then": {"items": item}, "else": alone}


class MappingOf(Shape):
    """A mapping with keys of the writer's choosing."""

    noun = "a mapping"

    def __init__(self, item: Shape) -> None:
        self.item = item

    def fits(self, node: Node) -> bool:
        return node.value is None or isinstance(node.value, dict)

    def blank(self) -> dict[str, Any]:
        return {}

    def read(self, node: Node, context: ParseContext) -> dict[str, Any]:
        outer, values = context.key, {}
        for key, part in (node.value or {}).items():
            context.key = f"{outer}.{key}" if outer else key
            values[key] = self.item.convert(part, context)
        context.key = outer
        return values

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        return {"type": ["object", "null"], "additionalProperties": self.item.schema(definitions)}


class OneOf(Shape):
    def __init__(self, options: Sequence[Shape]) -> None:
        self.options = sorted(options, key=lambda option: option.rank)
        self.noun = " or ".join(option.noun for option in self.options if option.noun)

    def fits(self, node: Node) -> bool:
        return any(option.fits(node) for option in self.options)

    def blank(self) -> Any:
        return self.options[0].blank()

    def read(self, node: Node, context: ParseContext) -> Any:
        option = next(option for option in self.options if option.fits(node))
        return option.convert(node, context)

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        return {"anyOf": [option.schema(definitions) for option in self.options]}


class Marked(Shape):
    """An `Annotated` type: its marks expand the node before it is read, and check the value."""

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

    def convert(self, node: Node, context: ParseContext) -> Any:
        for mark in self.marks:
            if not node.broken and (expand := context.expanders.get(mark, mark.expand)):
                node = expand(node)
        skipped = context.skipped
        value = self.inner.convert(node, context)
        for mark in self.marks:
            if value is None or (context.skipped > skipped and mark.check):
                break
            if mark.check and (complaint := mark.check(value)):
                context.reject(node, complaint)
                break
            context.marked.append(MarkedValue(mark, value, node, context.key))
        return value

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        schema = self.inner.schema(definitions)
        for mark in self.marks:
            schema = {**schema, **(mark.narrow or {})}
            if mark.short_form:
                schema = {"anyOf": [schema, dict(mark.short_form)]}
        return {**schema, "description": self.descriptions[-1]} if self.descriptions else schema


class Field(NamedTuple):
    name: str
    shape: Shape
    required: bool
    default: Any

    @property
    def marks(self) -> Sequence[Mark]:
        return self.shape.marks if isinstance(self.shape, Marked) else ()


class Record(Shape):
    """A msgspec struct."""

    noun = "a mapping"

    def __init__(self, struct: type[Struct]) -> None:
        self.struct = struct
        self.tag = struct.__struct_config__.tag
        self.tag_key = struct.__struct_config__.tag_field

    @cached_property
    def fields(self) -> dict[str, Field]:
        """By their key in the file. Worked out on first use, since a struct may hold itself."""
        return {
            info.encode_name: Field(info.name, shape_of(info.type), info.required, info.default)
            for info in structs.fields(self.struct)
        }

    @cached_property
    def required(self) -> list[str]:
        return [key for key, field in self.fields.items() if field.required]

    def fits(self, node: Node) -> bool:
        return node.value is None or isinstance(node.value, dict)

    def read(self, node: Node, context: ParseContext) -> Struct:
        outer, values, written = context.key, {}, node.value or {}
        for key, part in written.items():
            if (field := self.fields.get(key)) is None:
                if key != self.tag_key:
                    self._report_unknown(key, part, context)
                continue
            context.key = key
            if part.value is None and field.required:
                context.reject(part, "needs a value")
                values[field.name] = field.shape.blank()
            elif part.value is not None or field.default != "":
                values[field.name] = field.shape.convert(part, context)
            context.key = outer
        for key in self.required:
            if key not in written:
                context.report(node.line, f"missing key {key!r}{self._place(context)}")
                context.skipped += 1
                values[self.fields[key].name] = self.fields[key].shape.blank()
        return self.struct(**values)

    def _place(self, context: ParseContext) -> str:
        if self.tag:
            return f" for {self.tag_key} {self.tag}"
        return f" in {context.key!r}" if context.key else ""

    def _report_unknown(self, key: str, node: Node, context: ParseContext) -> None:
        hint = context.suggest(key, self.fields) or f"; the keys are {', '.join(self.fields)}"
        context.report(node.line, f"unknown key {key!r}{self._place(context)}{hint}")
        context.skipped += 1

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        name = self.struct.__name__
        if name not in definitions:
            definitions[name] = {}  # ends the recursion for a struct that holds itself
            properties = {key: f.shape.schema(definitions) for key, f in self.fields.items()}
            required = self.required
            for key in required:
                properties[key] = {**properties[key], "not": {"type": "null"}}
            if self.tag_key:
                properties = {self.tag_key: {"const": self.tag}, **properties}
                required = [self.tag_key, *required]
            definitions[name] = {
                "type": "object" if required else ["object", "null"],
                **({"description": self.struct.__doc__} if self.struct.__doc__ else {}),
                "properties": properties,
                "required": required,
                "additionalProperties": False,
            }
        return {"$ref": f"#/$defs/{name}"}


class TaggedUnion(Shape):
    """One of several structs, chosen by a key such as `type`."""

    noun = "a mapping"

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = {str(record.tag): record for record in records}
        self.tag_key = str(records[0].tag_key)
        self.name = records[0].struct.__mro__[1].__name__  # of their common base
        self.tags = Choice(list(self.records))

    def fits(self, node: Node) -> bool:
        return isinstance(node.value, dict)

    def read(self, node: Node, context: ParseContext) -> Struct | None:
        outer_key, context.key = context.key, self.tag_key
        if written := node.get(self.tag_key):
            tag = self.tags.convert(written, context)
        else:
            context.reject(node, f"is missing; it must be {self.tags.noun}")
            tag = None
        context.key = outer_key
        if tag is None:
            return None
        if context.depth >= MAX_NESTING:
            context.refuse(node.line, TOO_DEEP)
        outer_marked, context.marked = context.marked, []
        context.depth += 1
        value = self.records[tag].read(node, context)
        context.depth -= 1
        context.origins[id(value)] = Origin(value, node, context.marked)
        context.marked = outer_marked
        return value

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        # With if/then, and not anyOf, an editor reports the faults of the written type alone.
        cases = [
            {
                "if": {"properties": {self.tag_key: {"const": tag}}, "required": [self.tag_key]},
                "then": record.schema(definitions),
            }
            for tag, record in self.records.items()
        ]
        definitions[self.name] = {
            "type": "object",
            "properties": {self.tag_key: self.tags.schema(definitions)},
            "required": [self.tag_key],
            "allOf": cases,
        }
        return {"$ref": f"#/$defs/{self.name}"}


def shape_of(annotation: Any) -> Shape:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return Marked(shape_of(arguments[0]), arguments[1:])
    if origin in (Union, UnionType):
        return _union([shape_of(argument) for argument in arguments])
    if origin is Literal:
        return Choice(arguments)
    if origin in (tuple, list):
        return ListOf(shape_of(arguments[0]), origin)
    if origin is dict:
        return MappingOf(shape_of(arguments[1]))
    if isinstance(annotation, type) and issubclass(annotation, Struct):
        return record_of(annotation)
    return _SIMPLE[annotation]


@cache
def record_of(struct: type[Struct]) -> Record:
    return Record(struct)


def _union(options: list[Shape]) -> Shape:
    tagged = [option for option in options if isinstance(option, Record) and option.tag]
    if tagged:
        options = [TaggedUnion(tagged), *(option for option in options if option not in tagged)]
    return OneOf(options) if len(options) > 1 else options[0]


_SIMPLE: dict[Any, Shape] = {
    Any: Anything(),
    str: Text(),
    int: INTEGER,
    float: NUMBER,
    bool: BOOLEAN,
    NoneType: Null(),
}
