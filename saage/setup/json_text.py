"""Changes values in JSON text, which may have comments and trailing commas, and nothing else."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\r\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])", re.DOTALL)
_BETWEEN = re.compile(r"[\s,:]*")
_INDENT = re.compile(r"[ \t]*")


class _Member(NamedTuple):
    key: str
    value: Any
    key_start: int
    start: int
    end: int


def read(text: str) -> dict[str, Any]:
    """Raises `ValueError`, with a line but none of the text, which may hold secrets."""
    try:
        value = json.loads(_strict(text).rstrip() or "{}")
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not valid JSON") from None
    except RecursionError:
        raise ValueError("it is nested too deep") from None
    if not isinstance(value, dict):
        raise ValueError("it does not contain a JSON object")
    return value


def update(text: str, changes: Mapping[str, Any]) -> str:
    """`text`, which `read` accepts, with `changes` merged into it."""
    strict = _strict(text)
    if not strict.strip():
        return f"{text.rstrip()}\n{json.dumps(changes, indent=2)}\n".lstrip()
    indented = re.search(r'\n([ \t]+)"', strict)
    # A file on one line stays on one line, unless it is empty.
    unit = indented[1] if indented else None if re.search(r'{ *"', strict) else "  "
    return _update(text, strict.index("{"), changes, unit)


def _strict(text: str) -> str:
    """Blank out comments and trailing commas, so that it is standard JSON with the same offsets."""
    return _TRAILING_COMMA.sub(_blank, _COMMENT.sub(_blank, text))


def _blank(found: re.Match[str]) -> str:
    return found[1] or re.sub(r"[^\n]", " ", found[0])


def _update(text: str, opening: int, changes: Mapping[str, Any], unit: str | None) -> str:
    for key, value in changes.items():
        strict = _strict(text)
        members = list(_members(strict, opening))
        member = next((m for m in reversed(members) if m.key == key), None)  # the last one counts
        if member is None:
            text = _add(text, strict, opening, members, {key: value}, unit)
        elif isinstance(value, Mapping) and isinstance(member.value, dict):
            text = _update(text, member.start, value, unit)
        elif member.value != value:
            text = text[: member.start] + json.dumps(value) + text[member.end :]
    return text


def _members(strict: str, opening: int) -> Iterator[_Member]:
    decode, end = json.JSONDecoder().raw_decode, opening + 1
    while strict[key_start := _end_of(_BETWEEN, strict, end)] != "}":
        key, key_end = decode(strict, key_start)
        start = _end_of(_BETWEEN, strict, key_end)
        value, end = decode(strict, start)
        yield _Member(key, value, key_start, start, end)


def _add(
    text: str,
    strict: str,
    opening: int,
    members: list[_Member],
    new: dict[str, Any],
    unit: str | None,
) -> str:
    end = members[-1].end if members else opening + 1
    closing = strict.index("}", end)
    gap = text[end:closing]  # space, comments and perhaps a trailing comma
    needs_comma = members and "," not in _COMMENT.sub("", gap)
    head = text[:end] + ("," if needs_comma else "") + gap.rstrip()
    space = gap[len(gap.rstrip()) :]
    if unit is None and "\n" not in gap:
        return f"{head}{' ' if members else ''}{json.dumps(new)[1:-1]}{space}{text[closing:]}"
    outer = _indent_at(text, opening)
    has_own_line = members and "\n" in text[opening : members[-1].key_start]
    inner = _indent_at(text, members[-1].key_start) if has_own_line else outer + (unit or "  ")
    ((key, value),) = new.items()
    entry = f"\n{json.dumps(key)}: {json.dumps(value, indent=unit)}".replace("\n", "\n" + inner)
    return head + entry + (space if "\n" in space else "\n" + outer) + text[closing:]


def _indent_at(text: str, place: int) -> str:
    start = text.rfind("\n", 0, place) + 1
    return text[start : _end_of(_INDENT, text, start)]


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start
