"""write_file, append_file, edit_file and delete_file."""

from __future__ import annotations

import difflib
import io
import os
import re
import shlex
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import cache, partial
from pathlib import Path

from saage.harness.policy import is_guarded
from saage.harness.tools import allowed_paths
from saage.harness.tools.base import ToolContext, ToolError
from saage.harness.tools.crash_safe_write import (
    HEAD_BYTES,
    Change,
    append_in_place,
    can_append_in_place,
    has_begun,
    remove,
    replace,
)
from saage.harness.tools.text import (
    SAMPLE_BYTES,
    Binary,
    Document,
    is_utf8,
    masked,
    numbered,
    surely_ascii,
    unix,
    visible,
)
from saage.masking import MASK
from saage.threads import to_its_end

_SHOWN_LINES = 30
_LINE_CHARS = 300
_COMPARED_LINES = 5000  # for similarity, which is slow
_AROUND = 3  # lines shown on each side of an edit
_LINE_NUMBER = re.compile(r"(?m)^ *\d+\t")


async def write_file(ctx: ToolContext, path: str, content: str) -> str:
    """Create a file, and any folders that it needs, or replace all of an existing file.
    To change part of a file, use edit_file."""

    def plan(old: bytes | None) -> Change:
        try:
            document = Document.of(old or b"")
        except Binary:
            raise ToolError(
                f"{path} is a binary file, not text. To replace it, use delete_file first."
            ) from None
        if old:
            _check_encoding(document, target, path, content)
        _check_secrets(ctx, document, content)
        text = document.adapt(content, document.text)
        data = document.bom + document.encode(text.removeprefix("\ufeff") if document.bom else text)
        return Change(data, f"Wrote {path} ({len(data):,} bytes).")

    async with _text_file(ctx, path) as target:
        return await replace(ctx.effects, target, path, plan)


async def append_file(ctx: ToolContext, path: str, content: str) -> str:
    """Add `content` to the end of a file, creating the file if needed. No newline is added."""

    def encoded(old: bytes, size: int | None = None) -> bytes:
        document = Document.of(old[:SAMPLE_BYTES])
        if old:
            _check_encoding(document, target, path, content, size)
        _check_secrets(ctx, document, content)
        return document.encode(document.adapt(content))

    def result(size: int) -> str:
        return f"Appended {size:,} bytes to {path}."

    def plan(old: bytes | None) -> Change:
        data = encoded(old or b"")
        return Change(data, result(len(data)), append=True)

    async with _text_file(ctx, path) as target:
        if not has_begun(ctx.effects, target) and can_append_in_place(ctx.effects, target):
            return result(append_in_place(ctx.effects, target, encoded))
        return await replace(ctx.effects, target, path, plan)


async def edit_file(
    ctx: ToolContext, path: str, old: str, new: str, replace_all: bool = False
) -> str:
    """Replace the text `old` with `new`. `old` must appear in the file exactly once, with the same
    indentation. Include nearby lines to make it unique, or set `replace_all` to change every match.
    Leave out the number and tab that read_file puts before each line. Line endings need not match.
    """
    masker = ctx.effects.recorder.masker
    if not old:
        raise ToolError("`old` is empty; use append_file or write_file to add text")

    def plan(data: bytes | None) -> Change:
        if data is None:
            raise allowed_paths.missing(allowed_paths.readable(ctx.bench, path), path)
        if len(data) >= HEAD_BYTES:
            raise ToolError(f"{path} is too large to edit ({HEAD_BYTES >> 20} MiB at most)")
        document = Document.of(data)
        is_known = bool(document.bom) or is_utf8(io.BytesIO(data), len(data))
        if not is_known and not (old + new).isascii():
            raise _only_ascii(path, "`old` and `new`")
        _check_secrets(ctx, document, f"{old}\n{new}")
        text, shown = document.text, masked(document.text, masker)
        spans = _locate(old, text, shown, path, is_known, replace_all)
        adapted, parts, done = cache(partial(document.adapt, new)), [], 0
        for start, end in spans:
            parts += [text[done:start], adapted(text[start:end])]
            done = end
        edited = "".join(parts) + text[done:]
        if edited == text:
            return Change(data, f"{path} is unchanged.")
        after = masked(edited, masker)
        if replace_all and _secrets_in(edited, after) < _secrets_in(text, shown):
            raise ToolError("that would also change a secret in the file; make `old` longer")
        line = masked(parts[0], masker).count("\n") + 1
        where = f"line {line}"
        if len(spans) > 1:
            where = f"{len(spans):,} places (lines {_lines_of(unix(old), shown)}). The first"
        excerpt = _excerpt(after, line, line + new.removesuffix("\n").count("\n"))
        result = f"Edited {path} at {where}:\n{excerpt}"
        return Change(document.bom + document.encode(edited), result)

    async with _text_file(ctx, path) as target:
        return await replace(ctx.effects, target, path, plan)


