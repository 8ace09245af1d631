"""YAML files as people write them, read into frozen types with every problem at its line."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeVar, cast

from saage.documents.parse_context import ParseContext
from saage.documents.parser import parse
from saage.documents.shapes import shape_of
from saage.documents.text import decode, read_bytes
from saage.errors import InvalidFile, UsageError

T = TypeVar("T")


def load(path: Path, type_: type[T]) -> T:
    """Read a YAML file as `type_`, or raise `InvalidFile`. An empty file is an empty mapping."""
    is_there(path)
    context = ParseContext(str(path))
    root = parse(decode(read_bytes(path), context.file), context)
    value = shape_of(type_).convert(root, context)
    if context.problems:
        raise InvalidFile(sorted(context.problems))
    return cast(T, value)


def is_there(path: Path) -> bool:
    """Refuses a `.yml` in place of a `.yaml`: to ignore that config could turn off the sandbox."""
    if os.path.lexists(path):
        return True
    if os.path.lexists(misnamed := str(path).removesuffix(".yaml") + ".yml"):
        raise UsageError(f"{misnamed} is not read; rename it to {path.name}")
    return False
