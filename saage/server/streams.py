"""A run's log and ledger as Server-Sent Events. A client can resume from any event's id."""

from __future__ import annotations

import asyncio
import base64
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from anyio import CapacityLimiter, to_thread
from msgspec import Struct
from sse_starlette import EventSourceResponse, ServerSentEvent

from saage.errors import UsageError
from saage.runs.folder import RunFolder
from saage.runs.narration import Line
from saage.server.run_list import RunList
from saage.values import on_screen, printable, redrawn
from saage.views.log import Bookmark, Output, RunLog

_BATCH_CHARS, _KEPT_CHARS = 32 * 1024, 512 * 1024
_KEPT_LINES = 2000  # of the ledger, when the log is first opened
_KEPT_REDRAWS = 50  # so that a reader who is a little behind still finds its place
_ENTRY_CHARS = 60  # what an entry takes besides its text
_FRESH_SECONDS = 0.04

_POLL_SECONDS = 0.08
_LIVENESS_SECONDS = 1.0
_BLOCK_BYTES = 128 * 1024
_LEFT_OUT = "[earlier lines are left out]\n"


class LogEntry(Struct, omit_defaults=True):
    source: str  # saage, command, stdout, stderr, said or result
    text: str  # with its own line ends: output may stop in the middle of a line
    step: str = ""
    tone: str = "plain"
    redraws: bool = False  # it replaces the unfinished line of this step and source


class Batch(NamedTuple):
    id: str  # the bookmark after it
    entries: list[LogEntry]
    size: int


def _id_of(bookmark: Bookmark) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(bookmark)).decode().rstrip("=")


def _bookmark_of(id_: str) -> Bookmark:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(f"{id_}=="), type=Bookmark)
    except (ValueError, RecursionError):
        raise UsageError("that is not the id of an event of this stream") from None


def batches(log: RunLog) -> Iterator[Batch]:
    """The log's new entries. The last batch may be empty."""
    entries: list[LogEntry] = []
    size = 0
    for one in log.read():
        entry = _entry(one)
        if not (entry.text or entry.redraws):
            continue
        entries.append(entry)
        size += len(entry.text) + _ENTRY_CHARS
        if size >= _BATCH_CHARS:
            yield Batch(_id_of(log.bookmark()), entries, size)
            entries, size = [], 0
    yield Batch(_id_of(log.bookmark()), entries, size)


def _entry(one: Line | Output) -> LogEntry:
    if isinstance(one, Line):
        return LogEntry("saage", printable(one.text) + "\n", one.step or "", one.tone)
    redraws, text = redrawn(one.text) if one.is_printed else (False, printable(one.text))
    return LogEntry(one.source, text, one.step, redraws=redraws)


def _is_drawn_over(batch: Batch, *later: Batch) -> bool:
    """Whether later batches redraw every line of this one, as a progress bar does."""
    if any("\n" in entry.text for entry in batch.entries):
        return False
    replaced = {(e.step, e.source): e.redraws for each in later[::-1] for e in each.entries[::-1]}
    return all(replaced.get((entry.step, entry.source)) for entry in batch.entries)


class RecentBatches(NamedTuple):
    """The first batch only marks, by its id, where the others begin."""

    batches: tuple[Batch, ...] = ()
    is_over: bool = False

    def after(self, id_: str) -> tuple[Batch, ...] | None:
        """The batches after that id, or None if the id is not among them."""
        places = range(len(self.batches) - 1, -1, -1)
        return next((self.batches[at + 1 :] for at in places if self.batches[at].id == id_), None)

    def begins_after(self, id_: str) -> bool:
        return _bookmark_of(self.batches[0].id).is_past(_bookmark_of(id_))


class LogFeed:
    """The end of a run's log, read once however many are following it."""

    def __init__(self, listing: RunList, run_id: str) -> None:
        self.listing, self.run_id = listing, run_id
        self._log: RunLog | None = None
        self._recent = RecentBatches()
        self._lock = asyncio.Lock()
        self._read_at = 0.0
        self.lines = 0

    async def latest(self) -> RecentBatches:
        async with self._lock:
            if self.listing.is_handed_over(self.run_id) and self._recent.batches:
                return self._recent._replace(is_over=False)
            # An ended run is always read again, since it may just have been resumed.
            if self._recent.is_over or time.monotonic() - self._read_at > _FRESH_SECONDS:
                await to_thread.run_sync(self._catch_up)
                self._read_at = time.monotonic()
            return self._recent

    def printed_by(self, step: str) -> str:
        """What a step's commands have printed lately."""
        entries = (entry for batch in self._recent.batches for entry in batch.entries)
        own = (e for e in entries if e.step == step and e.source.startswith("std"))
        return on_screen("".join(f"\r{e.text}" if e.redraws else e.text for e in own))

    def _catch_up(self) -> None:
        log, self._log = self._log, None  # so that it starts again after an error
        kept = list(self._recent.batches)
        if log is None:
            folder = self.listing.folder(self.run_id)
            start = Bookmark(max(_count_lines(folder) - _KEPT_LINES, 0))
            log, kept = RunLog(folder, after=start), [Batch(_id_of(start), [], 0)]
        size = sum(batch.size for batch in kept[1:])
        for batch in batches(log):
            if batch.entries or batch.id != kept[-1].id:
                kept.append(batch._replace(size=batch.size + len(batch.id)))
                size += kept[-1].size
                # Otherwise a progress bar would push out all that came before it.
                if len(kept) > _KEPT_REDRAWS and _is_drawn_over(*kept[-_KEPT_REDRAWS:]):
                    size -= kept.pop(-_KEPT_REDRAWS).size
            while size > _KEPT_CHARS and len(kept) > 2:
                del kept[0]
                size -= kept[0].size
        self._log, self.lines = log, log.bookmark().line
        self._recent = RecentBatches(tuple(kept), log.is_over)


