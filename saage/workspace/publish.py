"""Puts a worktree's work on a ref in the user's repository, without their untracked secrets."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import msgspec

from saage.masking import Masker
from saage.workspace.disk import is_under
from saage.workspace.git import GITLINK, Git, TreeEntry, new_files, valid_ref
from saage.workspace.run_repository import AS_FOUND, Repository
from saage.workspace.secret_files import has_masked_value, may_be_secret
from saage.workspace.worktree import Worktree

_Entries = dict[str, TreeEntry]


class Published(msgspec.Struct, frozen=True, omit_defaults=True):
    commit: str
    ref: str
    problem: str = ""  # why the ref was not moved
    source: str = ""  # the run's own commit
    left_out: tuple[str, ...] = ()  # changed files that may contain secrets


def publish(
    worktree: Worktree, old: str, new: str, ref: str, message: str, masker: Masker
) -> Published:
    """Add a commit from `old` to `new` to `ref`, which starts from the user's history.

    The run's own commits store files byte for byte, so this one is rebuilt using the user's
    line-ending rules and filters.
    """
    repository = worktree.repository
    git, ref = repository.user or repository.git, valid_ref(ref)
    with repository.publishing:
        tip = git.resolve(ref)
        head = None if tip else git.resolve("HEAD")  # it may have moved on since the snapshot
        parent = tip or (head and repository.git.maybe("merge-base", head, old))
        had = repository.tree_of(parent) if parent else None
        is_left, secrets = _not_to_commit(worktree, parent, old, new, masker)
        after = _filtered_tree(repository, git, parent, new, is_left)
        if tip and after == had:
            return Published(tip, ref, "", new, secrets)  # a killed engine got this far
        if (before := _filtered_tree(repository, git, parent, old, is_left)) != had:
            parent = git.commit(before, parent, AS_FOUND)
        commit = git.commit(after, parent, message)
        if is_checked_out(git, ref):
            return Published(commit, ref, "it is checked out", new, secrets)
        code, _, complaint = git.attempt("update-ref", ref, commit, tip or "")
        return Published(commit, ref, complaint if code else "", new, secrets)


def is_checked_out(git: Git, ref: str) -> bool:
    return f"branch {ref}" in git("worktree", "list", "--porcelain").split("\n")


def location_of(repository: Repository, published: Published) -> str:
    name = published.commit if published.problem else published.ref.removeprefix("refs/heads/")
    return name if repository.user else f"{name} in {repository.folder}"


def _not_to_commit(
    worktree: Worktree, parent: str | None, old: str, new: str, masker: Masker
) -> tuple[Callable[[str], bool], tuple[str, ...]]:
    """A test for the paths that stay as `parent` has them, and the changed secrets among them.

    They are shared links, submodules, what a sparse checkout leaves out, and untracked files.
    An untracked file goes in only if the step wrote it, and neither version looks like a secret.
    """
    repository, as_is = worktree.repository, set(worktree.state.links)
    if repository.user is None:
        return lambda path: is_under(path, as_is), ()
    tracked, apart = _tracked(repository.user.output("ls-files", "-z", "-t", "--stage"))
    as_is.update(apart)
    written = {path: change for path, change in repository.changes(old, new).items() if change.new}
    before, after = (
        {p: c for p, c in repository.changes(parent, commit).items() if c.new and p not in tracked}
        for commit in (old, new)
    )
    unwritten = {p for p, change in (before | after).items() if not (change.old or p in written)}
    secrets: set[str] = set()
    for commit, changes in ((old, before), (new, after)):
        files = {p: entry for p, entry in new_files(changes).items() if p not in unwritten}
        secrets |= _secrets(repository, commit, files, masker)
    # A copy of an untracked file is that file under another name, unless both are empty.
    private = {c.new.blob for c in before.values() if c.new and not c.old}
    if copies := {path: e.blob for path, e in new_files(written).items() if e.blob in private}:
        empty = repository.git("hash-object", "--stdin")
        secrets.update(path for path, blob in copies.items() if blob != empty)
    # Also leave out a tracked file if the step wrote one of the run's secrets into it.
    edited = {path: entry for path, entry in new_files(written).items() if path in tracked}

    def is_masked(_: str, file: Path) -> bool:
        return has_masked_value(file, masker)

    if masker and (exposed := _where(repository, edited, is_masked)):
        had = {path: entry for path in exposed if (entry := written[path].old)}
        secrets |= exposed - _where(repository, had, is_masked)
    left = unwritten | secrets
    return lambda path: path in left or is_under(path, as_is), tuple(sorted(secrets & {*written}))


@lru_cache(1)  # it seldom changes between a climb's gains
def _tracked(listing: bytes) -> tuple[frozenset[str], tuple[str, ...]]:
    """All tracked paths, and those that are submodules or that a sparse checkout leaves out."""
    staged = [line.partition("\t") for line in os.fsdecode(listing).split("\0")[:-1]]
    apart = (path for facts, _, path in staged if facts[0] == "S" or facts[2:8] == GITLINK)
    return frozenset(path for _, _, path in staged), tuple(apart)


def _secrets(repository: Repository, commit: str, entries: _Entries, masker: Masker) -> set[str]:
    def is_secret(path: str, file: Path) -> bool:
        is_private = not modes.get(path, 0o644) & 0o044
        return is_private or may_be_secret(path, file) or has_masked_value(file, masker)

    modes = repository.modes(commit)
    return _where(repository, entries, is_secret)


def _where(
    repository: Repository, entries: _Entries, test: Callable[[str, Path], bool]
) -> set[str]:
    if not entries:
        return set()
    with repository.git.scratch(repository.folder) as (git, scratch):
        files = git.extract(entries, scratch)
        return {p for p in entries if not (files / p).is_symlink() and test(p, files / p)}


def _filtered_tree(
    repository: Repository,
    target: Git,
    parent: str | None,
    commit: str,
    is_left: Callable[[str], bool],
) -> str:
    changes = {p: c for p, c in repository.changes(parent, commit).items() if not is_left(p)}
    if parent and not changes:
        return repository.tree_of(parent)
    with target.scratch(repository.folder) as (_, scratch):
        files = repository.git.extract(written := new_files(changes), scratch)
        git = target.on(files, Path(target.variables["GIT_DIR"])).using(scratch / "index")
        git("read-tree", parent or "--empty")
        git.feed("update-index", "--force-remove", names=changes.keys() - written)
        git.feed("update-index", "--add", "--replace", names=written)
        return git("write-tree")
