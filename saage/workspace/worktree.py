"""One worktree on disk, and publishing its commits to the user's repository.

Each method can be killed at any instant and then called again. A worktree is complete exactly while
its folder is under `worktrees/`. It is built and taken apart under `shelf/`, which also keeps the
files that no commit holds until a resume or a merge needs them.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from saage.files import remove, write_whole
from saage.workspace.git import GITLINK, Git, valid_ref
from saage.workspace.merge import merge
from saage.workspace.protect import Globs
from saage.workspace.run_repository import BY_PRODUCTS, Repository, is_under, pattern, quoted
from saage.workspace.walk import files_under

OPEN, SHELF = "worktrees", "shelf"
_MOST_LISTED = 9


class WorktreeState(msgspec.Struct, frozen=True):
    base: str  # its changes are those since this commit
    saved: str  # the commit of its files at the last `save`
    links: dict[str, str]  # path: the workspace's own file or folder


class Worktree:
    def __init__(self, repository: Repository, name: str) -> None:
        self.repository, self.name = repository, name
        self.top = repository.run_folder / OPEN / name
        self.shelf = repository.run_folder / SHELF / name
        self.workspace = self.top / repository.prefix
        self._own = repository.folder / "worktrees" / name
        self._index = self._own / "saage-index"  # `index` is for the step's own git commands

    @property
    def state(self) -> WorktreeState:
        return msgspec.json.decode((self._own / "state").read_bytes(), type=WorktreeState)

    def note(self, **commits: str) -> None:
        write_whole(self._own / "state", msgspec.json.encode(replace(self.state, **commits)))

    def create(self, base: str, links: dict[str, str]) -> None:
        """Register it with git, unless that is done. It has no files until it is opened."""
        own = self._own
        if (own / "state").exists():
            return
        own.mkdir(exist_ok=True)
        rules = os.fsencode("\n".join(["", ".venv", *BY_PRODUCTS, *map(pattern, links)]))
        (own / "ignore").write_bytes(
            self.repository.git.global_ignore_rules(self.repository.top) + rules
        )
        for name, text in {
            "HEAD": base,
            "commondir": "../..",
            "gitdir": (self.top / ".git").as_posix(),
            "config.worktree": f"[core]\nexcludesFile = {quoted(own / 'ignore')}",
        }.items():
            (own / name).write_bytes(os.fsencode(f"{text}\n"))
        write_whole(own / "state", msgspec.json.encode(WorktreeState(base, base, links)))

    def open(self) -> None:
        if self.top.exists():
            return
        state = self.state
        self.shelf.mkdir(parents=True, exist_ok=True)
        with self.repository.git.on(self.shelf, self._own).scratch(self._own) as (git, scratch):
            git("read-tree", state.saved)
            git("checkout-index", "--all", "--force", "--index")
            if not (self._own / "index").exists():
                shutil.copy2(scratch / "index", scratch / "copy")
                os.replace(scratch / "copy", self._own / "index")
            os.replace(scratch / "index", self._index)
        for path, target in state.links.items():
            remove(link := self.shelf / path)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target, os.path.isdir(target))
        (self.shelf / self.repository.prefix).mkdir(parents=True, exist_ok=True)
        remove(self.shelf / ".git")
        (self.shelf / ".git").write_bytes(os.fsencode(f"gitdir: {self._own.as_posix()}\n"))
        self.top.parent.mkdir(exist_ok=True)
        self.shelf.rename(self.top)

    def snapshot(self, apart: Collection[str] = (), only: set[str] | None = None) -> str:
        """A commit of its files as they are; with `only`, of no others than those."""
        repository, state = self.repository, self.state
        self.top.mkdir(exist_ok=True)  # the step may have deleted even this
        git = repository.git.on(self.top, self._own).using(self._index)
        names = repository.unignored(git, [*state.links, *apart])
        if apart:  # for a nested worktree; its own index keeps the paths `apart` in this one's
            tree = repository.write_tree(self.top, names, self._own / "inner-index")
        else:
            tree = repository.write_tree(
                self.top, names if only is None else names & only, self._index
            )
        if tree == git("rev-parse", f"{state.base}^{{tree}}"):
            return state.base
        return git.commit(tree, state.base, self.name)

    def save(self, only: set[str] | None = None) -> str:
        self.note(saved=(commit := self.snapshot(only=only)))
        return commit

    def files_of(self, commit: str) -> set[str]:
        return set(self.repository.git.names("ls-tree", "-r", "--name-only", commit))

    def leftovers(self, keep: Sequence[str]) -> tuple[list[str], list[str]]:
        """What the last save left out, caches aside: the files to keep, and some of the rest."""
        found = set(files_under(self.top, (".git", *BY_PRODUCTS)))
        found -= {*self.files_of(self.state.saved), *self.state.links}
        kept = sorted(self._matching(found, keep))
        return kept, sorted(found.difference(kept))[:_MOST_LISTED]

    def _matching(self, names: Iterable[str], globs: Sequence[str]) -> list[str]:
        """Globs are relative to the workspace, and names to the top of the repository."""
        if not globs:
            return []
        spec, start = Globs(globs), "".join(f"{part}/" for part in self.repository.prefix.parts)
        return [name for name in names if name.startswith(start) and spec.match(name[len(start) :])]

    def tidy(self, commit: str, keep: Sequence[str]) -> int:
        """Delete the files that `commit` lacks, unless they are to be kept. Returns how many."""
        strays = set(files_under(self.top, (".git",))) - {*self.files_of(commit), *self.state.links}
        strays.difference_update(self._matching(strays, keep))
        _delete(self.top, strays)
        self.workspace.mkdir(parents=True, exist_ok=True)
        return len(strays)

    def put_away(self) -> None:
        """Remove it in such a way that `open` brings it back as it was."""
        if self.top.exists():
            saved = self.files_of(self.save())
            self._shelve()
            _delete(self.shelf, [".git", *saved, *self.state.links])

    def close(self, kept: Collection[str] = ()) -> None:
        """Remove it, but for the files `kept`, which wait on the shelf."""
        self._shelve()
        if kept:
            _delete(self.shelf, set(files_under(self.shelf)).difference(kept))
        else:
            remove(self.shelf)
        for index in (self._index, self._own / "inner-index", self._own / "index"):
            index.unlink(missing_ok=True)

    def catch_up(self, now: str) -> bool:
        """Take in what has changed in the workspace, if that causes no conflict."""
        self.put_away()
        state = self.state
        merged, conflicts = merge(self.repository, state.base, now, state.saved)
        if not conflicts:
            for name in ("index", "index.lock"):
                (self._own / name).unlink(missing_ok=True)
            self.repository.git.on(self._own, self._own)("read-tree", now)
            write_whole(self._own / "HEAD", f"{now}\n".encode())
            self.note(base=now, saved=merged)
        return not conflicts

    def _shelve(self) -> None:
        if self.top.exists():
            remove(self.shelf)
            self.top.rename(self.shelf)


def _delete(top: Path, names: Iterable[str]) -> None:
    """Delete files, and the folders that this leaves empty."""
    folders = set()
    for name in names:
        with suppress(OSError):
            os.unlink(os.path.join(top, name))
            folders.add(name.rpartition("/")[0])
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            while folder:
                (top / folder).rmdir()
                folder = folder.rpartition("/")[0]


class Published(msgspec.Struct, frozen=True, omit_defaults=True):
    commit: str
    ref: str
    problem: str = ""  # why the ref was not moved


def publish(worktree: Worktree, old: str, new: str, ref: str, message: str) -> Published:
    """Add a commit from `old` to `new` to `ref`, which starts from the user's history.

    This is a run's only write to the user's repository. The run's own commits hold files byte for
    byte, so this one is made anew through the user's line-ending rules and filters.
    """
    repository = worktree.repository
    git, ref = repository.user or repository.git, valid_ref(ref)
    with repository.publishing:
        tip = git.resolve(ref)
        head = git.resolve("HEAD")  # it may have moved on since the snapshot
        parent = tip or (head and repository.git.maybe("merge-base", head, old))
        had = git("rev-parse", f"{parent}^{{tree}}") if parent else None
        after = _filtered_tree(worktree, git, parent, new)
        if tip and after == had:
            return Published(tip, ref)  # a killed engine got this far
        if (before := _filtered_tree(worktree, git, parent, old)) != had:
            parent = git.commit(before, parent, "The workspace as saage found it")
        commit = git.commit(after, parent, message)
        if f"branch {ref}" in git("worktree", "list", "--porcelain").split("\n"):
            return Published(commit, ref, "it is checked out")
        code, _, complaint = git.attempt("update-ref", ref, commit, tip or "")
        return Published(commit, ref, complaint if code else "")


def whereabouts(repository: Repository, published: Published) -> str:
    name = published.commit if published.problem else published.ref.removeprefix("refs/heads/")
    return name if repository.user else f"{name} in {repository.folder}"


def _filtered_tree(worktree: Worktree, target: Git, parent: str | None, commit: str) -> str:
    repository = worktree.repository
    # Shared links, submodules and what a sparse checkout leaves out stay as `parent` has them.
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
