"""Templates that only look names up, like `cat {{ a.b }}`. Most do, and they need no Jinja."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from saage.errors import StepError

STEP_TABLES = ("results", "step_metrics")

_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_PATH = rf"(?!(?:[Tt]rue|[Ff]alse|[Nn]one|not)\b)({_NAME}(?:\.{_NAME})*)"
_LOOKUP = re.compile(rf"(?<!\{{)\{{\{{\s*{_PATH}\s*\}}\}}")
_BARE_PATH = re.compile(rf"\s*{_PATH}\s*")


class TemplateProblem(Exception):
    """A template or an expression does not compile. `line` counts from 1 within its text."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.message = message
        self.line = line


def failure(source: str, reason: object) -> StepError:
    source = " ".join(source[:1000].split())
    quoted = source if len(source) <= 200 else source[:200] + "..."
    return StepError("expression", f"{str(reason) or type(reason).__name__}, in: {quoted}")


class Reads(NamedTuple):
    required: frozenset[str]
    mentioned: frozenset[str]
    step_ids: frozenset[str]


class Lookups(NamedTuple):
    texts: tuple[str, ...]  # Before, between and after the paths.
    paths: tuple[tuple[str, ...], ...]

    def values(self, names: Mapping[str, Any]) -> list[Any] | None:
        """Each path's value; `None` if one is more than a walk through mappings."""
        values = []
        for path in self.paths:
            try:
                value = names[path[0]]
                for key in path[1:]:
                    value = value[key]
            except (KeyError, TypeError):
                return None
            values.append(value)
        return values

    def reads(self) -> Reads:
        names = frozenset(path[0] for path in self.paths)
        steps = (path[1] for path in self.paths if path[0] in STEP_TABLES and len(path) > 1)
        return Reads(names, names, frozenset(steps))


def has_syntax(text: str) -> bool:
    return "{{" in text or "{%" in text


@functools.lru_cache(maxsize=4096)
def lookups(text: str, is_expression: bool = False) -> Lookups | None:
    """`text` taken apart, or `None` if it takes Jinja to read it."""
    if is_expression:
        match = _BARE_PATH.fullmatch(text) or _LOOKUP.fullmatch(text.strip())
        return None if match is None else Lookups(("", ""), (tuple(match[1].split(".")),))
    parts = _LOOKUP.split(text)
    if any(map(has_syntax, parts)) or (len(parts) > 1 and "\r" in text):
        return None
    return Lookups(tuple(parts[::2]), tuple(tuple(path.split(".")) for path in parts[1::2]))
