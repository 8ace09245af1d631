"""From a path to text, within the size limit."""

from __future__ import annotations

import json
from pathlib import Path

from saage.errors import InvalidFile, Problem, UsageError

MAX_BYTES = 10 * 2**20
TOO_BIG = "larger than the limit of 10 MB for a definition file"


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_BYTES:
        raise InvalidFile([Problem(str(path), 1, TOO_BIG)])
    return data


def decode(data: bytes, file: str) -> str:
    """YAML allows the encodings that JSON does. Line ends become `\\n`."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidFile([Problem(file, line, "not UTF-8 text; save it as UTF-8")]) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