async def delete_file(ctx: ToolContext, path: str) -> str:
    """Delete a file, a link (not its target) or an empty folder."""
    with allowed_paths.reporting_errors(path):
        entry = allowed_paths.writable(ctx.bench, path, follow=False)
        if entry == ctx.bench.workspace:
            raise ToolError("the workspace itself cannot be deleted")
        async with _snapshotted(ctx, entry):
            if not has_begun(ctx.effects, entry):
                await _check_deletion(ctx, entry, path)
            return remove(ctx.effects, entry, path)


async def _check_deletion(ctx: ToolContext, entry: Path, path: str) -> None:
    """Refuse it as `rm` would be refused, unless the snapshot before this call has the file."""
    bench, command = ctx.bench, shlex.join(["rm", os.path.normpath(path)])
    name = entry.relative_to(bench.workspace).as_posix()
    held = bench.tracker and bench.tracker.snapshots.files.get(name)
    if not (held and held.digest) and is_guarded(command, bench.policy):
        from saage.harness.policy.losses import lost_file

        if reason := await to_its_end(lost_file, entry, ctx.effects.recorder.folder):
            raise ToolError(f"refused: `{command}` {reason}")


def _snapshotted(ctx: ToolContext, file: Path) -> AbstractAsyncContextManager[object]:
    if ctx.bench.tracker is None:
        return nullcontext()
    return ctx.bench.tracker.changing(
        ctx.effects, [file.relative_to(ctx.bench.workspace).as_posix()]
    )


@asynccontextmanager
async def _text_file(ctx: ToolContext, path: str) -> AsyncIterator[Path]:
    with allowed_paths.reporting_errors(path):
        target = allowed_paths.writable(ctx.bench, path)
        if path.endswith("/") or target == ctx.bench.workspace:
            raise ToolError(f"'{path}' is a folder; name a file")
        try:
            async with _snapshotted(ctx, target):
                yield target
        except Binary:
            raise ToolError(f"{path} is a binary file, not text") from None


def _check_encoding(
    document: Document, target: Path, path: str, content: str, size: int | None = None
) -> None:
    """All of the file is read, since one byte anywhere shows that it is not UTF-8."""
    if not document.bom and not content.isascii():
        with target.open("rb") as file:
            if not is_utf8(file, size or target.stat().st_size):
                raise _only_ascii(path, "`content`")


def _only_ascii(path: str, what: str) -> ToolError:
    return ToolError(
        f"{path} is not UTF-8 and its encoding is unknown, so {what} must be ASCII. Nothing was"
        " changed. For other text, use a command that knows the file's encoding."
    )


def _check_secrets(ctx: ToolContext, document: Document, given: str) -> None:
    if marks := set(MASK.findall(given)):
        shown = masked(document.text, ctx.effects.recorder.masker)
        for mark in sorted(marks):
            if shown.count(mark) > document.text.count(mark):
                raise ToolError(
                    f"{mark} is a placeholder for a secret in this file, and writing it would"
                    " destroy the secret. Use edit_file on the text around it, and leave it out."
                )


def _secrets_in(text: str, shown: str) -> int:
    return len(MASK.findall(shown)) - len(MASK.findall(text))


