"""Reads a command's output once: from the spool while it runs, then from its kept copy."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from saage.masking import Masker
from saage.runs.folder import RunFolder
from saage.runs.output import Stream
from saage.shell.launches import raw_files
from saage.shell.output import size_of
from saage.shell.system import Launch

_CHUNK_BYTES = 256 * 1024


class Cursor:
    """A place in one stream of a command. Each read gives the bytes after it, and moves it on.

    The kept copy is the spool with secrets masked, so a count of masked bytes is a place in both.
    """

    def __init__(self) -> None:
        self._raw_bytes = self._masked_bytes = 0

    def read_spool(self, raw: Path, masker: Masker, has_ended: bool) -> Iterator[bytes]:
        """Until the command has ended, an end that may be the start of a secret is held back."""
        # The file is removed once the ledger has the result, and the caller will find that.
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


def _chunks(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    file.seek(start)
    while start < end and (chunk := file.read(min(end - start, _CHUNK_BYTES))):
        start += len(chunk)
        yield chunk
