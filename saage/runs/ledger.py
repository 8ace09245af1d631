"""The ledger file: one writer appends lines, and anyone may read them."""

from __future__ import annotations

import os
import sys
from array import array
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice

import msgspec

from saage.errors import UsageError
from saage.files import sync
from saage.runs.codec import Codec
from saage.runs.folder import RunFolder, sync_folder
from saage.runs.records import FORMAT, Record, RunCreated

_RESERVE_BYTES = 256 * 1024
_sync = os.fdatasync if sys.platform == "linux" else sync


class DamagedLedger(UsageError):
    pass


class LedgerReader:
    """Each pass over it yields the records that are new since the last one."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.codec = Codec(folder.logs)
        self.offset = 0  # the end of the last whole record
        self.line = 0

    def __iter__(self) -> Iterator[Record]:
        with suppress(FileNotFoundError), self.folder.ledger.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return  # torn by a crash, or still being written
                try:
                    record = self.codec.decode(line)
                except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
                    if b"\0" in line and not file.read(1):
                        return  # a power cut leaves unwritten blocks of the last line as zeros
                    raise self.damaged(str(error), self.line + 1) from None
                self.offset += len(line)
                self.line += 1
                if isinstance(record, RunCreated) != (self.line == 1):
                    raise self.damaged("a ledger must start with one 'created' record", self.line)
                if isinstance(record, RunCreated) and record.format > FORMAT:
                    raise DamagedLedger(
                        f"run {self.folder.id} was written by saage {record.version}, "
                        "in a newer format. Upgrade saage to open it."
                    )
                yield record

    def skip_to_end(self) -> None:
        deque(self, maxlen=0)

    def damaged(self, reason: str, line: int) -> DamagedLedger:
        return DamagedLedger(
            f"{self.folder.ledger}:{line}: the ledger is damaged ({reason}). "
            "Nothing was changed; restore the file from a copy, or start a new run."
        )


class LedgerIndex:
    """Reads records by their line. It finds where lines start only as far as it is asked."""

    def __init__(self, folder: RunFolder) -> None:
        self._file, self._codec = folder.ledger, Codec(folder.logs)
        self._ends = array("q", [0])  # by line

    def read(self, lines: Collection[int]) -> Iterator[tuple[int, Record]]:
        with self._file.open("rb") as file:
            file.seek(self._ends[-1])
            for text in islice(file, max(max(lines) + 1 - len(self._ends), 0)):
                self._ends.append(self._ends[-1] + len(text))
            for line in lines:
                file.seek(self._ends[line - 1])
                yield line, self._codec.decode(file.readline())


class LedgerWriter:
    """Only for the process that has locked the run. A line is written completely or not at all."""

    def __init__(self, folder: RunFolder, size: int) -> None:
        self._size = size
        self._synced = -1  # an engine that died may have left lines unsynced
        self._reserve = folder.path / "reserve"
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
        self._file = os.open(folder.ledger, flags, 0o600)
        os.ftruncate(self._file, size)  # drops a torn last line
        if size == 0:
            sync_folder(folder.path)
            sync_folder(folder.path.parent)
        with suppress(OSError):  # the first append reports a disk that is already full
            self._reserve.write_bytes(os.urandom(1024) * (_RESERVE_BYTES // 1024))

    def append(self, line: bytes) -> None:
        try:
            written = os.write(self._file, line)
            while written < len(line):
                written += os.write(self._file, line[written:])
        except OSError:
            os.ftruncate(self._file, self._size)
            raise
        self._size += written

    @property
    def is_synced(self) -> bool:
        return self._synced == self._size

    def sync(self) -> None:
        if not self.is_synced:
            _sync(self._file)
            self._synced = self._size

    def free_reserve(self) -> None:
        """Free the space that was reserved for recording the end of a run on a full disk."""
        with suppress(OSError):
            self._reserve.unlink()

    def close(self) -> None:
        os.close(self._file)
        self.free_reserve()
