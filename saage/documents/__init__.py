"""YAML files as people write them, read into frozen types with every problem at its line."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar, cast

from saage.documents.parser import parse
from saage.documents.reading import Reading
from saage.documents.records import shape_of
from saage.documents.text import decode, read_bytes
from saage.errors import InvalidFile

T = TypeVar("T")


def load(path: Path, type_: type[T]) -> T:
    """Read a YAML file as `type_`, or raise `InvalidFile`. An empty file is an empty mapping."""
    reading = Reading(str(path))
    root = parse(decode(read_bytes(path), reading.file), reading)
    value = shape_of(type_).convert(root, reading)
    if reading.problems:
        raise InvalidFile(sorted(reading.problems))
    return cast(T, value)
