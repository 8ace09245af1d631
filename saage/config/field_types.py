"""What settings and flows are both built from: a frozen type, and checks of single values."""

from __future__ import annotations

import re
from collections.abc import Callable

from msgspec import Struct

from saage.documents.nodes import Node
from saage.documents.parse_context import Mark
from saage.values import seconds


class Frozen(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Base of everything that people write in YAML."""


def text_under(key: str) -> Callable[[Node], Node]:
    """For a mapping whose short form is the text of one of its keys."""
    return lambda node: node if node.text is None else Node({key: node}, node.line)


def matching(pattern: str, noun: str) -> Mark:
    return Mark(check=lambda text: None if re.fullmatch(pattern, text) else f"must be {noun}")


def duration_problem(value: object) -> str | None:
    try:
        seconds(value)
    except ValueError:
        return f"must be a duration (seconds, or 90s, 15m or 2h), not {value!r}"
    return None


def wait_problem(value: object) -> str | None:
    return duration_problem(value) or (None if seconds(value) else "must be more than 0")


def _regex_problem(pattern: str) -> str | None:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        return f"does not compile: {error}, in {pattern[:100]!r}"
    return None


REGEX = Mark(check=_regex_problem)
