"""list_files and search_files."""

from __future__ import annotations

import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from saage.harness.tools import allowed_paths
from saage.harness.tools.base import ToolContext, ToolError
from saage.harness.tools.text import CHUNK_BYTES, Binary, shown_chunks, visible
from saage.threads import in_daemon_thread
from saage.workspace.walk import BadGlob, glob_test, walk

if TYPE_CHECKING:
    from regex import Pattern

MOST_ENTRIES = 1000
MOST_MATCHES = 200
SECONDS = 30.0
_LINE_CHARS = 300
_MOST_REPEATS = 100_000
# A block that takes longer than this is searched line by line instead.
_BLOCK_SECONDS, _BLOCK_SECONDS_PER_CHAR = 5e-5, 5e-8
_TEXT_BOUND = r"\\[ABGKRXZz]|\(\*|\(\?(?![:=!<>]|P<|i\))"  # and flags and verbs
_CONTEXT_SENSITIVE = r"\(\?(<?!|>)|[*+?}]\+"  # these can fail because there is more text
_TAKES_NEWLINE = r"[\0-\n]|\[[\^:]|\\[^\WwdbS]"


class _Deadline:
    """The time that a walk has left. It has none once the tool call is cancelled."""

    def __init__(self) -> None:
        self._end = time.monotonic() + SECONDS
        self.cancelled = threading.Event()

    def left(self) -> float:
        left = self._end - time.monotonic()
        if left <= 0 or self.cancelled.is_set():
            raise TimeoutError
        return left


async def list_files(ctx: ToolContext, path: str = ".", pattern: str | None = None) -> str:
    """List the files under the folder `path` (default: the workspace), at every depth.
    `pattern` is a glob, such as `*.py` or `src/**/test_*.{js,ts}`.
    Files in .gitignore are skipped, unless `path` is an ignored folder."""

    def entries(deadline: _Deadline) -> Iterator[str]:
        return (name for name, _ in _tree(ctx, path, pattern, deadline))

    names, note = await _gather(ctx, path, entries, MOST_ENTRIES, "entries, the shallowest first")
    return "\n".join(sorted(names) + note) or "No files found."


async def search_files(
    ctx: ToolContext,
    pattern: str,
    path: str = ".",
    glob: str | None = None,
    ignore_case: bool = False,
    context: Annotated[int, Meta(ge=0, le=50)] = 0,
) -> str:
    """Search text files for lines that match the regular expression `pattern` (Python's syntax).
    Returns `file:line:text`. `path` is a folder or a file (default: the workspace); `glob`, such as
    `*.py`, selects files. Files in .gitignore are skipped, unless `path` is an ignored folder.
    `context` is how many lines to show before and after each match, as `file-line-text`.
    For an installed library, give its folder as `path`."""
    masker = ctx.effects.recorder.masker

    def matches(deadline: _Deadline) -> Iterator[str]:
        search = Search(pattern, ignore_case, deadline.left)
        is_named = allowed_paths.readable_by_tool(ctx, path).is_file()
        for name, real in _tree(ctx, path, glob, deadline):
            if real is None:
                continue
            masker.read(real)
            try:
                with open(real, "rb") as file:
                    found = search.lines(shown_chunks(file, masker))
                    if not context:
                        yield from (f"{name}:{number}:{line}" for number, line in found)
                    elif some := dict(islice(found, MOST_MATCHES + 1)):
                        file.seek(0)
                        yield from _in_context(name, some, shown_chunks(file, masker), context)
            except (Binary, PermissionError, FileNotFoundError) as error:
                if is_named:
                    why = getattr(error, "strerror", "a binary file, not text")
                    raise ToolError(f"{path}: {why}") from None

    lines, note = await _gather(ctx, path, matches, MOST_MATCHES, "matches")
    return "\n".join(lines + note).removeprefix("--\n") or "No matches."


