"""Separates a step's changes to its protected files from changes that others make meanwhile.

A step is "at work" while one of its writing tools, commands or programs runs, and for as long as
any process that they started is alive. A change made then counts as the step's, unless another
branch declared that it writes that path. Any other change is kept, and is protected from then on.
"""

from __future__ import annotations

import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from saage.errors import StepError
from saage.files import write_whole
from saage.runs import effect_kinds, paths
from saage.runs.effect_kinds import Kind
from saage.runs.effects import Effects
from saage.runs.recorder import Recorder
from saage.runs.records import Effect, Record
from saage.shell import leftovers
from saage.shell.processes import is_alive, let_go, start_on_leaving
from saage.threads import to_its_end
from saage.workspace.protect import ProtectedFiles, States, differences, updated

if TYPE_CHECKING:
    from saage.workspace.tracker import Tracker

_POLL_SECONDS = 0.05


class Changes(Struct, frozen=True):
    """The changes since the step began. A deleted path has an empty state."""

    others: States = {}  # made by others, relative to the files at the start
    own: States = {}  # made by the step, on top of those
    covered: list[str] = []  # what the step changed, and someone else then changed again
    beside: list[str] = []  # other steps with a command running when this one changed a file


_GLOBS: Kind[list[str]] = Kind("protect_globs", list)
_CHANGES = Kind("protect_changes", Changes)
_AT_WORK = Kind("protect_at_work", str)  # the name of the witness's report; empty if not at work


def _always(path: str) -> bool:
    return True


def _never(path: str) -> bool:
    return False


def _open(recorder: Recorder) -> list[Protection]:
    """The protections of the run's unfinished steps. Their locks are taken in this order."""
    return recorder.shared(Protection, list)


@asynccontextmanager
async def at_work(effects: Effects, tracker: Tracker | None) -> AsyncIterator[None]:
    """The work at `effects` may change any file, and counts for all enclosing steps."""
    around = [p for p in _open(effects.recorder) if paths.within(effects.step, p.step)]
    for protection in around:
        protection.calls += 1
    try:
        for protection in around:
            await protection.begin_work()
        async with tracker.changing(effects) if tracker else nullcontext():
            yield
    finally:
        for protection in around:
            protection.calls -= 1
        for protection in around:
            await protection.end_work()


@asynccontextmanager
async def writing(effects: Effects, files: Sequence[Path]) -> AsyncIterator[None]:
    """The work at `effects` changes only these files, so no other step is blamed for them."""
    async with AsyncExitStack() as held:
        for protection in [p for p in _open(effects.recorder) if p.files.may_reach(files)]:
            await held.enter_async_context(protection.lock)
            if protection.is_at_work and not paths.within(effects.step, protection.step):
                await protection.look()
                held.push_async_callback(protection.look, protection.files.is_among(files))
        yield


