"""Takes a run's snapshots, and decides whether the run or someone else made each change.

A change is the run's if it appears while a command, a tool call or a merge is running. So one
snapshot is taken before that work and one after it. A file tool names its file, and needs no scan.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from saage.runs import paths
from saage.runs.effects import Effects
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.recorder import Recorder
from saage.shell import commands
from saage.threads import to_its_end
from saage.workspace.scan import MOST_FILES, Entries, TooLarge
from saage.workspace.snapshots import Edit, Snapshot, Snapshots, changed_files
from saage.workspace.walk import folders_above

T = TypeVar("T")

_QUICK_SECONDS = 0.002  # a scan this short is not worth a thread
_MANY_FILES = 2000
_FRESH_SECONDS = 0.02
_HEARTBEAT_GAP = 0.25  # how long after its last sign of life an engine may still have written


def snapshots_of(folder: RunFolder, history: History) -> Snapshots:
    snapshots = Snapshots(folder.snapshots, Path(history.opened.settings.workspace))
    if "SAAGE_ON_BOX" in os.environ:
        from saage.workspace.secret_files import secret_file_test

        names = (name for name, check in history.opened.masked.items() if check)
        snapshots.scanner.is_secret = secret_file_test(names)
    return snapshots


def recover(snapshots: Snapshots, folder: RunFolder, history: History) -> bool:
    """Complete what a killed process left. Returns whether it had an undo to finish.

    The caller owns the run, and has not yet written to its ledger.
    """
    if snapshots.at_work:
        _record_last_work(snapshots, folder, history)
    if (plan := snapshots.unwritten) is None:
        return False
    if plan.cause == "rewind" and history.steps[paths.ROOT].reopened_on <= plan.line:
        snapshots.settle(is_written=False)  # the steps were not rewound, so nor are their files
        return False
    from saage.workspace.restore import write_planned

    write_planned(snapshots)
    return plan.cause != "rewind"


def _record_last_work(snapshots: Snapshots, folder: RunFolder, history: History) -> None:
    """Record a killed run's last changes. Those made after its processes died are the user's."""
    states = {p: commands.inspect(c, folder) for p, c in commands.launches(history, folder).items()}
    died = max([history.last_seen(folder), *(state.last_alive for state in states.values())])
    anywhere = [work for work, only in snapshots.at_work.items() if only is None]
    for work, only in snapshots.at_work.items():
        if only is not None:
            changed = snapshots.scanner.look(only)
            _add_by_time(snapshots, changed, [work], died + _HEARTBEAT_GAP, history.lines)
    if anywhere and not snapshots.too_large:
        with suppress(TooLarge):  # the next engine's first scan reports it
            changed = snapshots.scanner.scan(limited=len(snapshots.files) < MOST_FILES)
            _add_by_time(snapshots, changed, anywhere, died, history.lines)
    running = [path for path, state in states.items() if state.status == "running"]
    for work in list(snapshots.at_work):
        if not any(paths.within(path, work) for path in running):
            snapshots.end(work)


def _add_by_time(
    snapshots: Snapshots, changed: Entries, by: list[str], died: float, line: int
) -> None:
    def is_later(path: str) -> bool:
        with suppress(OSError):
            status = os.lstat(snapshots.top / path)
            return max(status.st_ctime, status.st_mtime) > died + 0.001  # the ledger rounds
        return False

    late = {p: new for p, new in changed.items() if new and not new.is_folder and is_later(p)}
    later, moved = set(late), {new.digest for new in late.values() if new.digest}
    # A deletion only shows in its folder's timestamp. If a saved file explains that too, the
    # deletion counts as the run's: it is safer for an undo to restore too much than too little.
    explained = {path.rpartition("/")[0] for path in late}
    for path in (path for path, new in changed.items() if new is None):
        folder = next((f for f in folders_above(path) if changed.get(f, True)), "")
        if is_later(folder) and (folder not in explained or snapshots.files[path].digest in moved):
            later.add(path)
    needed = {folder for path in changed.keys() - later for folder in folders_above(path)}
    later |= {p for p, new in changed.items() if new and p not in needed and is_later(p)}
    snapshots.add("run", by, line, {p: new for p, new in changed.items() if p not in later})
    snapshots.add("user", (), line, {p: new for p, new in changed.items() if p in later})


class Tracker:
    def __init__(self, snapshots: Snapshots, recorder: Recorder, *, limited: bool) -> None:
        self.snapshots, self._recorder, self._limited = snapshots, recorder, limited
        self._lock = asyncio.Lock()
        self._inherited = set(snapshots.at_work)  # commands that outlived an earlier engine
        self._scans, self._scan_seconds = 0, 1.0
        self._scanned_at, self._scanned_on = 0.0, -1  # by the clock, and by the ledger's lines
        self._edits: dict[str, dict[str, Edit]] = {}  # by step: the net edit of each path
        self._counted = len(snapshots.all)
        self._count(snapshots.made_by())
        self._write_or_halt(partial(snapshots.folder.mkdir, 0o700, exist_ok=True))
        if snapshots.too_large and not limited:
            self._write_or_halt(snapshots.set_too_large, "")

    @asynccontextmanager
    async def changing(
        self, effects: Effects, only: list[str] | None = None
    ) -> AsyncIterator[None]:
        """The work at `effects` may change the workspace: anywhere, or `only` at these paths."""
        work, step = effects.path, self._recorder.history.steps[effects.step]
        if only is None:
            if not self._has_just_scanned():
                await self.scan(work)
            async with self._lock:
                self._write_or_halt(self.snapshots.begin, work, None)
            self._inherited.discard(work)
            try:
                yield
            finally:
                await self.scan(work)
                async with self._lock:
                    self._inherited.add(work)  # its command may outlive the engine
                    self._write_or_halt(self._end_finished_work)
            return
        if self._scanned_on < step.line and not self._has_just_scanned():
            await self.scan(work)
        async with self._lock:
            await self._record(partial(self.snapshots.scanner.look, only), work, len(only) > 10)
            self._write_or_halt(self.snapshots.begin, work, only)
            try:
                yield
            finally:
                await self._record(partial(self.snapshots.scanner.look, only), work, len(only) > 10)
                self._write_or_halt(self.snapshots.end, work)

    async def scan(self, seen_by: str = paths.ROOT) -> None:
        """Take a snapshot. Branches that ask while one is being taken share the next."""
        asked_after = self._scans
        async with self._lock:
            if self._scans != asked_after or self.snapshots.too_large:
                return
            self._scans += 1
            began = time.monotonic()
            scan = partial(self.snapshots.scanner.scan, limited=self._limited)
            try:
                await self._record(scan, seen_by, self._scan_seconds > _QUICK_SECONDS)
            except TooLarge as reason:
                self._write_or_halt(self.snapshots.set_too_large, str(reason))
                self._recorder.warn(
                    f"the workspace is too large for snapshots ({reason}), so diff and undo cover "
                    "only what file tools change. To record everything, add its data to "
                    ".gitignore, or set `snapshots: true` in the flow."
                )
            self._scanned_at, self._scanned_on = time.monotonic(), self._recorder.history.lines
            self._scan_seconds = self._scanned_at - began
            self._write_or_halt(self._end_finished_work)

    async def between_snapshots(self, work: Callable[[], T]) -> T:
        """Run blocking work that reads the snapshots or adds to them."""
        async with self._lock:
            return await to_its_end(work)

    async def finish(self) -> None:
        """Record the last changes of commands that were stopped without being adopted."""
        if self._inherited:
            await self.scan()

    def files_changed_by(self, step: str, *, recorded: bool = False) -> dict[str, str]:
        """The step's changes so far. With `recorded`, only those whose content is stored."""
        new = self.snapshots.all[self._counted :]
        self._counted += len(new)
        self._count(each for each in new if each.cause == "run")
        edits = sorted(self._edits.get(step, {}).items())
        return changed_files({p: edit for p, edit in edits if not (recorded and edit.left_out)})

    def _count(self, snapshots: Iterable[Snapshot]) -> None:
        steps = self._recorder.history.steps
        for snapshot in snapshots:
            places = {place for work in snapshot.by for place in (work, *paths.enclosing(work))}
            for step in filter(steps.__contains__, places):
                own = self._edits.setdefault(step, {})
                own |= {p: Edit(own.get(p, e).old, e.new) for p, e in snapshot.edits.items()}

    def _has_just_scanned(self) -> bool:
        """In a large workspace, a scan right after another costs time and finds nothing."""
        is_fresh = time.monotonic() - self._scanned_at < _FRESH_SECONDS
        return is_fresh and len(self.snapshots.files) > _MANY_FILES

    async def _record(self, look: Callable[[], Entries], seen_by: str, is_slow: bool) -> None:
        snapshots, line = self.snapshots, self._recorder.history.lines
        by = [seen_by] if snapshots.at_work.get(seen_by) is not None else list(snapshots.at_work)

        def take() -> None:
            snapshots.add("run" if by else "user", by or [seen_by], line, look())

        try:
            await to_its_end(take) if is_slow else take()
        except OSError as error:
            raise self._recorder.storage_halt(error) from None

    def _end_finished_work(self) -> None:
        intents = self._recorder.history.intents
        for work in list(self._inherited):
            if not any(path in intents for path in (work, paths.join(work, "command"))):
                self._inherited.remove(work)
                self.snapshots.end(work)

    def _write_or_halt(self, write: Callable[..., None], *args: object) -> None:
        try:
            write(*args)
        except OSError as error:
            raise self._recorder.storage_halt(error) from None
