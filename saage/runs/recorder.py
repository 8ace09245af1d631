"""Writes a live run's records to its ledger, and keeps the run's clock."""

from __future__ import annotations

import asyncio
import errno
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any, TypeVar, cast

from saage.errors import Halt, system_message
from saage.masking import Masker
from saage.runs.codec import Codec
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.large_values import LargeRecord, whole
from saage.runs.ledger import LedgerWriter
from saage.runs.records import Notice, Record

T = TypeVar("T")
R = TypeVar("R", bound=Record)
Listener = Callable[[Record], object]


class Recorder:
    def __init__(
        self,
        folder: RunFolder,
        history: History,
        writer: LedgerWriter,
        masker: Masker,
        clock: float = 0.0,
    ) -> None:
        self.folder = folder
        self.logs = folder.logs
        self.inbox = folder.inbox
        self.history = history
        self.masker = masker
        self.codec = Codec(folder.logs, masker)
        self.halt: Halt | None = None  # once set, nothing new starts
        self.branches = 1  # how many branches are running in parallel
        self.closing = ExitStack()  # closed when the run ends
        self.hold: Callable[[], Awaitable[None]] | None = None  # awaited before an intent
        self._shared: dict[object, Any] = {}
        self._writer = writer
        self.listeners: list[Listener] = []
        self._clock_origin = time.monotonic() - clock
        self._after_sync: list[Callable[[], object]] = []
        self._warned: set[str] = set()

    def clock(self) -> float:
        return time.monotonic() - self._clock_origin

    def shared(self, key: object, make: Callable[[], T]) -> T:
        """One object per run for `key`, made on first use. Higher layers keep their state here."""
        if key not in self._shared:
            self._shared[key] = make()
        return cast(T, self._shared[key])

    def append(self, record: R) -> R:
        """Write `record`, and return it as a replay would read it."""
        record.at, record.clock = round(time.time(), 3), round(self.clock(), 6)
        line = self.codec.encode(record)
        try:
            self._writer.append(line)
        except OSError as error:
            halt = self.storage_halt(error)
            try:
                self._writer.append(line)
            except OSError:
                raise halt from None
        written = self.history.apply(self.codec.decode(line))
        if self.listeners:
            event = whole(written) if isinstance(written, LargeRecord) else written
            for listener in self.listeners:
                listener(event)
        return cast(R, written)

    async def sync(self) -> None:
        """Make all records durable. Branches that get here in the same tick share one sync."""
        if self.branches > 1 and not self._writer.is_synced:
            await asyncio.sleep(0)
        # Deferred, so that they do not delay the command that is waiting for this sync.
        for action in self._synced_actions():
            asyncio.get_running_loop().call_soon(action)

    def sync_now(self) -> None:
        for action in self._synced_actions():
            action()

    def _synced_actions(self) -> list[Callable[[], object]]:
        try:
            self._writer.sync()
        except OSError as error:
            raise self.storage_halt(error) from None
        actions, self._after_sync = self._after_sync, []
        return actions

    def after_sync(self, action: Callable[[], object]) -> None:
        """Do `action` once all that is written so far is durable."""
        self._after_sync.append(action)

    def storage_halt(self, error: OSError) -> Halt:
        self._writer.free_reserve()
        message = system_message(error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"cannot write to {self.folder.path}: {error.strerror}. Free up space there."
        self.halt = self.halt or Halt("storage", message, self.history.position)
        return self.halt

    def warn(self, text: str, path: str = "") -> None:
        """Each warning is given once, however often a loop repeats it."""
        if text not in self._warned:
            self._warned.add(text)
            self.append(Notice(path=path, text=text))
