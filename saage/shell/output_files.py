"""A command's output on disk: keeping a masked copy, following it, and searching it."""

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
from saage.masking import Masker
from saage.runs.folder import RunFolder, sync_folder
from saage.runs.output import DATA_BYTES, INLINE_BYTES, Stream
from saage.runs.recorder import Recorder
from saage.shell.base import Launch
from saage.shell.launch_state import raw_files

LARGE_BYTES = 1024 * 1024
_READ_BYTES = 256 * 1024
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
    """A masked copy of the first `size` bytes of `raw`, which a background child may extend."""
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
                file.writelines(recorder.masker.chunks(_chunks(source, 0, size, LARGE_BYTES)))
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


def _chunks(file: BinaryIO, start: int, end: int, most: int = _READ_BYTES) -> Iterator[bytes]:
    file.seek(start)
    while start < end and (chunk := file.read(min(end - start, most))):
        start += len(chunk)
        yield chunk


class Cursor:
    """Reads a command's stream once: from the spool while it runs, then from the kept copy.

    The kept copy is the spool with secrets masked, so a count of masked bytes locates both.
    """

    def __init__(self) -> None:
        self._raw_bytes = self._masked_bytes = 0

    def read_spool(self, raw: Path, masker: Masker, has_ended: bool) -> Iterator[bytes]:
        """Until the command ends, trailing bytes that may begin a secret are held back."""
        # The file is removed once the ledger has the result; the caller then reads the kept copy.
        with suppress(FileNotFoundError), raw.open("rb") as file:
            size, held = os.fstat(file.fileno()).st_size, b""
            if size < self._raw_bytes:  # a requeued cluster job starts its output again
                self._raw_bytes = self._masked_bytes = 0
            for chunk in _chunks(file, self._raw_bytes, size):
                masker.refresh()
                ready, held = masker.split(held + chunk)
                self._raw_bytes = file.tell() - len(held)
                yield self._advance(ready)
            if has_ended and held:
                self._raw_bytes += len(held)
                yield self._advance(b"".join(masker.chunks([held])))

    def read_kept(self, stream: Stream, logs: Path) -> Iterator[bytes]:
        """Raises `Halt` if the kept file is gone."""
        size = stream.size if stream.log else len(stream.text.encode())
        if size > self._masked_bytes:
            with stream.open(logs) as file:
                yield from map(self._advance, _chunks(file, self._masked_bytes, size))

    def _advance(self, masked: bytes) -> bytes:
        self._masked_bytes += len(masked)
        return masked


def abandoned_streams(launch: Launch, folder: RunFolder) -> list[Stream]:
    """The kept stdout and stderr of a command that was given up, and so has no result."""
    logs = [folder.logs / raw.name for raw in raw_files(launch, folder)]
    sizes = [size_of(str(log)) for log in logs]
    return [Stream("", log.name, n) if n else Stream() for log, n in zip(logs, sizes, strict=True)]


def missing_output(logs: Path) -> str:
    """What to show in place of kept output whose file is gone."""
    if (folder := RunFolder(logs.parent)).is_remote:
        return f"[this output is not on this machine; see it with: saage logs {folder.id}]\n"
    return "[this output is no longer in the run's logs]\n"


def last_match(
    stream: Stream, logs: Path, pattern: re.Pattern[str], accept: Accept = bool
) -> re.Match[str] | None:
    """The last match of `finditer` over the whole text; its offsets may be relative to a window.

    Output over `DATA_BYTES` is read in windows, so there that holds for patterns that span up to
    `_LONGEST_MATCH` characters and look `_CONTEXT` beyond them.
    """
    if stream.log is None:
        return _last(pattern, accept, _decoder().decode(stream.text.encode(), True), 0)
    with stream.open(logs) as file:
        if stream.size <= DATA_BYTES:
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
    # A pattern such as "[^"]*" pairs the quotes differently if it starts one quote later.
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
        # More text cannot change a match that starts before here and ends clear of the edge.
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
