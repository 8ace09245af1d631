"""The branch that has a run's gains. Those that `--from` has undone are taken off it."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from saage.engine.run_context import RunContext
from saage.engine.worktrees.merge_target import PUBLISHED, withheld
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.ledger import LedgerReader
from saage.runs.records import Effect
from saage.workspace.git import GitError, valid_ref
from saage.workspace.publish import is_checked_out
from saage.workspace.run_repository import Repository


def branch_of(run: RunContext) -> str:
    return f"refs/heads/saage/{run.run_id}"


def rewind_branch(run: RunContext) -> None:
    """It stops at any other commit, such as one of the user's."""
    folder, ref = run.recorder.folder, valid_ref(branch_of(run))
    with suppress(GitError):  # the next gain's commit has the right files in any case
        repository = Repository(folder.path, Path(run.settings.workspace), withheld(run))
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
