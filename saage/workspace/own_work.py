"""Separates a step's own edits from what its git commands did to the files that it started with.

A worktree starts on a commit that includes the user's uncommitted work, so `git checkout main`
there removes that work from the files. That is not an edit by the step, and must not be merged as
one.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from saage.workspace.git import Change, Git, TreeEntry
from saage.workspace.merge import merge
from saage.workspace.modes import folders_of
from saage.workspace.run_repository import Repository

_Entries = Mapping[str, TreeEntry | None]


class Work(NamedTuple):
    commit: str  # the base with the step's edits, except those that clash
    whole: str  # with all of the step's edits
    clashes: tuple[str, ...] = ()  # edits to an older version that conflict with the base
    restored: tuple[str, ...] = ()  # files that git reverted to an older version


def own_work(repository: Repository, git: Git, start: str, base: str, files: str) -> Work:
    """`git` is the worktree's, `start` its initial HEAD, and `files` a commit of its files."""
    older = {} if files == base else _older_versions(repository, git, start, base, files)
    changes = repository.git.changes(base, files) if older else {}
    if not (older := {path: entry for path, entry in older.items() if path in changes}):
        return Work(files, files)

    def replayed(theirs: str) -> tuple[str, list[str]]:
        # If git removed a private file or folder, restore its mode along with it.
        reset = {*older, *folders_of(older)} - repository.modes(theirs).keys()
        modes = {path: mode for path, mode in repository.modes(base).items() if path not in reset}
        return merge(repository, repository.edited(base, older, modes), base, theirs)

    commit, conflicts = replayed(files)
    clashes = []
    for path in changes.keys() & conflicts:
        if path in older and _keeps_new_lines(repository.git, older[path], changes[path]):
            del older[path]  # as after `git reset --soft`, which leaves the files alone
        else:
            clashes.append(path)
    if conflicts:
        undone = {path: changes[path].old for path in clashes}
        older = {path: entry for path, entry in older.items() if path not in undone}
        commit, conflicts = replayed(repository.edited(files, undone))
        if conflicts:  # a file on one side, and a folder on the other
            return Work(base, files, tuple(clashes or conflicts))
    if repository.is_same(commit, base):
        commit = base
    whole = repository.edited(commit, {p: changes[p].new for p in clashes}) if clashes else commit
    return Work(commit, whole, tuple(sorted(clashes)), tuple(older))


def _older_versions(
    repository: Repository, git: Git, start: str, base: str, files: str
) -> _Entries:
    """The older versions that git commands may have checked out over the base's files."""
    snapshot = repository.snapshot_under(base)
    committed = repository.parent_of(snapshot)
    head = git.folder / "HEAD"
    is_in_place = head.is_file() and head.read_bytes() == f"{start}\n".encode()
    if not is_in_place and (fork := git.maybe("merge-base", "HEAD", start)) != start:
        return {p: c.old for p, c in repository.git.changes(fork or committed, base).items()}
    uncommitted = repository.changes(committed, snapshot) if committed else {}
    if not committed or not (edited := {p for p, change in uncommitted.items() if change.old}):
        return {}
    # HEAD is in place. `git checkout main -- a.py` shows as the committed version, staged.
    listing = ("diff-index", "--cached", "--name-only")
    if staged := set(git.names(*listing, "HEAD", "--")):
        staged.difference_update(git.names(*listing, committed, "--"))
    # `git restore --source main .` shows only in that all of the uncommitted work is gone.
    left = (uncommitted.keys() - staged) & repository.git.changes(committed, files).keys()
    reverted = uncommitted if len(uncommitted) > 1 and not left else staged & edited
    return {path: uncommitted[path].old for path in reverted}


def _keeps_new_lines(git: Git, older: TreeEntry | None, change: Change) -> bool:
    """Whether the edited file has all the lines that the base adds to the older version."""
    old, base, edited = (set(git.read(entry).splitlines()) for entry in (older, *change))
    return bool(base - old) and base - old <= edited
