"""Reads and checks the JSON Schema that a step's result must meet."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from saage.documents.nodes import TOO_DEEP, Node, node_of
from saage.documents.parser import parse
from saage.documents.problems import Reading
from saage.documents.records import shape_of
from saage.values import head_and_tail, plain


def parse_schema(file: Path, text: str, reading: Reading) -> Any:
    # JSON spells an emoji as two escapes, which libyaml refuses.
    root = _parse_json(text, reading) if file.suffix == ".json" else parse(text, reading)
    if not root.value:
        reading.report(root.line, "the schema is empty")
    return plain(shape_of(dict[str, Any]).convert(root, reading))


def plain_numbers(node: Node) -> Node:
    """A schema is sent on as JSON, whose encoders take no number that keeps its spelling."""
    if isinstance(node.value, dict):
        return replace(node, value={key: plain_numbers(part) for key, part in node.value.items()})
    if isinstance(node.value, list):
        return replace(node, value=list(map(plain_numbers, node.value)))
    return replace(node, value=plain(node.value)) if isinstance(node.value, float) else node


def _parse_json(text: str, reading: Reading) -> Node:
    try:
        return node_of(json.loads(text), reading.file)
    except RecursionError:
        reading.refuse(1, TOO_DEEP)
    except ValueError as error:
        reading.refuse(getattr(error, "lineno", 1), f"invalid JSON: {error}")


def schema_faults(schema: dict[str, Any]) -> list[tuple[list[Any], str]]:
    """Each fault, with the keys and indexes that lead to it."""
    from jsonschema import Draft202012Validator, validators
    from jsonschema.exceptions import best_match
    from referencing import Registry, Resource
    from referencing.jsonschema import DRAFT202012

    if not isinstance(schema.get("$schema", ""), str):
        return [(["$schema"], "$schema must be text")]
    try:
        dialect = validators.validator_for(schema, default=Draft202012Validator)
        meta = dialect(dialect.META_SCHEMA, format_checker=dialect.FORMAT_CHECKER)
        errors = [best_match([error]) for error in meta.iter_errors(schema)]
        if errors:
            return [(list(e.absolute_path), head_and_tail(e.message, 300)) for e in errors]
        root = Resource.from_contents(schema, default_specification=DRAFT202012)
        dangling = _dangling(root, Registry().resolver_with_root(root))
        return [([], f"$ref {ref!r} points at nothing in this schema") for ref in dangling]
    except (RecursionError, OverflowError, ValueError) as error:
        return [([], str(error))]


def _dangling(resource: Any, resolver: Any) -> Iterator[str]:
    from referencing.exceptions import Unresolvable

    if isinstance(resource.contents, dict) and "$ref" in resource.contents:
        try:
            resolver.lookup(resource.contents["$ref"])
        except (Unresolvable, TypeError, AttributeError):  # the last two: a path through a scalar
            yield resource.contents["$ref"]
    for inner in resource.subresources():
        yield from _dangling(inner, resolver.in_subresource(inner))
