"""read_file."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from saage.harness.tools import allowed_paths
from saage.harness.tools.base import RESULT_CHARS, ToolContext, ToolError
from saage.harness.tools.text import CHUNK_BYTES, Binary, shown_chunks
from saage.masking import Masker
from saage.threads import in_daemon_thread

PAGE_CHARS = RESULT_CHARS - 500  # leaves room for the note, so that the loop never cuts a page


async def read_file(
    ctx: ToolContext,
    path: str,
    offset: Annotated[int, Meta(ge=0)] = 1,
    limit: Annotated[int, Meta(ge=1)] | None = None,
) -> str:
    """Read a text file. `path` is relative to the workspace.
    A long file comes a page at a time, with a last line that says how to go on.
    `offset` is the first line to read, counted from 1; `limit` is the most lines to read."""
    with allowed_paths.blamed_on(path):
        real = allowed_paths.readable(ctx.bench, path)
        size = allowed_paths.regular_file(real, path).st_size

        def read() -> str:
            ctx.effects.recorder.masker.read(str(real))
            return _read(real, ctx.effects.recorder.masker, max(offset, 1), limit)

        try:
            return read() if size < CHUNK_BYTES else await in_daemon_thread(read)
        except Binary:
            raise ToolError(f"{path} is a binary file of {size:,} bytes, not text") from None


def _read(real: Path, masker: Masker, first: int, limit: int | None) -> str:
    with real.open("rb") as file:
        rest = _from_line(shown_chunks(file, masker), first)
    if not rest:
        return "[The file is empty.]"
    page = rest if len(rest) <= PAGE_CHARS else rest[: rest.rfind("\n", 0, PAGE_CHARS) + 1]
    if not page:
        return (
            f"{rest[:PAGE_CHARS]}\n[Line {first} is cut after {PAGE_CHARS:,} characters; a command"
            f" can show the rest of it. Any next line is at offset={first + 1}.]"
        )
    if limit is not None and limit <= page.count("\n"):
        page = page.removesuffix(page.split("\n", limit)[-1])
    if len(page) == len(rest):
        return page
    after = first + page.count("\n")
    return f"{page}[Lines {first}-{after - 1}. There is more: go on with offset={after}.]"


def _from_line(chunks: Iterable[str], first: int) -> str:
    """The text from that line on, up to a little more than a page."""
    rest, to_skip, unfinished = "", first - 1, False
    for chunk in filter(None, chunks):
        unfinished = not chunk.endswith("\n")
        lines = chunk.count("\n") if to_skip else 0
        if lines >= to_skip:
            rest += chunk.split("\n", to_skip)[-1]
        to_skip = max(to_skip - lines, 0)
        if len(rest) > PAGE_CHARS:
            break
    if first > 1 and not rest:
        total = first - 1 - to_skip + unfinished
        raise ToolError(f"offset {first} is past the end: the file has {total:,} lines")
    return rest