class Protection:
    """Watches one step's protected files. Its state is in the ledger, so it survives a kill."""

    def __init__(self, effects: Effects, files: ProtectedFiles, mark: str) -> None:
        self.step, self.files, self.mark = effects.step, files, mark
        self.calls = 0  # tool calls and commands in progress
        self.lock = asyncio.Lock()  # held while checking the files, or writing a known one
        self._effects, self._recorder = effects, effects.recorder
        self._ended: set[str] = set()  # steps with a command that ended since the last check
        self._first: States = {}
        self.changes = self._effects.at("changes").recorded(_CHANGES) or Changes()
        self.is_at_work = False
        self._report = files.keep / f"report-{os.urandom(6).hex()}"
        self._witness: subprocess.Popen[bytes] | None = None
        self._waiting: asyncio.Task[None] | None = None

    @classmethod
    def of(cls, effects: Effects) -> Protection | None:
        return next((p for p in _open(effects.recorder) if p.step == effects.step), None)

    @property
    def expected(self) -> States:
        """How the step must leave the files."""
        return updated(self._first, self.changes.others)

    def violations(self) -> list[str]:
        """The protected paths that the step has changed. A new folder does not count."""
        expected, own = self.expected, self.changes.own
        return [path for path in own if path in expected or not own[path].startswith("folder:")]

    async def open(self) -> None:
        effects, work = self._effects, self._effects.at("at_work")
        _open(self._recorder).append(self)
        self._recorder.listeners.append(self._on_record)
        async with self.lock:
            if effects.effect is None:
                work.record(_AT_WORK, "")
                effects.at("globs").record(_GLOBS, list(self.files.globs))
            self._first = await effects.once(
                effect_kinds.PROTECTED, lambda: asyncio.to_thread(self.files.snapshot)
            )
            globs = effects.at("globs").recorded(_GLOBS)
            if globs is not None and globs != list(self.files.globs):
                first = await to_its_end(self._under_new_globs, globs)
                self._first = effects.record(effect_kinds.PROTECTED, first)
                effects.at("globs").record(_GLOBS, list(self.files.globs))
            if (report := work.recorded(_AT_WORK)) != "":  # None in a 0.1.0 run: assume at work
                await self._take_over(report)
        await effects.recorder.sync()
        await self.end_work()

    def close(self) -> None:
        _open(self._recorder).remove(self)
        self._recorder.listeners.remove(self._on_record)
        if self._waiting is not None:
            self._waiting.cancel()
        if self._witness is not None:
            if not self.is_at_work:
                self._witness.kill()
            let_go(self._witness)
        self.is_at_work = False  # for a branch that is waiting for the lock

    async def begin_work(self) -> None:
        async with self.lock:
            if not self.is_at_work:
                await self.look()
                self._set_at_work(True)

    async def end_work(self) -> None:
        if await self._has_leftovers() and (self._waiting is None or self._waiting.done()):
            self._waiting = asyncio.create_task(self._wait_for_leftovers())

    async def look(self, is_others: Callable[[str], bool] = _never) -> bool:
        """Record who made each new change. False if the files cannot be read."""
        try:
            while True:
                now = await to_its_end(self.files.look, self.expected)
                others = await self._attribute(now, is_others if self.is_at_work else _always)
                # A new link leads to more files, and so may a new folder that a link points at.
                leads_on = ("link:",) if self.is_at_work else ("link:", "folder:")
                if not any(state.startswith(leads_on) for state in others.values()):
                    return True
                is_others = _always
        except StepError:
            return False  # `restore` will say why

    async def restore(self, replaced: Path, tracker: Tracker | None) -> list[str]:
        """Undo the step's changes and return their paths. Running work may still change more."""
        async with self.lock:
            is_intact = await self.look() and not self.changes.own
            self._set_at_work(not is_intact or self.calls > 0)
        if is_intact:
            changed = await to_its_end(self.files.clean_up, self.expected, replaced)
        else:
            files = [self.files.real(path) for path in self.changes.own]
            async with writing(self._effects, files), self._recording(files, tracker):
                changed = await to_its_end(self.files.restore, self.expected, replaced)
                self._set_at_work(not await self.look() or self.calls > 0)
        return sorted({*changed, *self.changes.covered})

    def _under_new_globs(self, globs: Sequence[str]) -> States:
        """The starting states after a resume changed the globs, with the newly protected files."""
        covered = ProtectedFiles(self.files.workspace, globs, self.files.keep).look()
        now = self.files.snapshot()
        kept = {p: state for p, state in self._first.items() if p in now or p not in covered}
        return {p: state for p, state in now.items() if p not in covered} | kept

    def _recording(
        self, files: list[Path], tracker: Tracker | None
    ) -> AbstractAsyncContextManager[object]:
        """Record the restore only where the run's change was recorded, or undo would redo it."""
        recorded = tracker.files_changed_by(self.step, recorded=True) if tracker else {}
        restored = set(files)
        only = [path for path in recorded if self.files.workspace / path in restored]
        return tracker.changing(self._effects, only) if tracker and only else nullcontext()

    async def _attribute(self, now: States, is_others: Callable[[str], bool]) -> States:
        """Returns the changes of others that are new."""
        old, expected = self.changes, self.expected
        beside = {s for s in (*self._ended, *self._running()) if not paths.within(s, self.step)}
        self._ended.clear()
        new = differences(updated(expected, old.own), now)
        own = set(self.violations())  # these stay the step's, even if someone else edits them later
        covered = {path for path in own.intersection(new) if is_others(path)}
        others = {p: state for p, state in new.items() if p not in own and is_others(p)}
        if others:
            await to_its_end(self.files.save, others)
        if new:
            changes = Changes(
                others=old.others | others,
                own=differences(updated(expected, others), now),
                covered=sorted(covered.union(old.covered)),
                beside=old.beside if all(map(is_others, new)) else sorted({*old.beside, *beside}),
            )
            self.changes = changes
            self._effects.at("changes").record(_CHANGES, changes)
        return others

    def _on_record(self, record: Record) -> None:
        if isinstance(record, Effect) and record.kind == effect_kinds.COMMAND:
            self._ended.add(record.step)

    def _running(self) -> list[str]:
        """The steps that have a command with no result yet."""
        intents = self._recorder.history.intents.values()
        return [intent.step for intent in intents if intent.kind == effect_kinds.COMMAND_LINE]

    async def _take_over(self, report: str | None) -> None:
        """Resume a step that was at work. Without a witness's report, assume that it still is."""
        with suppress(FileNotFoundError):
            if report:
                await self._attribute(json.loads((self.files.keep / report).read_bytes()), _never)
                self._effects.at("at_work").record(_AT_WORK, "")
                return
        self._set_at_work(True)

    def _set_at_work(self, is_at_work: bool) -> None:
        if is_at_work and self._witness is None and os.name == "posix":
            places = map(str, (self._report.absolute(), self.files.workspace))
            self._witness = start_on_leaving(__name__, self.mark, *places, *self.files.globs)
        if is_at_work != self.is_at_work:
            self._effects.at("at_work").record(_AT_WORK, self._report.name if is_at_work else "")
            self.is_at_work = is_at_work

    async def _has_leftovers(self) -> bool:
        """Mark the work as ended if it has. True if only background processes still run."""
        async with self.lock:
            has_command = any(paths.within(step, self.step) for step in self._running())
            if self.calls or has_command or not self.is_at_work:
                return False
            if await to_its_end(leftovers.find, self.mark):
                await asyncio.sleep(_POLL_SECONDS)  # it may be a shell that is on its way out
                if await to_its_end(leftovers.find, self.mark):
                    return True
            self._set_at_work(not await self.look())
            return False

    async def _wait_for_leftovers(self) -> None:
        with suppress(Exception):  # the step stays at work, and gets the error when it ends
            while await self._has_leftovers():
                left = await asyncio.to_thread(leftovers.find, self.mark)
                while any(map(is_alive, left)):
                    await asyncio.sleep(_POLL_SECONDS)


def main() -> None:
    """The witness: records the files' states once the engine and the step's processes have exited.

    A resume uses that to separate what the step's commands did from what the user did later.
    """
    mark, report, workspace, *globs = sys.argv[1:]
    while left := leftovers.find(mark):
        while any(map(is_alive, left)):
            time.sleep(_POLL_SECONDS)
    states = ProtectedFiles(Path(workspace), globs, Path(report).parent).look()
    write_whole(Path(report), json.dumps(states).encode())
