"""Finds the lines of a text that match a model's regular expression, in bounded time."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from saage.harness.tools.base import ToolError
from saage.harness.tools.text import CHUNK_BYTES

if TYPE_CHECKING:
    from regex import Pattern

_LINE_CHARS = 300
_MOST_REPEATS = 100_000
# A block that takes longer than this is searched line by line instead.
_BLOCK_SECONDS, _BLOCK_SECONDS_PER_CHAR = 5e-5, 5e-8
_TEXT_BOUND = r"\\[ABGKRXZz]|\(\*|\(\?(?![:=!<>]|P<|i\))"  # and flags and verbs
_EXACTING = r"\(\?(<?!|>)|[*+?}]\+"  # these can fail because there is more text
_TAKES_NEWLINE = r"[\0-\n]|\[[\^:]|\\[^\WwdbS]"


class Search:
    def __init__(self, pattern: str, ignore_case: bool, seconds_left: Callable[[], float]) -> None:
        self._pattern = _compile(pattern, ignore_case)
        self._by_block = not _needs_single_lines(pattern)
        self._seconds_left = seconds_left

    def lines(self, chunks: Iterable[str]) -> Iterator[tuple[int, str]]:
        """Each matching line, with its number. Raises TimeoutError when the time is up."""
        number, pattern = 1, self._pattern
        for block in filter(None, _whole_lines(chunks)):
            self._seconds_left()
            likely = _likely_lines(block, pattern) if self._by_block else _lines(block, 0, 0)
            for row, line in likely:
                if found := pattern.search(line, concurrent=True, timeout=self._seconds_left()):
                    yield number + row, _around(line, found.start())
            number += block.count("\n")


def _compile(pattern: str, ignore_case: bool) -> Pattern[str]:
    import regex  # unlike `re`, it takes a timeout and lets other threads run

    # It unrolls counted repeats as it compiles, where no timeout holds.
    counts = [(mark, int(n)) for mark, n in re.findall(r"(?s)(.)\s*\{\s*(\d{1,20})", pattern)]
    nested = math.prod(max(n, 1) for mark, n in counts if mark == ")")
    if nested * max((n for mark, n in counts if mark != ")"), default=1) > _MOST_REPEATS:
        raise ToolError("the pattern's repeat counts are too large")
    try:
        return regex.compile(pattern, regex.MULTILINE | (regex.IGNORECASE if ignore_case else 0))
    except (regex.error, ValueError, KeyError, RecursionError, OverflowError) as error:
        raise ToolError(
            f"the pattern is not a valid regular expression: {error}. Put \\ before ( [ * and such."
        ) from None


def _likely_lines(block: str, pattern: Pattern[str]) -> Iterator[tuple[int, str]]:
    """One search of the block skips to a likely line, far faster than a search of each line."""
    start = row = 0
    give_up = time.monotonic() + _BLOCK_SECONDS + len(block) * _BLOCK_SECONDS_PER_CHAR
    while start < len(block):
        try:
            found = pattern.search(
                block, start, concurrent=True, timeout=max(give_up - time.monotonic(), 1e-6)
            )
        except (TimeoutError, MemoryError):  # such as `[^x]+y`, which runs on over many lines
            yield from _lines(block, start, row)
            return
        if found is None:
            return
        begin = max(block.rfind("\n", start, found.start()) + 1, start)
        if begin == len(block):
            return
        end = block.find("\n", begin) if block.endswith("\n") else len(block)
        row += block.count("\n", start, begin)
        yield row, block[begin:end]
        start, row = end + 1, row + 1


def _lines(block: str, start: int, row: int) -> Iterator[tuple[int, str]]:
    return enumerate(block[start:].removesuffix("\n").split("\n"), row)


def _needs_single_lines(pattern: str) -> bool:
    """Whether a line that matches alone could fail to among other lines."""
    is_exacting = re.search(_EXACTING, pattern) and re.search(_TAKES_NEWLINE, pattern)
    return bool(is_exacting or re.search(_TEXT_BOUND, pattern))


def _whole_lines(chunks: Iterable[str]) -> Iterator[str]:
    """Blocks that end in a newline, or else hold none: a last line, or part of an endless one."""
    held = ""
    for chunk in chunks:
        held += chunk
        cut = held.rfind("\n") + 1 or (len(held) if len(held) > 16 * CHUNK_BYTES else 0)
        yield held[:cut]
        held = held[cut:]
    yield held


def _around(line: str, column: int) -> str:
    if len(line) <= _LINE_CHARS:
        return line
    start = max(column - _LINE_CHARS // 3, 0)
    end = start + _LINE_CHARS
    return f"{'...' if start else ''}{line[start:end]}{'...' if end < len(line) else ''}"
