"""Finds the last match of a pattern in output of any size."""

from __future__ import annotations

import re
from collections import deque
from pathlib import Path

from saage.runs.output import Stream


def last_match(stream: Stream, logs: Path, pattern: re.Pattern[str]) -> re.Match[str] | None:
    with stream.open(logs) as file:
        text = file.read(stream.size if stream.log else -1).decode(errors="replace")
    return next(iter(deque(pattern.finditer(text), maxlen=1)), None)
