"""Finds work that was done in a run's worktrees, and of which the run has the only copy."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path

from saage.engine.worktrees.isolation import ATTEMPT
from saage.engine.worktrees.merge_target import PUBLISHED
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.ledger import LedgerReader
from saage.runs.records import Effect
from saage.values import listed
from saage.workspace.merge import missing
from saage.workspace.publish import Published
from saage.workspace.run_repository import Repository
from saage.workspace.worktree import Worktree


def unmerged_work(folder: RunFolder) -> Iterator[str]:
    """For each step with such work, what it is and how to get it. The caller owns the run."""
    if not (folder.path / "git/config").exists():
        return
    history = History()
    names: dict[str, str] = {}  # by step: its latest worktree
    failures: dict[str, tuple[int, Published]] = {}  # each with its line
    gains: dict[str, list[Published]] = {}
    for record in history.follow(LedgerReader(folder)):
        if isinstance(record, Effect) and record.kind == ATTEMPT:
            names[record.step] = ATTEMPT.read(record).name
        elif isinstance(record, Effect) and record.kind == PUBLISHED:
            if (published := PUBLISHED.read(record)).ref.startswith("refs/heads/"):
                gains.setdefault(record.step, []).append(published)
            else:
                failures[record.step] = history.lines, published
    repository = Repository(folder.path, Path(history.opened.settings.workspace), {})

    def is_with_user(published: Published) -> bool:
        return repository.borrows and not (published.problem or published.left_out)

    for path, state in history.steps.items():
        if state.finished and not state.finished.failure:
            continue
        if not all(map(is_with_user, gains.get(path, ()))):
            best = gains[path][-1].source or gains[path][-1].commit
            yield from _described(repository, path, repository.snapshot_under(best), best)
        line, failure = failures.get(path, (0, None))
        if path in names and not (failure and line > state.reopened_on and is_with_user(failure)):
            worktree = Worktree(repository, names[path])
            if worktree.is_created:
                work = worktree.save_work() if worktree.top.exists() else worktree.work()
                yield from _described(repository, path, worktree.state.base, work.whole)


def _described(repository: Repository, step: str, old: str, new: str) -> Iterator[str]:
    if files := missing(repository, repository.top, old, new):
        show = ["git", "--git-dir", str(repository.folder), "diff-tree", "-p", "--binary"]
        yield (
            f"it has the only copy of what {step} changed: {listed(tuple(files))}\n"
            f"  This prints it as a patch: {shlex.join([*show, old[:12], new[:12]])}"
        )