def _in_context(
    name: str, matches: dict[int, str], chunks: Iterable[str], context: int
) -> Iterator[str]:
    """Each match with the lines around it. As in grep, `--` marks a gap and no line comes twice."""
    near = {row for number in matches for row in range(number - context, number + context + 1)}
    lines: dict[int, str] = {}
    first = 1
    for block in filter(None, _whole_lines(chunks)):
        for row, line in _lines(block, 0, first):
            if row in near:
                lines.setdefault(row, f"{name}-{row}-{_around(line, 0)}")
        if (first := first + block.count("\n")) > max(near):
            break
    last = -1
    for number, following in zip(matches, [*matches, math.inf][1:], strict=True):
        rows = range(max(number - context, last + 1, 1), number + context + 1)
        lines[number] = f"{name}:{number}:{matches[number]}"
        shown = [row for row in rows if row in lines and row < following]
        yield "\n".join((["--"] if shown[0] > last + 1 else []) + [lines[row] for row in shown])
        last = shown[-1]


async def _gather(
    ctx: ToolContext, path: str, find: Callable[[_Deadline], Iterable[str]], most: int, what: str
) -> tuple[list[str], list[str]]:
    """The lines that fit, and a note if there may be more."""
    deadline = _Deadline()

    def gather() -> tuple[list[str], list[str]]:
        lines: list[str] = []
        size = 0
        try:
            for line in find(deadline):
                size += len(line) + 1
                if len(lines) == most or size > ctx.page:
                    return lines, [f"[Cut after {len(lines)} {what}. Narrow the path or pattern.]"]
                lines.append(line)
        except MemoryError:
            raise ToolError("the pattern needs too much memory; simplify it") from None
        except TimeoutError:
            note = "ran out of time; narrow the path or simplify the pattern"
            if not lines:
                raise ToolError(f"it {note}") from None
            return lines, [f"[It {note}.]"]
        return lines, []

    try:
        with allowed_paths.reporting_errors(path):
            return await in_daemon_thread(gather)
    finally:
        deadline.cancelled.set()


def _tree(
    ctx: ToolContext, path: str, glob: str | None, deadline: _Deadline
) -> Iterator[tuple[str, str | None]]:
    """Each entry's name for the model, and its real path if it is a regular file."""
    workspace, start = ctx.bench.workspace, allowed_paths.readable_by_tool(ctx, path)
    name = (start.relative_to(workspace) if start.is_relative_to(workspace) else start).as_posix()
    if not start.is_dir():
        allowed_paths.regular_file(start, path)
        yield visible(name), str(start)
        return
    try:
        wanted = glob_test(glob)
    except BadGlob as error:
        raise ToolError(str(error)) from None
    prefix = "" if name == "." else name + "/"
    own = (workspace, *ctx.bench.readable)
    is_library = not any(start.is_relative_to(folder) for folder in own)
    for relative, entry in walk(start, workspace, allowed_paths.hidden_folder(start)):
        deadline.left()
        if (glob and relative.endswith("/")) or (
            is_library and allowed_paths.is_dot_path(relative)
        ):
            continue
        if ctx.bench.access.plan and allowed_paths.is_hidden(ctx.bench, os.fspath(entry)):
            continue
        if wanted(relative) or (prefix and "/" in (glob or "") and wanted(prefix + relative)):
            real = os.fspath(entry) if entry.is_file(follow_symlinks=False) else None
            yield visible(prefix + relative), real


class Search:
    """Finds the lines of a text that match a model's regular expression, in bounded time."""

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

    # It unrolls counted repeats as it compiles, where the timeout does not apply.
    counts = [(mark, int(n)) for mark, n in re.findall(r"(?s)(.)\s*\{\s*(\d{1,20})", pattern)]
    nested = math.prod(max(n, 1) for mark, n in counts if mark == ")")
    if nested * max((n for mark, n in counts if mark != ")"), default=1) > _MOST_REPEATS:
        raise ToolError("the pattern's repeat counts are too large")
    try:
        return regex.compile(pattern, regex.MULTILINE | (regex.IGNORECASE if ignore_case else 0))
    except (regex.error, ValueError, KeyError, RecursionError, OverflowError) as error:
        raise ToolError(
            f"the pattern is not a valid regular expression: {error}. Escape ( [ * with \\."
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
    """Whether the pattern could match a line alone, but miss it in a block of lines."""
    is_sensitive = re.search(_CONTEXT_SENSITIVE, pattern) and re.search(_TAKES_NEWLINE, pattern)
    return bool(is_sensitive or re.search(_TEXT_BOUND, pattern))


def _whole_lines(chunks: Iterable[str]) -> Iterator[str]:
    """Blocks that end in a newline, or have none: a last line, or part of a very long one."""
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
