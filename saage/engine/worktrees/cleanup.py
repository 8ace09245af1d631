"""Leaves no worktree behind when a run ends."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from pathlib import Path

from saage.engine.run_context import RunContext
from saage.engine.worktrees.merge_target import withheld
from saage.files import remove
from saage.workspace.git import GitError
from saage.workspace.run_repository import Repository
from saage.workspace.worktree import OPEN, SHELF, Worktree


async def sweep(run: RunContext, *, resumable: bool) -> None:
    folder = run.recorder.folder.path

    def work() -> None:
        if not resumable:
            remove(folder / OPEN)
            remove(folder / SHELF)
        elif names := [path.name for path in (folder / OPEN).glob("*")]:
            repository = Repository(folder, Path(run.settings.workspace), withheld(run))
            for name in names:
                Worktree(repository, name).put_away()

    with suppress(GitError, OSError):  # what is left goes with the run's folder
        await asyncio.to_thread(work)
