"""A command's output on disk: making its masked copy, and searching it in bounded memory."""

from __future__ import annotations

import codecs
import io
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from saage.errors import StepError
from saage.files import sync
from saage.runs.folder import sync_folder
from saage.runs.output import INLINE_BYTES, Stream
from saage.runs.recorder import Recorder

LARGE_BYTES = 1024 * 1024
_EMPTY = Stream()


_WINDOW = 4 * 1024 * 1024
_LONGEST_MATCH = 1024 * 1024
_CONTEXT = 4096


Accept = Callable[[re.Match[str]], object]


def size_of(raw: str) -> int:
    try:
        return os.stat(raw).st_size
    except FileNotFoundError:
        return 0


def keep(recorder: Recorder, raw: str, size: int, in_logs: bool) -> Stream:
    """The first `size` bytes of the file `raw`; a background child may go on writing to it."""
    if size == 0:
        return _EMPTY
    recorder.masker.refresh()
    if size <= INLINE_BYTES and not in_logs:
        with open(raw, "rb", buffering=0) as file, suppress(UnicodeDecodeError):
            return Stream(recorder.masker.text(file.read(size).decode()))
    return _keep_in_logs(recorder, raw, size)


def _keep_in_logs(recorder: Recorder, raw: str, size: int) -> Stream:
    log = recorder.logs / os.path.basename(raw)
    log.unlink(missing_ok=True)  # an earlier engine's attempt, which may be a link to `raw`
    try:
        is_linked = size > LARGE_BYTES and not recorder.masker and _link(raw, str(log))
        with open(raw, "rb") as source, log.open("ab") as file:
            if not is_linked:
                file.writelines(recorder.masker.chunks(_chunks(source, size)))
                file.flush()
                size = file.tell()
            sync(file.fileno())
        sync_folder(recorder.logs)
    except OSError:
        log.unlink(missing_ok=True)
        raise
    return Stream(log=log.name, size=size)


def _link(source: str, target: str) -> bool:
    try:
        os.link(source, target)
    except OSError:  # not every file system has links
        return False
    return True


def _chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    while chunk := file.read(min(size, LARGE_BYTES)):
        size -= len(chunk)
        yield chunk


def last_match(
    stream: Stream, logs: Path, pattern: re.Pattern[str], accept: Accept = bool
) -> re.Match[str] | None:
    """The last match of `finditer` over the whole text; its positions are within a part of it.

    In output past `_WINDOW` bytes, that holds for patterns that span up to `_LONGEST_MATCH`
    characters and look `_CONTEXT` beyond them.
    """
    if stream.log is None:
        return _last(pattern, accept, _decoder().decode(stream.text.encode(), True), 0)
    with stream.open(logs) as file:
        if stream.size <= _WINDOW:
            return _last(pattern, accept, _decoder().decode(file.read(stream.size), True), 0)
        file.seek(stream.size - _WINDOW)
        found = _in_tail(pattern, accept, _decoder().decode(file.read(_WINDOW), True))
        file.seek(0)
        return found or _from_the_start(pattern, accept, file, stream.size)


def _decoder() -> io.IncrementalNewlineDecoder:
    """CRLF and a progress bar's lone CR end a line too, so that `^` and `$` find them."""
    return io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")("replace"), True)


def _last(pattern: re.Pattern[str], accept: Accept, text: str, start: int) -> re.Match[str] | None:
    found = deque(filter(accept, pattern.finditer(text, start)), maxlen=1)
    return found[0] if found else None


def _in_tail(pattern: re.Pattern[str], accept: Accept, tail: str) -> re.Match[str] | None:
    """The last match, if what came before `tail` cannot have changed it."""
    first = pattern.search(tail, _CONTEXT)
    last = first and _last(pattern, accept, tail, first.start())
    if not first or not last or last.start() < _CONTEXT + _LONGEST_MATCH:
        return None
    # A pattern such as "[^"]*" pairs its marks up otherwise when it starts one mark later.
    shifted = _last(pattern, accept, tail, first.start() + 1)
    return last if shifted is None or shifted.end() == last.end() else None


def _from_the_start(
    pattern: re.Pattern[str], accept: Accept, file: BinaryIO, size: int
) -> re.Match[str] | None:
    decoder = _decoder()
    last, text, start = None, "", 0
    while True:
        chunk = file.read(min(size, _WINDOW // 2))
        size -= len(chunk)
        text += decoder.decode(chunk, final=not chunk)
        if not chunk:
            return _last(pattern, accept, text, start) or last
        # What starts before here, and stops short of the edge, would not change with more text.
        decided = max(start, len(text) - _LONGEST_MATCH - _CONTEXT)
        for found in pattern.finditer(text, start):
            if found.start() >= decided or found.end() > len(text) - _CONTEXT:
                decided = min(decided, found.start())
                break
            last, start = found if accept(found) else last, found.end()
        start = max(start, decided)
        if len(text) - start > _WINDOW:
            raise StepError(
                "no_match",
                f"the pattern {pattern.pattern!r} matches over {_WINDOW:,} characters at a "
                "stretch, which is too much to capture; make it narrower",
            )
        dropped = max(start - _CONTEXT, 0)
        text, start = text[dropped:], start - dropped
