"""Decides when a live run's ledger and files agree, and takes a checkpoint then.

They agree when no effect is in flight. The engine calls `after` with each record that it has
written and waits for it, so nothing can start while the files are being read.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from saage.errors import UsageError
from saage.remote.host.layout import Berth, box_root
from saage.remote.host.scanner import Scanner
from saage.remote.mirror import Manifest, Snapshot
from saage.remote.protocol import Job
from saage.runs import paths
from saage.runs.history import GATE, History
from saage.runs.records import (
    Abandoned,
    Effect,
    Intent,
    Progress,
    Record,
    RunEnded,
    RunOpened,
    StepFinished,
)

T = TypeVar("T")

_SHARE = 0.05  # of the run's time that checkpoints may take, beyond a first allowance
_ALLOWANCE_SECONDS = 5.0
_OVERDUE_SECONDS = 60.0
_HOLD_SHARE = 0.1  # of the time since the last checkpoint that commands may be held back


class _Threads(ThreadPoolExecutor):
    """The engine's threads, in which it works on files with no intent: git work, above all."""

    def __init__(self) -> None:
        super().__init__()
        self._futures: set[Future[Any]] = set()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = super().submit(fn, *args, **kwargs)
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        return future

    def is_busy(self) -> bool:
        return any(not future.done() for future in self._futures.copy())


class Checkpoints:
    def __init__(self, berth: Berth, job: Job, history: History, on_taken: Callable[[], None]):
        self._berth, self._job, self._history, self._on_taken = berth, job, history, on_taken
        self._scanner, self._threads = Scanner(berth, job), _Threads()
        asyncio.get_running_loop().set_default_executor(self._threads)
        self._is_behind = False  # work has finished since the last checkpoint
        self._same_files: Snapshot | None = None  # the last checkpoint, while no file has changed
        self._is_torn = False  # a command was cut short, and its step will run again
        self._taken_at = time.monotonic()
        self._next_at = self._taken_at - _ALLOWANCE_SECONDS / _SHARE
        self._hold_from, self._hold_until = self._taken_at + _OVERDUE_SECONDS, 0.0

    def after(self, record: Record) -> None:
        kind = record.kind if isinstance(record, Effect) else None
        is_progress = kind in ("model", "tool") or isinstance(record, (StepFinished, Progress))
        if isinstance(record, (Intent, Effect)) and kind != "model":
            self._same_files = None
        if isinstance(record, Abandoned):
            self._is_torn = True
        elif is_progress and paths.FINALLY not in getattr(record, "path", ""):
            self._is_torn = False
        elif isinstance(record, RunOpened):
            # The last engine may have left a command half done.
            self._is_torn = self._berth.mirror().manifest() is not None
        elif isinstance(record, RunEnded):
            self._same_files = None
            self._is_torn &= record.status != "waiting"
        if is_progress:
            self._is_behind = True
            self._take_if_due()
        elif isinstance(record, (RunOpened, RunEnded)) and self._agree():
            self._take()

    async def hold(self) -> None:
        """Branches that always overlap would never let a checkpoint be taken, so make a gap."""
        # A long command may follow, so a checkpoint is worth waiting for other branches' git work.
        while self._is_due() and self._has_no_intents() and self._threads.is_busy():
            await asyncio.sleep(0.01)
        self._take_if_due()
        now = time.monotonic()
        if now > self._hold_from:
            overdue = now - self._taken_at
            self._hold_from, self._hold_until = now + overdue, now + overdue * _HOLD_SHARE
        while time.monotonic() < self._hold_until and not self._is_torn:
            if self._agree():
                self._take()
            else:
                await asyncio.sleep(0.05)

    def close(self) -> None:
        self._scanner.close()

    def _agree(self) -> bool:
        return not self._is_torn and self._has_no_intents() and not self._threads.is_busy()

    def _has_no_intents(self) -> bool:
        steps = self._history.steps
        return all(
            intent.kind == GATE or steps[intent.step].finished is not None
            for intent in self._history.intents.values()
        )

    def _is_due(self) -> bool:
        return self._is_behind and not self._is_torn and time.monotonic() >= self._next_at

    def _take_if_due(self) -> None:
        if self._is_due() and self._agree():
            self._take()

    def _take(self) -> None:
        began, self._is_behind = time.monotonic(), False
        try:
            with self._berth.using_mirror() as mirror:
                self._same_files = snapshot = self._scanner.snapshot(self._same_files)
                home = os.path.expanduser("~")
                mirror.publish(Manifest(self._job.stint, str(box_root()), home, snapshot))
            self._berth.forget_note("a checkpoint")
        except (OSError, UsageError) as error:
            self._scanner.close()
            self._scanner, self._same_files = Scanner(self._berth, self._job), None
            self._berth.prune_mirror()  # on a full disk, the run needs the room more
            self._berth.note(f"a checkpoint failed: {error}")
        self._taken_at = now = time.monotonic()
        earliest = began - _ALLOWANCE_SECONDS / _SHARE
        self._next_at = min(max(self._next_at, earliest) + (now - began) / _SHARE, now + 600)
        self._hold_from, self._hold_until = now + max(_OVERDUE_SECONDS, self._next_at - now), 0.0
        self._on_taken()
