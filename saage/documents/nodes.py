"""A document as a tree of values that remember where and how they were written."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from saage.documents.text import MAX_BYTES, TOO_BIG
from saage.errors import InvalidFile, Problem

MAX_NESTING = 64  # of steps, and of lists and mappings in a value
MAX_LEVELS = 3 * MAX_NESTING + 8  # of YAML, where one step in another takes up to three
TOO_DEEP = f"nesting is deeper than the limit of {MAX_NESTING}"


class Node(Struct, eq=False):
    value: Any  # a scalar, a list of nodes, or a dict from text to nodes
    line: int  # in a mapping, the line of the key
    text: str | None = None  # a scalar as it is spelled; None for null, lists and mappings
    text_line: int = 0  # where the text starts, if its lines are the file's (a `|` block)
    broken: bool = False  # its problem is already reported

    def get(self, key: str) -> Node | None:
        return self.value.get(key) if isinstance(self.value, dict) else None

    def at(self, key: str) -> Node:
        """The node under `key`, else this one: the nearest place to point at."""
        return self.get(key) or self

    def line_of(self, line_in_text: int) -> int:
        return self.text_line + line_in_text - 1 if self.text_line else self.line

    def __str__(self) -> str:
        if isinstance(self.value, (list, dict)):
            return "a list" if isinstance(self.value, list) else "a mapping"
        return "empty" if self.text is None else reprlib.repr(self.text)


def node_of(value: object, file: str, line: int = 1) -> Node:
    """The tree of a Python value, under the same limits as a file."""
    size = 0

    def refusal(message: str) -> InvalidFile:
        return InvalidFile([Problem(file, line, message)])

    def build(item: object, level: int) -> Node:
        nonlocal size
        size += 2 + (len(item) if isinstance(item, str) else 0)
        if size > MAX_BYTES or level > MAX_LEVELS:
            raise refusal(TOO_BIG if size > MAX_BYTES else TOO_DEEP)
        if isinstance(item, os.PathLike):
            item = os.fspath(item)
        if item is None:
            return Node(None, line)
        if isinstance(item, (str, int, float)):
            return Node(item, line, str(item).lower() if isinstance(item, bool) else str(item))
        if isinstance(item, Mapping):
            return Node({str(key): build(part, level + 1) for key, part in item.items()}, line)
        if isinstance(item, (list, tuple)):
            return Node([build(part, level + 1) for part in item], line)
        raise refusal(f"{reprlib.repr(item)} is not text, a number, a list or a mapping")

    return build(value, 0)
