"""The state of the workspace's repository, in a few lines for the base prompt."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection
from pathlib import Path

from saage.harness.tools.base import Workbench
from saage.runs import paths
from saage.runs.effects import Effects
from saage.threads import in_daemon_thread
from saage.workspace.git import GitError, UserGit
from saage.workspace.walk import folders_above

_MOST_PATHS = 20
_REUSE_FACTOR = 50  # in a fan-out, an answer is reused for this many times as long as git took
_STATUS = ("status", "--porcelain", "--branch", "--no-renames", "--ignore-submodules=dirty")


class GitState:
    """One for each workspace. Agents share its answer until the run may have changed it."""

    def __init__(self, top: Path) -> None:
        self._top, self._lock = top, asyncio.Lock()
        self._text, self._asked_on, self._reused_until = "", -1, 0.0

    async def describe(self, effects: Effects, bench: Workbench) -> str:
        history = effects.recorder.history
        outer = filter(None, map(history.steps.get, paths.enclosing(effects.step)))
        is_item = any(state.started.type == "item" for state in outer)
        async with self._lock:
            is_reused = is_item and time.monotonic() < self._reused_until
            if self._asked_on < history.last_action_on and not is_reused:
                line, began = history.lines, time.monotonic()
                own = bench.tracker.files_changed_by(paths.ROOT) if bench.tracker else None
                self._text = await in_daemon_thread(lambda: self._ask(bench, own))
                now = time.monotonic()
                self._asked_on, self._reused_until = line, now + (now - began) * _REUSE_FACTOR
            return self._text

    def _ask(self, bench: Workbench, own: Collection[str] | None) -> str:
        """`own` is what the run has changed, if that is known."""
        workspace = bench.workspace
        try:
            git = UserGit(workspace).without_local_filters()
            branch, *changes = git.names(*_STATUS, "--", ".")
        except GitError:
            return ""
        branch = branch.removeprefix("## ")
        heading = (
            "No git branch was checked out."
            if "(no branch)" in branch
            else f"Git branch: {branch}."
        )
        if not changes:
            return f"{heading} Nothing was uncommitted."
        prefix = "".join(f"{name}/" for name in workspace.relative_to(self._top).parts)
        touched = {name for path in own or () for name in (path, *folders_above(path))}
        lines = []
        for change in changes[:_MOST_PATHS]:
            path = change[3:].removeprefix(prefix) or "./"
            mark = " (this run)" if path.rstrip("/") in touched else ""
            lines.append(f"{change[:3]}{path if path.isprintable() else ascii(path)}{mark}")
        if more := changes[_MOST_PATHS:]:
            lines.append(f"and {len(more):,} more")
        whose = "may be the user's" if own is None else "are the user's, unless marked (this run)"
        if bench.copy_of:  # the user's changes are in the worktree's first commit
            whose = "are this run's work so far"
        return "\n".join((f"{heading} These uncommitted changes {whose}; keep them:", *lines))
