"""Takes checkpoints of a run on the box: while it is live, and once more after it has stopped.

A checkpoint needs the ledger and the files to agree, which they do when no effect is in flight.
The engine calls `after` with each record and waits for it, so nothing starts while files are read.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from saage.engine.open_run import Opened
from saage.engine.past_secrets import rebuilt_masker
from saage.errors import Halt, UsageError
from saage.masking import Masker
from saage.remote.checkpoint_mirror import Manifest, Snapshot
from saage.remote.host.layout import HostedRun, box_root
from saage.remote.host.scanner import Scanner
from saage.remote.protocol import Placement
from saage.runs import effect_kinds, paths
from saage.runs.effects import Effects
from saage.runs.history import History
from saage.runs.ledger import LedgerWriter
from saage.runs.recorder import Recorder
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
from saage.runs.steering import read_inbox
from saage.shell import commands

T = TypeVar("T")

_SHARE = 0.05  # of the run's time that checkpoints may take, beyond a first allowance
_ALLOWANCE_SECONDS = 5.0
_OVERDUE_SECONDS = 60.0
_HOLD_SHARE = 0.1  # of the time since the last checkpoint that commands may be held back


class _Threads(ThreadPoolExecutor):
    """The engine's thread pool. Work here, such as git's, changes files with no intent recorded."""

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
    def __init__(
        self,
        hosted: HostedRun,
        placement: Placement,
        history: History,
        on_taken: Callable[[], None],
    ) -> None:
        self._hosted, self._placement = hosted, placement
        self._history, self._on_taken = history, on_taken
        self._scanner, self._threads = Scanner(hosted, placement), _Threads()
        asyncio.get_running_loop().set_default_executor(self._threads)
        self._is_behind = False  # work has finished since the last checkpoint
        self._same_files: Snapshot | None = None  # the last checkpoint, while no file has changed
        self._is_torn = False  # a command was cut short, and its step will run again
        self._taken_at = time.monotonic()
        self._next_at = self._taken_at - _ALLOWANCE_SECONDS / _SHARE
        self._hold_from, self._hold_until = self._taken_at + _OVERDUE_SECONDS, 0.0

    def after(self, record: Record) -> None:
        kind = record.kind if isinstance(record, Effect) else None
        is_progress = kind in ("model", "tool", "said", "order") or isinstance(
            record, (StepFinished, Progress)
        )
        if isinstance(record, (Intent, Effect)) and kind != "model":
            self._same_files = None
        if isinstance(record, Abandoned):
            self._is_torn = True
        elif is_progress and paths.FINALLY not in getattr(record, "path", ""):
            self._is_torn = False
        elif isinstance(record, RunOpened):
            # The last engine may have left a command half done.
            self._is_torn = self._hosted.mirror().manifest() is not None
        elif isinstance(record, RunEnded):
            self._same_files = None
            if record.status == "waiting":
                self._is_torn = False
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
            intent.kind in effect_kinds.WAITS or steps[intent.step].finished is not None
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
            with self._hosted.using_mirror() as mirror:
                self._same_files = snapshot = self._scanner.snapshot(self._same_files)
                mirror.publish(_manifest(self._placement, snapshot))
            self._hosted.forget_note("a checkpoint")
        except (OSError, UsageError) as error:
            self._scanner.close()
            self._scanner, self._same_files = Scanner(self._hosted, self._placement), None
            self._hosted.prune_mirror()  # on a full disk, the run needs the room more
            self._hosted.note(f"a checkpoint failed: {error}")
        self._taken_at = now = time.monotonic()
        earliest = began - _ALLOWANCE_SECONDS / _SHARE
        self._next_at = min(max(self._next_at, earliest) + (now - began) / _SHARE, now + 600)
        self._hold_from, self._hold_until = now + max(_OVERDUE_SECONDS, self._next_at - now), 0.0
        self._on_taken()


def catch_up(hosted: HostedRun, placement: Placement) -> None:
    """Bring a stopped run's checkpoint up to all the work that it has finished.

    The caller holds the box's lock, and has the run's secrets in the environment.
    """
    if not hosted.has_begun():
        return
    hosted.record_last_changes()
    with hosted.run.owned():
        opened = Opened(hosted.run)
        try:
            asyncio.run(_close_ledger(opened))
        except Halt as halt:
            raise UsageError(str(halt)) from None
        with hosted.using_mirror() as mirror:
            manifest = mirror.manifest()
            # An older one is better if it lacks nothing, since it has no half-done writes.
            if manifest is None or hosted.is_ahead_of(manifest.checkpoint):
                with closing(Scanner(hosted, placement)) as scanner:
                    mirror.publish(_manifest(placement, scanner.snapshot()))


def _manifest(placement: Placement, snapshot: Snapshot) -> Manifest:
    return Manifest(placement.placement_id, str(box_root()), os.path.expanduser("~"), snapshot)


async def _close_ledger(opened: Opened) -> None:
    """Record what became of the commands that outlived the engine: no other box could find out.

    Messages that wait in the inbox go into the ledger too, where they are masked.
    """
    folder, history = opened.folder, opened.history
    ended, launches = history.ended, commands.launches(history, folder)
    unsaved = [f"the output of {path}" for path in launches]
    if folder.inbox.queued():
        unsaved.append("what was said to it")
    if ended and not unsaved:
        return
    masker = Masker({})
    if unsaved:
        try:
            masker = rebuilt_masker(history.opened, folder, launches.values())
        except UsageError as error:
            raise UsageError(
                f"only the remote machine has {', '.join(unsaved)}, and {error}. "
                f"Resume it there: saage remote resume {folder.id}"
            ) from None
    clock, outlived = opened.clock_at_death()
    with closing(LedgerWriter(folder, opened.size)) as writer:
        recorder = Recorder(folder, history, writer, masker, clock)
        recorder.halt = Halt("internal", f"a job of run {folder.id} has no result yet")
        if outlived:  # their time counts towards the limits around them
            recorder.append(replace(history.opened, outlived=outlived))
        with recorder.closing:
            for path, launch in launches.items():
                intent = history.intents[path]
                await _settle(launch, Effects(recorder, intent.step, intent.part))
        read_inbox(recorder)
        interrupted = RunEnded(status="interrupted", position=history.position, usage=history.usage)
        recorder.append(ended or interrupted)
        recorder.sync_now()


async def _settle(launch: commands.Launch, effects: Effects) -> None:
    folder = effects.recorder.folder
    if commands.inspect(launch, folder).status in ("running", "elsewhere"):
        raise UsageError(f"the command of {effects.path} may still be running")
    await commands.stop(launch, effects)  # gives it up if it is simply to run again
    if effects.intent(commands.LAUNCH) is not None:
        # This only adopts: the recorder's halt lets nothing start.
        nothing = commands.Command("", "", folder.path, {}, rerun_if_lost=False)
        with suppress(commands.OutcomeUnknown):
            await commands.run_command(effects, nothing)
