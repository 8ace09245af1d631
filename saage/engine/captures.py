"""Extracts values from a step's output or answer, by regex or as JSON that matches a schema."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from saage.masking import MASK
from saage.runs.output import parse_json
from saage.spec import json_schemas
from saage.spec.steps import Capture
from saage.values import number_or_text

Search = Callable[[re.Pattern[str]], re.Match[str] | None]

_FENCED = re.compile(r"^```[a-z]*[ \t]*\r?\n(.*?)^```", re.DOTALL | re.MULTILINE | re.IGNORECASE)
_LONGEST_MASK = 200


def searching(text: str) -> Search:
    text = text.replace("\r\n", "\n")

    def last_match(pattern: re.Pattern[str]) -> re.Match[str] | None:
        return next(iter(deque(pattern.finditer(text), maxlen=1)), None)

    return last_match


def capture(wanted: Mapping[str, Capture], search: Search) -> tuple[dict[str, Any], str]:
    """The values that were found, and a description of those that were not."""
    values, missing = {}, []
    for name, spec in wanted.items():
        match = search(re.compile(spec.regex, re.MULTILINE))
        # With alternatives such as `a(x)|b(y)`, only one of the groups takes part.
        groups = (range(1, match.re.groups + 1) or (0,)) if match else ()
        group = next((group for group in groups if match and match[group] is not None), None)
        if match and group is not None:
            text = _with_whole_masks(match.string, *match.span(group))
            number = number_or_text(text.strip())
            values[name] = text if isinstance(number, str) else number
        elif spec.default is not ...:
            values[name] = spec.default
        else:
            missing.append(f"`{spec.regex}` (for {name})")
    return values, " and ".join(missing)


def _with_whole_masks(text: str, start: int, end: int) -> str:
    """Widen a match to whole masks: part of one would look like data, and escape later checks."""
    for mask in MASK.finditer(text, max(start - _LONGEST_MASK, 0), end + _LONGEST_MASK):
        if mask.start() < end and start < mask.end():
            start, end = min(start, mask.start()), max(end, mask.end())
    return text[start:end]


def fitting_json(answers: Sequence[str], schema: Mapping[str, Any]) -> tuple[Any, str]:
    """The JSON in the latest answer that has any, and its schema errors."""
    for answer in reversed(answers):
        with suppress(ValueError):
            value = _json_in(answer)
            problems = json_schemas.validation_errors(value, schema)
            return (None if problems else value), problems
    return None, "it is not valid JSON"


def _json_in(text: str) -> Any:
    """The JSON in a model's reply, which may be fenced or have prose around it."""
    bracketed = [
        text[start : text.rfind(closer) + 1]
        for start, closer in sorted([(text.find("{"), "}"), (text.find("["), "]")])
        if start >= 0
    ]
    for candidate in (text, *reversed(_FENCED.findall(text)), *bracketed):
        try:
            return parse_json(candidate)
        except (ValueError, RecursionError):
            continue
    raise ValueError("it is not valid JSON")
