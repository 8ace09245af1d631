"""list_files and search_files."""

from __future__ import annotations

import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from saage.harness.tools import places
from saage.harness.tools.base import ToolContext, ToolError
from saage.harness.tools.calling import in_thread
from saage.harness.tools.reading import PAGE_CHARS
from saage.harness.tools.text import CHUNK_BYTES, Binary, shown_chunks, visible
from saage.harness.tools.walking import glob_test, walk

if TYPE_CHECKING:
    from regex import Pattern

MOST_ENTRIES = 1000
MOST_MATCHES = 200
SECONDS = 30.0
_LINE_CHARS = 300
_MOST_REPEATS = 100_000
# What can see past a line's end, and so may mean something else, or be slow, in a block of lines.
_CROSSES_LINES = r"\[\^|\[[^\]]*\\s|\\[ADGKWXZpPz]|\(\?(?!:|i\))|[*+?}]\+"


class _Allowance:
    """The time that a walk has left. It has none once nobody waits for it."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + SECONDS
        self.given_up = threading.Event()

    def left(self) -> float:
        left = self._deadline - time.monotonic()
        if left <= 0 or self.given_up.is_set():
            raise TimeoutError
        return left


async def list_files(ctx: ToolContext, path: str = ".", pattern: str | None = None) -> str:
    """List the files under the folder `path` (default: the workspace), at every depth.
    `pattern` is a glob, such as `*.py` or `src/**/test_*.{js,ts}`.
    What .gitignore names is left out, unless `path` is such a folder."""

    def entries(allowance: _Allowance) -> Iterator[str]:
        return (name for name, _ in _tree(ctx, path, pattern, allowance))

    names, note = await _gather(path, entries, MOST_ENTRIES, "entries, the shallowest first")
    return "\n".join(sorted(names) + note) or "No files found."


async def search_files(
    ctx: ToolContext,
    pattern: str,
    path: str = ".",
    glob: str | None = None,
    ignore_case: bool = False,
) -> str:
    """Search text files for lines that match the regular expression `pattern` (Python's syntax).
    Gives `file:line:text`. `path` is a folder or a file (default: the workspace); `glob`, such as
    `*.py`, picks files. What .gitignore names is left out, unless `path` is such a folder."""

    def matches(allowance: _Allowance) -> Iterator[str]:
        compiled, skip = _compile(pattern, ignore_case), not re.search(_CROSSES_LINES, pattern)
        is_named = places.readable(ctx.bench, path).is_file()
        for name, real in _tree(ctx, path, glob, allowance):
            if real is None:
                continue
            try:
                with open(real, "rb") as file:
                    chunks = shown_chunks(file, ctx.effects.recorder.masker)
                    for number, line in _matching_lines(chunks, compiled, allowance, skip):
                        yield f"{name}:{number}:{line}"
            except (Binary, PermissionError, FileNotFoundError) as error:
                if is_named:
                    why = getattr(error, "strerror", "a binary file, not text")
                    raise ToolError(f"{path}: {why}") from None

    lines, note = await _gather(path, matches, MOST_MATCHES, "matches")
    return "\n".join(lines + note) or "No matches."


async def _gather(
    path: str, find: Callable[[_Allowance], Iterable[str]], most: int, what: str
) -> tuple[list[str], list[str]]:
    """The lines that fit, and a note if there may be more."""
    allowance = _Allowance()

    def gather() -> tuple[list[str], list[str]]:
        lines: list[str] = []
        size = 0
        try:
            for line in find(allowance):
                size += len(line) + 1
                if len(lines) == most or size > PAGE_CHARS:
                    return lines, [f"[Cut after {len(lines)} {what}. Narrow the path or pattern.]"]
                lines.append(line)
        except TimeoutError:
            note = "ran out of time; narrow the path or simplify the pattern"
            if not lines:
                raise ToolError(f"it {note}") from None
            return lines, [f"[It {note}.]"]
        return lines, []

    try:
        with places.blamed_on(path):
            return await in_thread(gather)
    finally:
        allowance.given_up.set()


def _tree(
    ctx: ToolContext, path: str, glob: str | None, allowance: _Allowance
) -> Iterator[tuple[str, str | None]]:
    """Each entry's name for the model, and its real path if it is a regular file."""
    workspace, start = ctx.bench.workspace, places.readable(ctx.bench, path)
    name = (start.relative_to(workspace) if start.is_relative_to(workspace) else start).as_posix()
    if not start.is_dir():
        places.regular_file(start, path)
        yield visible(name), str(start)
        return
    prefix, wanted = "" if name == "." else name + "/", glob_test(glob)
    for relative, entry in walk(start, workspace, places.hidden_folder(start)):
        allowance.left()
        if glob and relative.endswith("/"):
            continue
        if wanted(relative) or (prefix and "/" in (glob or "") and wanted(prefix + relative)):
            real = os.fspath(entry) if entry.is_file(follow_symlinks=False) else None
            yield visible(prefix + relative), real


def _compile(pattern: str, ignore_case: bool) -> Pattern[str]:
    import regex  # unlike `re`, it takes a timeout and lets other threads run

    # It unrolls counted repeats as it compiles, where no timeout holds.
    counts = [(mark, int(n)) for mark, n in re.findall(r"(?s)(.)\s*\{\s*(\d{1,20})", pattern)]
    nested = math.prod(max(n, 1) for mark, n in counts if mark == ")")
    if nested * max((n for mark, n in counts if mark != ")"), default=1) > _MOST_REPEATS:
        raise ToolError("the pattern's repeat counts are too large")
    try:
        return regex.compile(pattern, regex.MULTILINE | (regex.IGNORECASE if ignore_case else 0))
    except (regex.error, ValueError, RecursionError, OverflowError) as error:
        raise ToolError(
            f"the pattern is not a valid regular expression: {error}. Put \\ before ( [ * and such."
        ) from None


def _matching_lines(
    chunks: Iterable[str], pattern: Pattern[str], allowance: _Allowance, skip: bool
) -> Iterator[tuple[int, str]]:
    def search(text: str, start: int = 0) -> int | None:
        try:
            found = pattern.search(text, start, concurrent=True, timeout=allowance.left())
        except MemoryError:
            raise ToolError("the pattern needs too much memory; simplify it") from None
        return found.start() if found else None

    number = 1
    for block in _whole_lines(chunks):
        start = 0
        # One search of the block skips to a likely line, far faster than a search of each line.
        while start < len(block) and (at := search(block, start) if skip else start) is not None:
            begin = max(block.rfind("\n", start, at) + 1, start)
            end = block.find("\n", at) if block.endswith("\n") else len(block)
            if begin == len(block):
                break
            number += block.count("\n", start, begin)
            if (column := search(block[begin:end])) is not None:
                yield number, _around(block[begin:end], column)
            number += end < len(block)
            start = end + 1
        number += block.count("\n", start)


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
