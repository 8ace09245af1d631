"""The read_file tool."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

from saage.harness.tools import allowed_paths, images
from saage.harness.tools.base import Output, ToolContext, ToolError
from saage.harness.tools.text import CHUNK_BYTES, Binary, numbered, shown_chunks
from saage.threads import in_daemon_thread


async def read_file(
    ctx: ToolContext,
    path: str,
    offset: Annotated[int, Meta(ge=0)] = 1,
    limit: Annotated[int, Meta(ge=1)] | None = None,
    column: Annotated[int, Meta(ge=0)] = 1,
) -> str | Output:
    """Read a text file, or look at an image (PNG, JPEG, GIF or WebP). `path` is relative to the
    workspace; an installed library's file can be read by its full path.
    Each line starts with its number and a tab, which are not part of the file.
    A long file comes a page at a time, with a last line that says how to continue.
    `offset` is the first line to read, counted from 1; `limit` is the most lines to read.
    `column` is where to begin in the first line, for one that is longer than a page."""
    masker, first, column = ctx.effects.recorder.masker, max(offset, 1), max(column, 1)
    with allowed_paths.reporting_errors(path):
        real = allowed_paths.readable_by_tool(ctx, path)
        size = allowed_paths.regular_file(real, path).st_size
        with real.open("rb") as file:
            is_image = images.is_image(file.read(12))

        def read() -> str | Output:
            masker.read(str(real))
            with real.open("rb") as file:
                if is_image:
                    return images.shown(file, path)
                rest = _from_place(shown_chunks(file, masker), first, column, ctx.page)
            return _page(rest, first, column, limit, ctx.page)

        try:
            return await in_daemon_thread(read) if is_image or size >= CHUNK_BYTES else read()
        except Binary:
            raise ToolError(f"{path} is a binary file of {size:,} bytes, not text") from None


def _page(rest: str, first: int, column: int, limit: int | None, room: int) -> str:
    if not rest:
        return "[The file is empty.]"
    lines = re.findall(r".*\n|.+", rest[: room + 1])
    page: list[str] = []
    left = room
    for line in numbered(lines[:limit], first):
        if (left := left - len(line)) < 0:
            break
        page.append(line)
    if not page:
        part = lines[0][: max(room - 20, 1)]  # leaves room for the line number
        note = f"[Line {first} is cut: continue with offset={first}, column={column + len(part)}.]"
        return f"{first}\t{part}\n{note}"
    if len(page) == len(lines):
        return "".join(page)
    after = first + len(page)
    return (
        f"{''.join(page)}[Lines {first}-{after - 1}. There is more: continue with offset={after}.]"
    )


def _from_place(chunks: Iterable[str], first: int, column: int, room: int) -> str:
    """The text from that line and column on, up to a little more than a page."""
    rest, to_skip, columns, unfinished = "", first - 1, column - 1, False
    for chunk in filter(None, chunks):
        unfinished = not chunk.endswith("\n")
        lines = chunk.count("\n") if to_skip else 0
        if lines >= to_skip:
            text = chunk.split("\n", to_skip)[-1]
            if "\n" in text[:columns]:
                raise ToolError(f"column {column} is past the end of line {first}")
            rest, columns = rest + text[columns:], max(columns - len(text), 0)
        to_skip = max(to_skip - lines, 0)
        if len(rest) > room:
            break
    if not rest and (first > 1 or column > 1):
        place = f"offset {first}" + (f", column {column}" if column > 1 else "")
        total = first - 1 - to_skip + unfinished
        raise ToolError(f"{place} is past the end: the file has {total:,} lines")
    return rest
