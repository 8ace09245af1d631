"""Cleans up a run's worktrees and its branch, and finds unmerged work before a run is pruned."""

from __future__ import annotations

import asyncio
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from saage.engine.run_context import RunContext
from saage.engine.worktrees.isolation import ATTEMPT
from saage.engine.worktrees.merge_target import PUBLISHED, blanked_variables, branch_of
from saage.files import remove
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.ledger import LedgerReader
from saage.runs.records import Effect
from saage.values import listed
from saage.workspace.git import GitError, valid_ref
from saage.workspace.merge import missing
from saage.workspace.publish import Published, is_checked_out
from saage.workspace.run_repository import Repository
from saage.workspace.worktree import OPEN, SHELF, Worktree


async def remove_worktrees(run: RunContext, *, resumable: bool) -> None:
    folder = run.recorder.folder.path

    def work() -> None:
        if not resumable:
            remove(folder / OPEN)
            remove(folder / SHELF)
        elif names := [path.name for path in (folder / OPEN).glob("*")]:
            repository = Repository(folder, Path(run.settings.workspace), blanked_variables(run))
            for name in names:
                Worktree(repository, name).suspend()

    with suppress(GitError, OSError):  # what is left goes with the run's folder
        await asyncio.to_thread(work)


def rewind_branch(run: RunContext) -> None:
    """Remove the commits that `--from` undid from the run's branch, up to any other commit."""
    folder, ref = run.recorder.folder, valid_ref(branch_of(run))
    with suppress(GitError):  # the next gain's commit has the right files in any case
        repository = Repository(folder.path, Path(run.settings.workspace), blanked_variables(run))
        git = repository.user or repository.git
        if (tip := git.resolve(ref)) is None:
            return
        undone, commit = _undone_commits(folder), tip
        while commit in undone:
            commit = git("rev-parse", f"{commit}^")
        if commit != tip and not is_checked_out(git, ref):
            git("update-ref", ref, commit, tip)


def _undone_commits(folder: RunFolder) -> set[str]:
    history, ever = History(), set()
    for record in history.follow(LedgerReader(folder)):
        if isinstance(record, Effect) and record.kind == PUBLISHED:
            ever.add(PUBLISHED.read(record).commit)
    effects = (effect for state in history.steps.values() for _, effect in state.effects.values())
    return ever - {PUBLISHED.read(effect).commit for effect in effects if effect.kind == PUBLISHED}


def unmerged_work(folder: RunFolder) -> Iterator[str]:
    """Describes worktree changes that only the run has, and how to get them. The caller owns it."""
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

    def is_in_users_repository(published: Published) -> bool:
        return repository.borrows and not (published.problem or published.left_out)

    for path, state in history.steps.items():
        if state.finished and not state.finished.failure:
            continue
        if not all(map(is_in_users_repository, gains.get(path, ()))):
            best = gains[path][-1].source or gains[path][-1].commit
            yield from _described(repository, path, repository.snapshot_under(best), best)
        line, failure = failures.get(path, (0, None))
        if path in names and not (
            failure and line > state.reopened_on and is_in_users_repository(failure)
        ):
            worktree = Worktree(repository, names[path])
            if worktree.is_created:
                work = worktree.save_work() if worktree.top.exists() else worktree.work()
                yield from _described(repository, path, worktree.state.base, work.whole)


def _described(repository: Repository, step: str, old: str, new: str) -> Iterator[str]:
    if files := missing(repository, repository.top, old, new):
        show = ["git", "--git-dir", str(repository.folder), "diff-tree", "-p", "--binary"]
        yield (
            f"it has the only copy of what {step} changed: {listed(files)}\n"
            f"  To print it as a patch: {shlex.join([*show, old[:12], new[:12]])}"
        )
