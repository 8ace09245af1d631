"""Puts work where the user's git can see it: the only writes to the user's repository.

The run's commits hold files byte for byte. These are made anew through the user's own line-ending
rules and filters, so that they compare and merge like any other commit there.
"""

from __future__ import annotations

from pathlib import Path

from msgspec import Struct

from saage.workspace.git import GITLINK, Git, valid_ref
from saage.workspace.snapshots import Repository, is_under
from saage.workspace.worktree import Worktree


class Published(Struct, frozen=True, omit_defaults=True):
    commit: str
    ref: str
    problem: str = ""  # why the ref was not moved


def publish(worktree: Worktree, old: str, new: str, ref: str, message: str) -> Published:
    """Add a commit from `old` to `new` to `ref`, which starts from the user's history."""
    repository = worktree.repository
    git, ref = repository.user or repository.git, valid_ref(ref)
    with repository.publishing:
        tip = git.resolve(ref)
        head = git.resolve("HEAD")  # it may have moved on since the snapshot
        parent = tip or (head and repository.git.maybe("merge-base", head, old))
        had = git("rev-parse", f"{parent}^{{tree}}") if parent else None
        after = _tree(worktree, git, parent, new)
        if tip and after == had:
            return Published(tip, ref)  # a killed engine got this far
        if (before := _tree(worktree, git, parent, old)) != had:
            parent = git.commit(before, parent, "The workspace as saage found it")
        commit = git.commit(after, parent, message)
        if f"branch {ref}" in git("worktree", "list", "--porcelain").split("\n"):
            return Published(commit, ref, "it is checked out")
        code, _, complaint = git.attempt("update-ref", ref, commit, tip or "")
        return Published(commit, ref, complaint if code else "")


def whereabouts(repository: Repository, published: Published) -> str:
    name = published.commit if published.problem else published.ref.removeprefix("refs/heads/")
    return name if repository.user else f"{name} in {repository.folder}"


def _tree(worktree: Worktree, target: Git, parent: str | None, commit: str) -> str:
    repository = worktree.repository
    # No snapshot speaks for links, submodules or what a sparse checkout leaves out.
    staged = (line.partition("\t") for line in target.names("ls-files", "-t", "--stage"))
    as_is = {path for facts, _, path in staged if facts[0] == "S" or facts[2:8] == GITLINK}
    as_is.update(worktree.state.links)
    changes = {
        p: c for p, c in repository.git.changes(parent, commit).items() if not is_under(p, as_is)
    }
    with target.scratch(repository.folder) as (_, scratch):
        written = [path for path, change in changes.items() if change.new]
        files = repository.git.extract(commit, written, scratch)
        git = target.on(files, Path(target.variables["GIT_DIR"])).using(scratch / "index")
        git("read-tree", parent or "--empty")
        git.feed("update-index", "--force-remove", names=changes.keys() - written)
        git.feed("update-index", "--add", "--replace", names=written)
        return git("write-tree")
