"""YAML files as people write them, read into frozen types with every problem at its line."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeVar, cast

from saage.documents.parser import parse
from saage.documents.problems import Reading
from saage.documents.records import shape_of
from saage.documents.text import decode, read_bytes
from saage.errors import InvalidFile, UsageError

T = TypeVar("T")


def load(path: Path, type_: type[T]) -> T:
    """Read a YAML file as `type_`, or raise `InvalidFile`. An empty file is an empty mapping."""
    is_there(path)
    reading = Reading(str(path))
    root = parse(decode(read_bytes(path), reading.file), reading)
    value = shape_of(type_).convert(root, reading)
    if reading.problems:
        raise InvalidFile(sorted(reading.problems))
    return cast(T, value)


def is_there(path: Path) -> bool:
    """Refuses a `.yml` in the place of a `.yaml`: a config passed over could mean no sandbox."""
    if os.path.lexists(path):
        return True
    if os.path.lexists(misnamed := str(path).removesuffix(".yaml") + ".yml"):
        raise UsageError(f"{misnamed} is not read; rename it to {path.name}")
    return False
