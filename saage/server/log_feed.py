"""A run's log in batches. Its latest stretch is read once, however many are following it."""

from __future__ import annotations

import asyncio
import base64
import time
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from anyio import to_thread
from msgspec import Struct

from saage.errors import UsageError
from saage.runs.folder import RunFolder
from saage.runs.narration import Line, printable
from saage.server.run_list import Listing
from saage.views.log import Bookmark, RunLog

_BATCH_CHARS, _KEPT_CHARS = 32 * 1024, 512 * 1024
_KEPT_LINES = 2000  # of the ledger, when the log is first opened
_ENTRY_CHARS = 60  # what an entry takes besides its text
_FRESH_SECONDS = 0.04


class Entry(Struct, omit_defaults=True):
    source: str  # saage, command, stdout, stderr, said or result
    text: str  # with its own line ends: output may stop in the middle of a line
    step: str = ""
    tone: str = "plain"


class Batch(NamedTuple):
    id: str  # of the place after it
    entries: list[Entry]
    size: int


def id_of(bookmark: Bookmark) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(bookmark)).decode().rstrip("=")


def bookmark_of(id_: str) -> Bookmark:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(f"{id_}=="), type=Bookmark)
    except (ValueError, RecursionError):
        raise UsageError("that is not the id of an event of this stream") from None


def batches(log: RunLog) -> Iterator[Batch]:
    """What is new. The last batch may be empty."""
    entries: list[Entry] = []
    size = 0
    for one in log.read():
        if isinstance(one, Line):
            entries.append(Entry("saage", printable(one.text) + "\n", one.step or "", one.tone))
        elif one.text:
            entries.append(Entry(one.source, printable(one.text), one.step))
        size += len(one.text) + _ENTRY_CHARS
        if size >= _BATCH_CHARS:
            yield Batch(id_of(log.bookmark()), entries, size)
            entries, size = [], 0
    yield Batch(id_of(log.bookmark()), entries, size)


class Stretch(NamedTuple):
    """The latest batches. The first is only there for its id, which is where they begin."""

    batches: tuple[Batch, ...] = ()
    is_over: bool = False

    def after(self, id_: str) -> tuple[Batch, ...] | None:
        """None if that place is not in this stretch."""
        places = range(len(self.batches) - 1, -1, -1)
        return next((self.batches[at + 1 :] for at in places if self.batches[at].id == id_), None)

    def begins_after(self, id_: str) -> bool:
        return bookmark_of(self.batches[0].id).is_past(bookmark_of(id_))


class LogFeed:
    def __init__(self, listing: Listing, run_id: str) -> None:
        self._listing, self._run_id = listing, run_id
        self._log: RunLog | None = None
        self._stretch = Stretch()
        self._lock = asyncio.Lock()
        self._read_at = 0.0
        self.lines = 0

    async def latest(self) -> Stretch:
        async with self._lock:
            if self._listing.is_handed_over(self._run_id) and self._stretch.batches:
                return self._stretch._replace(is_over=False)
            # That it is over must never be old news: the run may just have been resumed.
            if self._stretch.is_over or time.monotonic() - self._read_at > _FRESH_SECONDS:
                await to_thread.run_sync(self._catch_up)
                self._read_at = time.monotonic()
            return self._stretch

    def printed_by(self, step: str) -> str:
        """What a step's commands have printed lately."""
        entries = (entry for batch in self._stretch.batches for entry in batch.entries)
        return "".join(e.text for e in entries if e.step == step and e.source.startswith("std"))

    def _catch_up(self) -> None:
        log, self._log = self._log, None  # so that it starts afresh after an error
        kept = list(self._stretch.batches)
        if log is None:
            folder = self._listing.folder(self._run_id)
            start = Bookmark(max(_count_lines(folder) - _KEPT_LINES, 0))
            log, kept = RunLog(folder, after=start), [Batch(id_of(start), [], 0)]
        size = sum(batch.size for batch in kept[1:])
        for batch in batches(log):
            if batch.entries or batch.id != kept[-1].id:
                kept.append(batch._replace(size=batch.size + len(batch.id)))
                size += kept[-1].size
            while size > _KEPT_CHARS and len(kept) > 2:
                del kept[0]
                size -= kept[0].size
        self._log, self.lines = log, log.bookmark().line
        self._stretch = Stretch(tuple(kept), log.is_over)


def _count_lines(folder: RunFolder) -> int:
    with folder.ledger.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(1 << 20), b""))
