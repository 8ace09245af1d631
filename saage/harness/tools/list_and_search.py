"""list_files and search_files."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from saage.harness.tools import allowed_paths
from saage.harness.tools.base import ToolContext, ToolError
from saage.harness.tools.grep import Search
from saage.harness.tools.read import PAGE_CHARS
from saage.harness.tools.text import Binary, shown_chunks, visible
from saage.threads import in_daemon_thread
from saage.workspace.walk import BadGlob, glob_test, walk

MOST_ENTRIES = 1000
MOST_MATCHES = 200
SECONDS = 30.0


class _Deadline:
    """The time that a walk has left. It has none once the tool call is cancelled."""

    def __init__(self) -> None:
        self._end = time.monotonic() + SECONDS
        self.given_up = threading.Event()

    def left(self) -> float:
        left = self._end - time.monotonic()
        if left <= 0 or self.given_up.is_set():
            raise TimeoutError
        return left


async def list_files(ctx: ToolContext, path: str = ".", pattern: str | None = None) -> str:
    """List the files under the folder `path` (default: the workspace), at every depth.
    `pattern` is a glob, such as `*.py` or `src/**/test_*.{js,ts}`.
    What .gitignore names is left out, unless `path` is such a folder."""

    def entries(deadline: _Deadline) -> Iterator[str]:
        return (name for name, _ in _tree(ctx, path, pattern, deadline))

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

    def matches(deadline: _Deadline) -> Iterator[str]:
        search = Search(pattern, ignore_case, deadline.left)
        is_named = allowed_paths.readable(ctx.bench, path).is_file()
        for name, real in _tree(ctx, path, glob, deadline):
            if real is None:
                continue
            ctx.effects.recorder.masker.read(real)
            try:
                with open(real, "rb") as file:
                    chunks = shown_chunks(file, ctx.effects.recorder.masker)
                    for number, line in search.lines(chunks):
                        yield f"{name}:{number}:{line}"
            except (Binary, PermissionError, FileNotFoundError) as error:
                if is_named:
                    why = getattr(error, "strerror", "a binary file, not text")
                    raise ToolError(f"{path}: {why}") from None

    lines, note = await _gather(path, matches, MOST_MATCHES, "matches")
    return "\n".join(lines + note) or "No matches."


async def _gather(
    path: str, find: Callable[[_Deadline], Iterable[str]], most: int, what: str
) -> tuple[list[str], list[str]]:
    """The lines that fit, and a note if there may be more."""
    deadline = _Deadline()

    def gather() -> tuple[list[str], list[str]]:
        lines: list[str] = []
        size = 0
        try:
            for line in find(deadline):
                size += len(line) + 1
                if len(lines) == most or size > PAGE_CHARS:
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
        with allowed_paths.blamed_on(path):
            return await in_daemon_thread(gather)
    finally:
        deadline.given_up.set()


def _tree(
    ctx: ToolContext, path: str, glob: str | None, deadline: _Deadline
) -> Iterator[tuple[str, str | None]]:
    """Each entry's name for the model, and its real path if it is a regular file."""
    workspace, start = ctx.bench.workspace, allowed_paths.readable(ctx.bench, path)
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
    for relative, entry in walk(start, workspace, allowed_paths.hidden_folder(start)):
        deadline.left()
        if glob and relative.endswith("/"):
            continue
        if wanted(relative) or (prefix and "/" in (glob or "") and wanted(prefix + relative)):
            real = os.fspath(entry) if entry.is_file(follow_symlinks=False) else None
            yield visible(prefix + relative), real