def _excerpt(shown: str, first: int, last: int) -> str:
    """Those lines and their neighbours, without the middle of a long stretch."""
    start = max(first - _AROUND, 1)
    lines = shown.removesuffix("\n").split("\n", last + _AROUND)[start - 1 : last + _AROUND]
    cut = (line[:_LINE_CHARS] + "..." if len(line) > _LINE_CHARS else line for line in lines)
    rows, edge = list(numbered(cut, start)), 2 * _AROUND
    return "\n".join(rows if len(rows) <= 3 * edge else [*rows[:edge], "...", *rows[-edge:]])


def _locate(
    old: str, text: str, shown: str, path: str, is_known: bool, replace_all: bool
) -> list[tuple[int, int]]:
    """The spans of `old` in `text`. Errors quote only `shown`, in which secrets are masked.

    `is_known` says whether the file's encoding is known.
    """
    old, plain = unix(old), visible(unix(text))
    first = shown.find(old)
    if first < 0 or old not in plain:
        if (bare := _LINE_NUMBER.sub("", old)) != old and bare in shown:
            raise ToolError(
                f"`old` has read_file's line numbers, which are not in {path}. Leave out the"
                " number and the tab at the start of each line, in `new` too."
            )
        raise ToolError(f"`old` is not in {path}. {_nearest(old, shown)}")
    if not is_known and old not in (plain := surely_ascii(plain)):
        raise ToolError(
            f"{path} is not UTF-8, and `old` may be part of a character of several bytes there"
            f" (line {_lines_of(old, shown)}). Start `old` further from the text that is not"
            " ASCII, or use a command that knows the file's encoding."
        )
    starts = [found.start() for found in re.finditer(re.escape(old), plain)]
    if not replace_all and plain.find(old, starts[0] + 1) >= 0:
        raise ToolError(
            f"`old` appears in {path} more than once (lines {_lines_of(old, shown)})."
            " Include nearby lines to make it unique, or set `replace_all`."
        )
    # Where `plain` has a newline that follows a CR in `text`.
    crs = [found.start() - n for n, found in enumerate(re.finditer("\r\n", text))]

    def offset(index: int) -> int:
        return index + bisect_left(crs, index)

    return [(offset(start), offset(start + len(old))) for start in starts]


def _lines_of(old: str, shown: str) -> str:
    lines: list[int] = []
    at = -1
    while len(lines) < 10 and (at := shown.find(old, at + 1)) >= 0:
        lines.append(shown.count("\n", 0, at) + 1)
    return ", ".join(map(str, dict.fromkeys(lines))) + (", ..." if at >= 0 else "")


def _nearest(old: str, shown: str) -> str:
    lines, wanted = shown.split("\n"), old.strip("\n").split("\n")[:_SHOWN_LINES]
    squeezed, sought = list(map(_squeeze, lines)), list(map(_squeeze, wanted))
    start = _most_lines_shared(sought, squeezed)
    if start is None:
        start = _most_alike(sought, squeezed)
    if start is None:
        return "Nothing similar is there; read the file again."
    near = lines[start : start + len(wanted)]
    only_spaces = squeezed[start : start + len(wanted)] == sought and near != wanted
    hint = ", which differs in whitespace" if only_spaces else ""
    excerpt = "\n".join(line[:_LINE_CHARS] for line in near)
    return f"The nearest text is at line {start + 1}{hint}:\n{excerpt}"


def _squeeze(line: str) -> str:
    return "".join(line[:_LINE_CHARS].split())


def _most_lines_shared(sought: list[str], lines: list[str]) -> int | None:
    """The likeliest start: each shared line votes for one, weighted by its length."""
    places = defaultdict(list)
    for index, line in enumerate(sought):
        places[line].append(index)
    votes: Counter[int] = Counter()
    for row, line in enumerate(lines):
        for index in places.get(line, ()) if line else ():
            votes[max(row - index, 0)] += len(line)
    return votes.most_common(1)[0][0] if votes else None


def _most_alike(sought: list[str], lines: list[str]) -> int | None:
    longest = max(sought, key=len)
    holding = [line for line in lines if longest and longest in line]
    alike = holding or difflib.get_close_matches(longest, lines[:_COMPARED_LINES], n=1)
    return max(lines.index(alike[0]) - sought.index(longest), 0) if alike and longest else None
