"""Takes the gains that `--from` has undone off the run's branch."""

from __future__ import annotations

from saage.engine.worktrees.merge_target import PUBLISHED
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.ledger import LedgerReader
from saage.runs.records import Effect
from saage.workspace.git import valid_ref
from saage.workspace.publish import is_checked_out
from saage.workspace.run_repository import Repository


def undone_commits(folder: RunFolder) -> set[str]:
    """Those that the run once published, and has since forgotten."""
    history, ever = History(), set()
    for record in history.follow(LedgerReader(folder)):
        if isinstance(record, Effect) and record.kind == PUBLISHED:
            ever.add(PUBLISHED.read(record).commit)
    effects = (effect for state in history.steps.values() for _, effect in state.effects.values())
    return ever - {PUBLISHED.read(effect).commit for effect in effects if effect.kind == PUBLISHED}


def rewind_branch(repository: Repository, ref: str) -> None:
    """It stops at any other commit, such as one of the user's."""
    git, ref = repository.user or repository.git, valid_ref(ref)
    with repository.publishing:
        if (tip := git.resolve(ref)) is None:
            return
        undone, commit = undone_commits(RunFolder(repository.run_folder)), tip
        while commit in undone:
            commit = git("rev-parse", f"{commit}^")
        if commit != tip and not is_checked_out(git, ref):
            git("update-ref", ref, commit, tip)
