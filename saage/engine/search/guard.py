"""A climb's `protect`: in each worktree, and in the workspace that all experiments share."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from msgspec import Struct

from saage.engine.protect import marked, protecting, stop_leftovers
from saage.engine.scope import Scope
from saage.engine.worktrees.merge_target import MergeTarget, in_thread, once, worktree_name
from saage.errors import StepError
from saage.runs import effect_kinds
from saage.runs.effect_kinds import Kind
from saage.runs.effects import Effects
from saage.shell.leftovers import mark_of
from saage.values import listed
from saage.workspace.protect import ProtectedFiles, States, updated
from saage.workspace.protection import Protection, at_work
from saage.workspace.worktree import Worktree


class _Spoiled(Struct, frozen=True):
    experiments: list[int]
    files: list[str]


_SPOILED = Kind("spoiled", _Spoiled)
_RESTORED: Kind[list[str]] = Kind("restored", list)


class Guard:
    def __init__(self, climb: Scope, globs: Sequence[str]) -> None:
        self.running: set[int] = set()  # the experiments, by number
        self._climb, self._globs = climb, globs
        self._before: States = {}
        self._spoiled = [each for _, each in climb.effects.all_recorded(_SPOILED)]
        self._looking = asyncio.Lock()

    async def open(self, target: MergeTarget, commit: str, links: dict[str, str]) -> None:
        """Each try reads the protected files again, so that the user's own edits are not undone."""
        if not self._globs:
            return
        climb, globs = self._climb, zlib.crc32(ascii(self._globs).encode())  # --force may add some
        effects = climb.this_try().at(f"protected[{globs}]")
        name = worktree_name(effects.path, climb.start_line)
        worktree = Worktree(target.repository, name)
        if effects.effect is None:
            await target.enter(climb.layered(), worktree, commit, links)
        files = self._files(worktree.workspace)
        self._before = await once(effects, effect_kinds.PROTECTED, files.snapshot)
        await in_thread(effects, worktree.close)

    @asynccontextmanager
    async def over_workspace(self) -> AsyncIterator[None]:
        """Also protect the workspace itself, which an experiment can reach by an absolute path."""
        is_over = False
        try:
            async with protecting(self._climb, self._globs, self._climb.try_number):
                yield
                is_over = True
        except StepError as error:
            if not is_over:
                raise
            self._climb.warn(str(error))  # every score was checked as it came

    def marked(self, scope: Scope) -> Scope:
        return marked(scope, mark_of(self._climb.effects)) if self._globs else scope

    def objection(self, experiment: int) -> str:
        """Why its scores cannot be trusted. Nobody knows which experiment changed shared files."""
        if files := [f for s in self._spoiled if experiment in s.experiments for f in s.files]:
            return f"protected files changed in the workspace while it ran: {listed(files)}"
        return ""

    async def check(self, effects: Effects, scope: Scope, worktree: Worktree) -> list[str]:
        """Restore the protected files, and return those that had changed in the worktree."""
        if not self._globs:
            return []
        if (known := effects.at("protect").recorded(_RESTORED)) is not None:
            return known
        await stop_leftovers(scope)
        aside = worktree.repository.run_folder / "replaced"
        aside /= worktree_name(effects.path, scope.start_line)
        shared = Protection.of(self._climb.effects)

        def is_linked(path: str) -> bool:
            return not (scope.workspace / path).parent.resolve().is_relative_to(worktree.top)

        def restore(others: States) -> list[str]:
            # What the user has changed in the workspace shows here through a `link`.
            linked = {path: state for path, state in others.items() if is_linked(path)}
            try:
                return self._files(scope.workspace).restore(updated(self._before, linked), aside)
            except StepError as error:
                return [str(error)]

        async with self._looking, at_work(effects, None):
            if shared is not None:
                await self._check_workspace(shared, aside.with_name(f"{aside.name}-workspace"))
            changed = await once(
                effects.at("protect"), _RESTORED, restore, shared.changes.others if shared else {}
            )
            if any(map(is_linked, changed)):
                self._taint_running(changed)
            return changed

    async def _check_workspace(self, shared: Protection, aside: Path) -> None:
        async with shared.lock:
            await shared.look()
        if files := shared.violations():
            self._taint_running(files)
            await shared.restore(aside, self._climb.tracker)
            shown = listed(files)
            self._climb.warn(
                f"protected files changed in the workspace, and were restored: {shown}. "
                f"The running experiments are discarded. The changed versions are in {aside}"
            )

    def _taint_running(self, files: list[str]) -> None:
        effects = self._climb.effects.at(f"spoiled[{len(self._spoiled) + 1}]")
        self._spoiled.append(effects.record(_SPOILED, _Spoiled(sorted(self.running), files)))

    def _files(self, workspace: Path) -> ProtectedFiles:
        return ProtectedFiles(workspace, self._globs, self._climb.effects.recorder.folder.protected)