def _count_lines(folder: RunFolder) -> int:
    with folder.ledger.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(1 << 20), b""))


def log_stream(
    feed: LogFeed, after: str, tail: bool, replays: CapacityLimiter
) -> EventSourceResponse:
    """An event's id is a bookmark."""
    start = _bookmark_of(after) if after else Bookmark()
    return _respond(feed.listing, feed.run_id, _log_events(feed, start, tail, replays))


def ledger_stream(listing: RunList, run_id: str, after: str) -> EventSourceResponse:
    """An event's id is the byte offset just past its line."""
    listing.info(run_id)
    ledger = listing.folder(run_id).ledger
    offset = int(after) if after.isascii() and after.isdigit() and len(after) < 16 else 0
    with ledger.open("rb") as file:
        file.seek(max(offset - 1, 0))
        if after not in ("", "0") and not (offset and file.read(1) == b"\n"):
            raise UsageError("that is not the id of an event of this stream")
    return _respond(listing, run_id, _ledger_events(listing, run_id, ledger, offset))


def _respond(listing: RunList, run_id: str, events: AsyncIterator[bytes]) -> EventSourceResponse:
    """If the server stops, the stream closes with no `end` event, so clients reconnect."""
    return EventSourceResponse(_until_the_end(listing, run_id, events), sep="\n")


async def _until_the_end(
    listing: RunList, run_id: str, events: AsyncIterator[bytes]
) -> AsyncIterator[bytes]:
    """`events` gives many events at a time, for speed, and empty bytes when there are none."""
    yield _event(retry=1000)
    try:
        async for block in events:
            if block:
                yield block
            await asyncio.sleep(0 if block else _POLL_SECONDS)
        ending = {"status": str((await to_thread.run_sync(listing.info, run_id)).status)}
    except (UsageError, OSError) as error:  # damaged, or pruned meanwhile
        ending = {"status": "damaged", "detail": str(error)}
    yield _event(msgspec.json.encode(ending), event="end")


def _event(data: bytes | None = None, **fields: Any) -> bytes:
    text = None if data is None else data.decode(errors="replace")
    return ServerSentEvent(text, sep="\n", **fields).encode()


async def _ledger_events(
    listing: RunList, run_id: str, ledger: Path, offset: int
) -> AsyncIterator[bytes]:
    is_live, asked_at = True, 0.0
    while True:
        events = b""
        if ledger.stat().st_size > offset:
            events, offset = await to_thread.run_sync(_read_ledger, ledger, offset)
        if events:
            is_live = True  # before ending, check the lock again and then the ledger
            asked_at = 0.0 if b'{"t":"ended"' in events else asked_at
        elif not is_live:
            return
        elif time.monotonic() - asked_at > _LIVENESS_SECONDS:
            info = await to_thread.run_sync(listing.info, run_id)
            is_live, asked_at = info.status == "running", time.monotonic()
        yield events


def _read_ledger(ledger: Path, offset: int) -> tuple[bytes, int]:
    events = []
    with ledger.open("rb") as file:
        file.seek(offset)
        for line in file.readlines(_BLOCK_BYTES):
            if not line.endswith(b"\n") or b"\0" in line:
                break  # torn by a crash, or still being written
            offset += len(line)
            events.append(_event(line.rstrip(b"\r\n"), id=str(offset)))
    return b"".join(events), offset


async def _log_events(
    feed: LogFeed, start: Bookmark, tail: bool, replays: CapacityLimiter
) -> AsyncIterator[bytes]:
    """Send the shared batches. A client that is further behind first reads the log itself."""
    place, own = _id_of(start), None
    while True:
        recent = await feed.latest()
        new, is_over = recent.after(place), recent.is_over
        if new is None and tail and recent.begins_after(place):
            new = (
                recent.batches[0]._replace(entries=[LogEntry("saage", _LEFT_OUT, tone="faint")]),
                *recent.batches[1:],
            )
        if new is None:
            own = own or RunLog(feed.listing.folder(feed.run_id), after=_bookmark_of(place))
            pending = batches(own)
            while batch := await to_thread.run_sync(next, pending, None, limiter=replays):
                place = batch.id
                if batch.entries:
                    yield _log_event(batch)
            is_over = own.is_over
        else:
            own, place = None, new[-1].id if new else place
            if events := b"".join(_log_event(batch) for batch in new if batch.entries):
                yield events
        if is_over:
            return
        yield b""


def _log_event(batch: Batch) -> bytes:
    return _event(msgspec.json.encode(batch.entries), id=batch.id)
