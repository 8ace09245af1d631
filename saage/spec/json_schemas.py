"""The JSON Schemas of steps: bundles their files into one, checks them, and validates values."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import count, islice
from typing import Any
from urllib.parse import unquote

from saage.values import head_and_tail

Schema = dict[str, Any]

_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_OF_ITS_FILE = ("$id", "$schema", "$anchor", "$defs", "definitions")
_URL = re.compile(r"[A-Za-z][\w+.-]+:|//")
_NOT_PLAIN_LETTERS = re.compile(r"\\[pPAZ]")
_SHOWN_ERRORS = 5


def bundled(schema: Schema, name: str, read: Callable[[str], Schema | None]) -> Schema:
    """`schema`, from the file `name`, with what it refers to in other files under its `$defs`."""
    section = "definitions" if "draft-0" in str(schema.get("$schema")) else "$defs"
    if not isinstance(own := schema.get(section, {}), dict):
        return schema
    added: Schema = {}
    labels: dict[int, str] = {}  # by the identity of what was referred to

    def moved(file: str, document: Schema, node: Schema) -> Schema:
        if document is not schema:
            node = {key: value for key, value in node.items() if key not in _OF_ITS_FILE}
        if not isinstance(ref := node.get("$ref"), str):
            return node
        address, _, fragment = ref.partition("#")
        target = _looked_up(document, ref)
        if document is schema and (target is not None or not address):
            return node
        if target is None and address and not _URL.match(address):
            file = posixpath.normpath(posixpath.join(posixpath.dirname(file), unquote(address)))
            if file == posixpath.normpath(name):
                return node | {"$ref": f"#{fragment}"}
            if (other := read(file)) is None:
                return {}  # `read` has said why
            document, target = other, _looked_up(other, f"#{fragment}")
        if target is None:  # `schema_errors` reports it
            return node | {"$ref": ref if address else file + ref}
        if id(target) not in labels:
            stem = re.sub(r"\W", "_", posixpath.basename(fragment or posixpath.splitext(file)[0]))
            choices = (f"{stem}{number or ''}" for number in count())
            label = next(each for each in choices if each not in own and each not in added)
            labels[id(target)], added[label] = label, {}  # first, since it may refer to itself
            added[label] = _mapped(target, partial(moved, file, document))
        return node | {"$ref": f"#/{section}/{labels[id(target)]}"}

    whole: Schema = _mapped(schema, partial(moved, name, schema))
    return whole | {section: whole.get(section, {}) | added} if added else whole


def schema_errors(schema: Schema) -> list[tuple[list[Any], str]]:
    """Each error in the schema itself, with the keys and indexes that lead to it."""
    from jsonschema import Draft202012Validator, FormatChecker, validators
    from jsonschema.exceptions import best_match

    if not isinstance(schema.get("$schema", ""), str):
        return [(["$schema"], "$schema must be text")]
    try:
        dialect = validators.validator_for(schema, default=Draft202012Validator)
        formats = FormatChecker(())
        formats.checkers.update(dialect.FORMAT_CHECKER.checkers)
        formats.checks("regex", re.error)(lambda v: not isinstance(v, str) or bool(_searcher(v)))
        meta = dialect(dialect.META_SCHEMA, format_checker=formats)
        errors = [best_match([error]) for error in meta.iter_errors(schema)]
        if errors:
            return [(list(e.absolute_path), head_and_tail(e.message, 300)) for e in errors]
        return [([], _leads_nowhere(ref)) for ref in _dangling(*_resolving(schema))]
    except (RecursionError, OverflowError, ValueError) as error:
        return [([], str(error))]


def validation_errors(value: Any, schema: Mapping[str, Any]) -> str:
    """The validation errors of `value` as text, or "" if it is valid."""
    from jsonschema.validators import validator_for
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        adapted = _mapped(schema, partial(_adapted, value))
        # An empty registry, so that a `$ref` never reaches for the network.
        validator = _with_ecma_patterns(validator_for(schema))(adapted, registry=Registry())
        errors = list(islice(validator.iter_errors(value), _SHOWN_ERRORS))
    except (ArithmeticError, RecursionError, UnicodeError) as error:
        return f"it cannot be checked ({error})"
    except Unresolvable as error:
        return f"the schema's reference {error.ref} points at nothing"
    return "; ".join(f"{e.json_path}: {head_and_tail(e.message, 300)}" for e in errors)


def _mapped(node: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy in which each schema, at any depth, has been through `change`."""
    if isinstance(node, list):
        return [_mapped(each, change) for each in node]
    if not isinstance(node, dict):
        return node
    copy = dict(change(node))
    for key, part in copy.items():
        if key in _BY_NAME and isinstance(part, dict):
            copy[key] = {name: _mapped(each, change) for name, each in part.items()}
        elif key not in _DATA:
            copy[key] = _mapped(part, change)
    return copy


