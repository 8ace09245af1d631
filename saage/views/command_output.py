"""Reads a command's output once: from the spool while it runs, then from its kept copy."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from saage.errors import Halt
from saage.masking import Masker
from saage.runs.folder import RunFolder
from saage.runs.output import Stream
from saage.shell.launches import raw_files
from saage.shell.output import size_of
from saage.shell.system import Launch

_CHUNK_BYTES = 256 * 1024
_UNFINISHED = re.compile(r"\r\Z|\x1b(?:\[[0-?]*)?\Z")  # half of a line end or of a colour


class Output(NamedTuple):
    """A piece of text that may begin or end in the middle of a line."""

    step: str
    source: str  # command, stdout, stderr, said (by an agent) or result (of a tool)
    text: str


def missing_from(logs: Path) -> str:
    """Stands for long output whose file is not there."""
    if (folder := RunFolder(logs.parent)).is_remote:
        return f"[this output is not on this machine; see it with: saage logs {folder.id}]\n"
    return "[this output is no longer in the run's logs]\n"


def abandoned_streams(launch: Launch, folder: RunFolder) -> list[Stream]:
    """What a command had printed when it was given up."""
    logs = [folder.logs / raw.name for raw in raw_files(launch, folder)]
    sizes = [size_of(str(log)) for log in logs]
    return [Stream("", log.name, n) if n else Stream() for log, n in zip(logs, sizes, strict=True)]


class Tail:
    def __init__(
        self, step: str, launch: Launch, folder: RunFolder, seen: tuple[int, int] = (0, 0)
    ) -> None:
        """`seen` is how many characters of stdout and of stderr to leave out."""
        self.step, self.launch, self._folder = step, launch, folder
        self._cursors = (_Cursor(step, "stdout", seen[0]), _Cursor(step, "stderr", seen[1]))

    @property
    def seen(self) -> tuple[int, int]:
        return self._cursors[0].seen, self._cursors[1].seen

    def has_printed(self) -> bool:
        return any(size_of(str(raw)) for raw in raw_files(self.launch, self._folder))

    def so_far(self, masker: Masker, has_ended: bool) -> Iterator[Output]:
        for cursor, raw in zip(self._cursors, raw_files(self.launch, self._folder), strict=True):
            yield from cursor.from_spool(raw, masker, has_ended)

    def rest(self, kept: Iterable[Stream]) -> Iterator[Output]:
        for cursor, stream in zip(self._cursors, kept, strict=True):
            yield from cursor.from_kept(stream, self._folder.logs)


class _Cursor:
    """The kept copy is the masked spool, so a count of masked bytes is a place in both."""

    def __init__(self, step: str, source: str, seen: int) -> None:
        self._step, self._source, self.seen = step, source, seen
        self._raw_bytes = self._masked_bytes = self._characters = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished = ""

    def from_spool(self, raw: Path, masker: Masker, has_ended: bool) -> Iterator[Output]:
        # A file that is gone has its record in the ledger, which the next read finds.
        with suppress(FileNotFoundError), raw.open("rb") as file:
            held = b""
            if os.fstat(file.fileno()).st_size < self._raw_bytes:  # a requeued job starts afresh
                self._raw_bytes = self._masked_bytes = 0
            for chunk in _chunks(file, self._raw_bytes, os.fstat(file.fileno()).st_size):
                masker.refresh()
                ready, held = masker.split(held + chunk)
                self._raw_bytes = file.tell() - len(held)
                yield self._output(ready)
            if has_ended and held:
                self._raw_bytes += len(held)
                yield self._output(b"".join(masker.chunks([held])))

    def from_kept(self, stream: Stream, logs: Path) -> Iterator[Output]:
        size = stream.size if stream.log else len(stream.text.encode())
        if size > self._masked_bytes:
            try:
                with stream.open(logs) as file:
                    yield from map(self._output, _chunks(file, self._masked_bytes, size))
            except Halt:
                yield Output(self._step, self._source, missing_from(logs))
        if last := self._unfinished + self._decoder.decode(b"", final=True):
            yield self._unseen(last)

    def _output(self, masked: bytes) -> Output:
        self._masked_bytes += len(masked)
        text = self._unfinished + self._decoder.decode(masked)
        half = _UNFINISHED.search(text, max(len(text) - 32, 0))
        self._unfinished = half[0] if half else ""
        return self._unseen(text.removesuffix(self._unfinished))

    def _unseen(self, text: str) -> Output:
        start = self.seen - self._characters
        self._characters += len(text)
        self.seen = max(self.seen, self._characters)
        return Output(self._step, self._source, text[start:])


def _chunks(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    file.seek(start)
    while start < end and (chunk := file.read(min(end - start, _CHUNK_BYTES))):
        start += len(chunk)
        yield chunk
