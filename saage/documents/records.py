"""The shapes of msgspec structs, and the shape of any annotation."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from msgspec import Struct, structs

from saage.documents import shapes
from saage.documents.nodes import MAX_NESTING, TOO_DEEP, Node
from saage.documents.problems import Mark, Origin, Reading
from saage.documents.shapes import Schema, Shape


class Field(NamedTuple):
    name: str
    shape: Shape
    required: bool
    default: Any

    @property
    def marks(self) -> Sequence[Mark]:
        return self.shape.marks if isinstance(self.shape, shapes.Marked) else ()


class Record(Shape):
    noun = "a mapping"

    def __init__(self, struct: type[Struct]) -> None:
        self.struct = struct
        self.tag = struct.__struct_config__.tag
        self.tag_key = struct.__struct_config__.tag_field

    @cached_property
    def fields(self) -> dict[str, Field]:
        """By written key. Worked out on first use, as structs hold one another in circles."""
        return {
            info.encode_name: Field(info.name, shape_of(info.type), info.required, info.default)
            for info in structs.fields(self.struct)
        }

    @cached_property
    def required(self) -> list[str]:
        return [key for key, field in self.fields.items() if field.required]

    def fits(self, node: Node) -> bool:
        return node.value is None or isinstance(node.value, dict)

    def read(self, node: Node, reading: Reading) -> Struct:
        outer, values, written = reading.key, {}, node.value or {}
        for key, part in written.items():
            if (field := self.fields.get(key)) is None:
                if key != self.tag_key:
                    self._report_unknown(key, part, reading)
                continue
            reading.key = key
            if part.value is None and field.required:
                reading.reject(part, "needs a value")
                values[field.name] = field.shape.blank()
            elif part.value is not None or field.default != "":
                values[field.name] = field.shape.convert(part, reading)
            reading.key = outer
        for key in self.required:
            if key not in written:
                reading.report(node.line, f"missing key {key!r}{self._place(reading)}")
                reading.skipped += 1
                values[self.fields[key].name] = self.fields[key].shape.blank()
        return self.struct(**values)

    def _place(self, reading: Reading) -> str:
        if self.tag:
            return f" for {self.tag_key} {self.tag}"
        return f" in {reading.key!r}" if reading.key else ""

    def _report_unknown(self, key: str, node: Node, reading: Reading) -> None:
        hint = reading.suggest(key, self.fields) or f"; the keys are {', '.join(self.fields)}"
        reading.report(node.line, f"unknown key {key!r}{self._place(reading)}{hint}")
        reading.skipped += 1

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        name = self.struct.__name__
        if name not in definitions:
            definitions[name] = {}  # taken, for a struct that holds itself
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


class Tagged(Shape):
    """One of several structs, told apart by a key such as `type`."""

    noun = "a mapping"

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = {str(record.tag): record for record in records}
        self.tag_key = str(records[0].tag_key)
        self.name = records[0].struct.__mro__[1].__name__  # of their common base
        self.tags = shapes.Choice(list(self.records))

    def fits(self, node: Node) -> bool:
        return isinstance(node.value, dict)

    def read(self, node: Node, reading: Reading) -> Struct | None:
        outer_key, reading.key = reading.key, self.tag_key
        if written := node.get(self.tag_key):
            tag = self.tags.convert(written, reading)
        else:
            reading.reject(node, f"is missing; it must be {self.tags.noun}")
            tag = None
        reading.key = outer_key
        if tag is None:
            return None
        if reading.depth >= MAX_NESTING:
            reading.refuse(node.line, TOO_DEEP)
        outer_sites, reading.sites = reading.sites, []
        reading.depth += 1
        value = self.records[tag].read(node, reading)
        reading.depth -= 1
        reading.origins[id(value)] = Origin(value, node, reading.sites)
        reading.sites = outer_sites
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
        return shapes.Marked(shape_of(arguments[0]), arguments[1:])
    if origin in (Union, UnionType):
        return _union([shape_of(argument) for argument in arguments])
    if origin is Literal:
        return shapes.Choice(arguments)
    if origin in (tuple, list):
        return shapes.Many(shape_of(arguments[0]), origin)
    if origin is dict:
        return shapes.Table(shape_of(arguments[1]))
    if isinstance(annotation, type) and issubclass(annotation, Struct):
        return record_of(annotation)
    return _SIMPLE[annotation]


@cache
def record_of(struct: type[Struct]) -> Record:
    return Record(struct)


def _union(options: list[Shape]) -> Shape:
    tagged = [option for option in options if isinstance(option, Record) and option.tag]
    if tagged:
        options = [Tagged(tagged), *(option for option in options if option not in tagged)]
    return shapes.Either(options) if len(options) > 1 else options[0]


_SIMPLE: dict[Any, Shape] = {
    Any: shapes.Anything(),
    str: shapes.Text(),
    int: shapes.INTEGER,
    float: shapes.NUMBER,
    bool: shapes.BOOLEAN,
    NoneType: shapes.Null(),
}