def _resolving(schema: Schema) -> tuple[Any, Any]:
    from referencing import Registry, Resource
    from referencing.jsonschema import DRAFT202012

    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    return root, Registry().resolver_with_root(root)


def _looked_up(document: Schema, ref: str) -> Any:
    from referencing.exceptions import Unresolvable

    # The others come from a schema that is not valid, which `schema_errors` reports.
    with suppress(Unresolvable, TypeError, AttributeError, ValueError):
        return _resolving(document)[1].lookup(ref).contents
    return None


def _dangling(resource: Any, resolver: Any) -> Iterator[str]:
    from referencing.exceptions import Unresolvable

    if isinstance(resource.contents, dict) and "$ref" in resource.contents:
        try:
            resolver.lookup(resource.contents["$ref"])
        except (Unresolvable, TypeError, AttributeError):  # the last two: a path through a scalar
            yield resource.contents["$ref"]
    for inner in resource.subresources():
        yield from _dangling(inner, resolver.in_subresource(inner))


def _leads_nowhere(ref: str) -> str:
    advice = (
        "; URLs are not fetched, so save it as a file and give its path" if _URL.match(ref) else ""
    )
    return f"$ref {ref!r} points at nothing{advice}"


@lru_cache(maxsize=1024)
def _searcher(pattern: str) -> Callable[[str], object]:
    """ECMA-262 with Unicode, as JSON Schema asks; else its lenient form; else Python's dialect."""
    from regress import Regex, RegressError

    for flags in ("u",) if _NOT_PLAIN_LETTERS.search(pattern) else ("u", ""):
        with suppress(RegressError):
            return Regex(pattern, flags).find
    return re.compile(pattern).search


@lru_cache
def _with_ecma_patterns(dialect: Any) -> Any:
    from jsonschema import ValidationError, validators

    def pattern(_: object, wanted: str, value: Any, schema: object) -> Iterator[ValidationError]:
        if isinstance(value, str) and _searcher(wanted)(value) is None:
            yield ValidationError(f"{value!r} does not match {wanted!r}")

    return validators.extend(dialect, {"pattern": pattern})  # type: ignore[no-untyped-call]


class _KeyPattern(str):
    """Three keywords give `patternProperties` to Python's `re`, so this lists the keys that fit."""

    written: str

    def __new__(cls, written: str, value: Any) -> _KeyPattern:
        keys = (key for key in set(_keys_in(value)) if _searcher(written)(key) is not None)
        choices = "|".join((f"(?!){re.escape(written)}", *map(re.escape, keys)))  # keeps it unique
        pattern = super().__new__(cls, rf"\A(?:{choices})\Z")
        pattern.written = written
        return pattern

    def __repr__(self) -> str:
        return repr(self.written)


def _adapted(value: Any, node: Schema) -> Schema:
    # At a `$schema`, jsonschema would go back to its own validator.
    node = {key: part for key, part in node.items() if key != "$schema"}
    if isinstance(patterns := node.get("patternProperties"), dict):
        node["patternProperties"] = {_KeyPattern(p, value): each for p, each in patterns.items()}
    return node


def _keys_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from _keys_in(each)
