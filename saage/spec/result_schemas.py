"""Checks the JSON Schema that a step's result must meet."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from saage.values import head_and_tail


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
