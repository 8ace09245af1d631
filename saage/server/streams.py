"""A run's ledger and its log as Server-Sent Events. Every id names a place to go on from."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec
from anyio import to_thread
from starlette.responses import StreamingResponse

from saage.errors import UsageError
from saage.server.log_feed import Batch, Entry, LogFeed, batches, bookmark_of, id_of
from saage.server.state import Site
from saage.views.log import Bookmark, RunLog

_POLL_SECONDS = 0.08
_LIVENESS_SECONDS = 1.0
_PING_SECONDS = 15.0
_BLOCK_BYTES = 128 * 1024
_LEFT_OUT = Entry("saage", "[earlier lines are left out]\n", tone="faint")


def ledger_stream(site: Site, run_id: str, after: str) -> StreamingResponse:
    """An event's id is the byte offset just past its line."""
    site.listing.info(run_id)
    ledger = site.listing.folder(run_id).ledger
    offset = int(after) if after.isascii() and after.isdigit() and len(after) < 16 else 0
    with ledger.open("rb") as file:
        file.seek(max(offset - 1, 0))
        if after not in ("", "0") and not (offset and file.read(1) == b"\n"):
            raise UsageError("that is not the id of an event of this stream")
    return _respond(site, run_id, _ledger_events(site, run_id, ledger, offset))


def log_stream(site: Site, run_id: str, after: str, tail: bool) -> StreamingResponse:
    feed, start = site.watches.get(run_id).log, bookmark_of(after) if after else Bookmark()
    return _respond(site, run_id, _log_events(site, run_id, feed, start, tail))


def _respond(site: Site, run_id: str, events: AsyncIterator[bytes]) -> StreamingResponse:
    headers = {"X-Accel-Buffering": "no"}  # asks a proxy not to hold events back
    return StreamingResponse(_paced(site, run_id, events), 200, headers, "text/event-stream")


async def _paced(site: Site, run_id: str, events: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """`events` gives nothing when there is nothing new, and ends when the run has stopped."""
    yield b"retry: 1000\n\n"
    sent_at = time.monotonic()
    try:
        async for event in events:
            if site.is_closing:
                return  # with no `end`, so that the reader comes back
            if event or time.monotonic() - sent_at > _PING_SECONDS:
                yield event or b": still here\n\n"
                sent_at = time.monotonic()
            await asyncio.sleep(0 if event else _POLL_SECONDS)
        ending = {"status": str((await to_thread.run_sync(site.listing.info, run_id)).status)}
    except (UsageError, OSError) as error:  # damaged, or pruned meanwhile
        ending = {"status": "damaged", "detail": str(error)}
    yield b"event: end\ndata: %b\n\n" % msgspec.json.encode(ending)


async def _ledger_events(
    site: Site, run_id: str, ledger: Path, offset: int
) -> AsyncIterator[bytes]:
    is_live, asked_at = True, 0.0
    while True:
        frames = b""
        if ledger.stat().st_size > offset:
            frames, offset = await to_thread.run_sync(_ledger_frames, ledger, offset)
        if frames:
            is_live = True  # it is over only if a look at the ledger follows one at the lock
            asked_at = 0.0 if b'{"t":"ended"' in frames else asked_at
        elif not is_live:
            return
        elif time.monotonic() - asked_at > _LIVENESS_SECONDS:
            info = await to_thread.run_sync(site.listing.info, run_id)
            is_live, asked_at = info.status == "running", time.monotonic()
        yield frames


def _ledger_frames(ledger: Path, offset: int) -> tuple[bytes, int]:
    frames = []
    with ledger.open("rb") as file:
        file.seek(offset)
        for line in file.readlines(_BLOCK_BYTES):
            if not line.endswith(b"\n") or b"\0" in line:
                break  # torn by a crash, or still being written
            offset += len(line)
            frames.append(b"id: %d\ndata: %b\n" % (offset, line))
    return b"".join(frames), offset


async def _log_events(
    site: Site, run_id: str, feed: LogFeed, start: Bookmark, tail: bool
) -> AsyncIterator[bytes]:
    """From the shared stretch where it can be; else from a log of its own, until they meet."""
    place, own = id_of(start), None
    while True:
        stretch = await feed.latest()
        new, is_over = stretch.after(place), stretch.is_over
        if new is None and tail and stretch.begins_after(place):
            new = (stretch.batches[0]._replace(entries=[_LEFT_OUT]), *stretch.batches[1:])
        if new is None:
            own = own or RunLog(site.listing.folder(run_id), after=bookmark_of(place))
            pending = batches(own)
            while batch := await to_thread.run_sync(next, pending, None, limiter=site.replays):
                place = batch.id
                if batch.entries:
                    yield _log_frame(batch)
            is_over = own.is_over
        else:
            own, place = None, new[-1].id if new else place
            if frames := b"".join(_log_frame(batch) for batch in new if batch.entries):
                yield frames
        if is_over:
            return
        yield b""


def _log_frame(batch: Batch) -> bytes:
    return b"id: %b\ndata: %b\n\n" % (batch.id.encode(), msgspec.json.encode(batch.entries))
