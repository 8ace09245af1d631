"""One worktree on disk.

Each method can be killed at any point and then called again. A worktree is complete only while its
folder is under `worktrees/`. It is built and removed under `shelf/`, which also keeps uncommitted
files until a resume or a merge needs them. If possible, it reuses the folder of a closed worktree.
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
from saage.workspace.checkout import Checkout
from saage.workspace.disk import remove_empty_parents
from saage.workspace.merge import merge
from saage.workspace.modes import Modes, empty_folders, folders_of, read_modes
from saage.workspace.own_work import Work, own_work
from saage.workspace.run_repository import BY_PRODUCTS, Repository, pattern, quoted
from saage.workspace.walk import files_under

OPEN, SHELF = "worktrees", "shelf"
_MOST_LISTED = 9
_COPIED = ("config", "packed-refs", "shallow", "info/attributes", "info/exclude")


class WorktreeState(msgspec.Struct, frozen=True):
    base: str  # its changes are those since this commit
    saved: str  # the commit of its files at the last `save`
    links: dict[str, str]  # path: the workspace's own file or folder, or nothing for a hidden one
    start: str = ""  # where saage last put its HEAD


class Worktree:
    def __init__(self, repository: Repository, name: str, since: str = "") -> None:
        self.repository, self.name = repository, name
        self.since = since  # for `verify`: the commit that a gate's diff starts from
        self.top = repository.run_folder / OPEN / name
        self.shelf = repository.run_folder / SHELF / name
        self.workspace = self.top / repository.prefix
        self._own = repository.folder / "worktrees" / name
        self._index = self._own / "saage-index"  # `index` is for the step's own git commands

    @property
    def state(self) -> WorktreeState:
        return msgspec.json.decode((self._own / "state").read_bytes(), type=WorktreeState)

    @property
    def is_created(self) -> bool:
        return (self._own / "state").exists()

    def update_state(self, **commits: str) -> None:
        if (state := replace(self.state, **commits)) != self.state:
            write_whole(self._own / "state", msgspec.json.encode(state))

    def create(self, base: str, links: dict[str, str]) -> None:
        """Make its git folder, if there is none. The worktree has no files until it is opened.

        The folder is a separate repository that borrows the run's objects, because `git worktree`
        would share the stash, the branches and the config among all worktrees.
        """
        own = self._own
        if self.is_created:
            return
        remove(own)
        for name in ("objects/info", "refs/heads", "info"):
            (own / name).mkdir(parents=True)
        for name in _COPIED:
            with suppress(FileNotFoundError):
                shutil.copyfile(self.repository.folder / name, own / name)
        rules = os.fsencode("\n".join(["", ".venv", *BY_PRODUCTS, *map(pattern, links)]))
        (own / "ignore").write_bytes(
            self.repository.git.global_ignore_rules(self.repository.top) + rules
        )
        for name, text in {
            "HEAD": base,
            "objects/info/alternates": "../../../objects",
            "config.worktree": f"[core]\nexcludesFile = {quoted(own / 'ignore')}",
        }.items():
            (own / name).write_bytes(os.fsencode(f"{text}\n"))
        write_whole(own / "state", msgspec.json.encode(WorktreeState(base, base, links, base)))

    def open(self) -> None:
        if self.top.exists():
            if known := self.repository.checkouts.get(self.name):
                known.is_idle = False
            return
        repository, state = self.repository, self.state
        if not self.shelf.exists() and (checkout := repository.spares.take(self.top)):
            home = checkout.top.parent
            checkout.move_index(self._index)
        else:
            home, checkout = None, self._new_checkout(self.shelf)
            checkout.is_reusable = not self.shelf.exists()
            self.shelf.mkdir(parents=True, exist_ok=True)
            repository.first_opened = first = repository.first_opened or state.saved
            if first != state.saved:
                repository.varied.update(repository.git.changes(first, state.saved))
        # Build tools go by mtimes, so rewrite files that another worktree built in another version.
        self._write(checkout, state.saved, set(repository.varied) if home else set())
        if not (self._own / "index").exists():
            with repository.git.scratch(self._own) as (_, scratch):
                os.replace(shutil.copy2(self._index, scratch), self._own / "index")
        self._point_to_git(checkout.top)
        # The sandbox trusts a `.git` file only if its git folder points back to it.
        (self._own / "gitdir").write_bytes(os.fsencode(f"{self.top.as_posix()}/.git\n"))
        self.top.parent.mkdir(exist_ok=True)
        checkout.top = checkout.top.rename(self.top)
        repository.checkouts[self.name] = checkout
        if home:
            home.rmdir()

    def snapshot(self, excluded: Collection[str] = (), only: set[str] | None = None) -> str:
        """Commit its current files; with `only`, just those files."""
        repository, state, checkout = self.repository, self.state, self._look()
        if not excluded and checkout.commit == state.saved and checkout.is_intact:
            has_no_more = only is None and set(checkout.others()) <= state.links.keys()
            if has_no_more or only == checkout.entries.keys():
                return state.saved
        git = repository.git.on(self.top, self._own).using(self._index)
        left_out = [*state.links, *excluded]
        untouched, known = (
            (set(), None) if excluded else (set(checkout.untouched), checkout.indexed)
        )
        if known is None:
            names = repository.unignored(git, left_out)
        else:
            is_any_new = not known.issuperset(set(checkout.others()) - state.links.keys())
            within = "." if is_any_new else ""
            names = untouched | repository.unignored(git, left_out, within, known - untouched)
        if only is not None:
            names &= only
        # A nested worktree uses another index, so that the excluded paths stay in this one's.
        index = self._own / "inner-index" if excluded else self._index
        tree = repository.write_tree(self.top, names, index, known, untouched)
        is_searched = only is None and checkout.may_have_empty_folders()
        empty = empty_folders(self.top, Path(), names, left_out) if is_searched else ()
        modes = self._read_modes(names, untouched, set(empty))
        commit = state.base
        if (tree, modes) != (repository.tree_of(commit), repository.modes(commit)):
            commit = repository.commit(tree, state.base, self.name, modes)
        if not excluded:
            checkout.note_index(names, commit)
        return commit

    def save(self, only: set[str] | None = None) -> str:
        """Commit the step's edits on its base. Nothing may write here until `open` or `reset`."""
        checkout = self._checkout
        checkout.is_idle = False
        is_unused = self.repository.spares.is_unused(checkout)
        saved = self.snapshot(only=only)
        checkout.is_idle = is_unused
        if only is not None and saved == self.state.saved:
            return saved
        self.update_state(saved=saved)
        return self.work().commit

    def save_work(self, only: set[str] | None = None) -> Work:
        self.update_state(saved=self.snapshot(only=only))
        return self.work()

    def work(self) -> Work:
        """What the step had done at the last save."""
        state, git = self.state, self.repository.git.on(self._own, self._own)
        return own_work(self.repository, git, state.start or state.base, state.base, state.saved)

    def files_of(self, commit: str) -> set[str]:
        checkout = self.repository.checkouts.get(self.name)
        if not (checkout and checkout.commit):
            return set(self.repository.git.files(commit))
        is_same = commit == checkout.commit
        changes = {} if is_same else self.repository.changes(checkout.commit, commit)
        return {*checkout.entries, *changes} - {p for p in changes if not changes[p].new}

    def leftovers(self, keep: Sequence[str]) -> tuple[list[str], list[str]]:
        """The unsaved files, except caches: those that match `keep`, and a few of the others."""
        checkout = self.repository.checkouts.get(self.name) or self._look()
        found = checkout.other_files((".git", *BY_PRODUCTS)) - self.state.links.keys()
        found -= self.files_of(self.state.saved) if found else found
        kept = sorted(self.repository.matching(found, keep))
        return kept, sorted(found.difference(kept))[:_MOST_LISTED]

    def reset(self, commit: str) -> None:
        """Make its files exactly those of `commit`."""
        (checkout := self._look()).clear()
        self._write(checkout, commit, set())
        self._point_to_git(self.top)
        self.update_state(saved=commit)

    def suspend(self) -> None:
        """Remove it in such a way that `open` brings it back as it was."""
        if self.top.exists():
            self.update_state(saved=(saved := self.snapshot()))
            self._shelve()
            _delete(self.shelf, [".git", *self.files_of(saved), *self.state.links])

    def close(self, kept: Collection[str] = ()) -> None:
        """Remove it, except for the `kept` files, which stay on the shelf."""
        checkout = self.repository.checkouts.get(self.name)
        if checkout and self.repository.spares.wants(checkout) and self._link_to_shelf(kept):
            self.repository.spares.give(self.repository.checkouts.pop(self.name))
        self._shelve()
        if kept:
            _delete(self.shelf, set(files_under(self.shelf)).difference(kept))
        else:
            remove(self.shelf)
        for index in (self._index, self._own / "inner-index", self._own / "index"):
            index.unlink(missing_ok=True)

    def catch_up(self, now: str) -> bool:
        """Merge in the workspace's changes, unless they conflict."""
        self.suspend()
        if (work := self.work()).clashes:
            return False
        merged, conflicts = merge(self.repository, self.state.base, now, work.commit)
        if not conflicts:
            for name in ("index", "index.lock"):
                (self._own / name).unlink(missing_ok=True)
            self.repository.git.on(self._own, self._own)("read-tree", now)
            write_whole(self._own / "HEAD", f"{now}\n".encode())
            self.update_state(base=now, saved=merged, start=now)
        return not conflicts

    def take_over(self, old: str, new: str) -> bool:
        """Before it is opened, add another worktree's edits, if that causes no conflict."""
        if not self.repository.git.resolve(new):  # a fork does not have the first run's commits
            return False
        merged, conflicts = merge(self.repository, old, self.state.base, new)
        if not conflicts:
            self.update_state(saved=merged)
        return not conflicts

    def _new_checkout(self, top: Path) -> Checkout:
        repository = self.repository
        return Checkout(repository.git, top, self._index, repository.usual_mode, repository.varied)

    @property
    def _checkout(self) -> Checkout:
        return self.repository.checkouts.setdefault(self.name, self._new_checkout(self.top))

    def _look(self) -> Checkout:
        self.top.mkdir(exist_ok=True)  # the step may have deleted even this
        self._checkout.look()
        return self._checkout

    def _write(self, checkout: Checkout, commit: str, also: set[str]) -> None:
        modes = self.repository.modes(commit)
        checkout.write(commit, modes, self.state.links, self.repository.prefix, also)

    def _point_to_git(self, top: Path) -> None:
        file, text = top / ".git", os.fsencode(f"gitdir: {self._own.as_posix()}\n")
        # Its time says when the worktree was opened.
        if top != self.top or not file.is_file() or file.read_bytes() != text:
            remove(file)
            file.write_bytes(text)

    def _link_to_shelf(self, names: Iterable[str]) -> bool:
        """Hard-link these files to the shelf, so that a kill loses nothing. False if it cannot."""
        if not self.top.is_dir() or self.top.is_symlink():
            return False
        remove(self.shelf)
        try:
            for name in names:
                (self.shelf / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(self.top / name, self.shelf / name, follow_symlinks=False)
        except OSError:
            return False
        return True

    def _read_modes(self, names: set[str], untouched: set[str], empty: set[str]) -> Modes:
        usual, before = self.repository.usual_mode, self.repository.modes(self.state.saved)
        folders = empty | {path for path in before if path.endswith("/")}
        modes = read_modes(self.top, (names - untouched) | (before.keys() & names), folders, usual)
        opened = _changed_at(self.top / ".git")
        if before and _changed_at(self._own / "index") > opened:  # the step has run git
            # Git writes files with the default mode. Treating that as a chmod could expose a file.
            for path in before.keys() & (names | folders):
                place, is_usual = self.top / path, modes.get(path, usual) & 0o666 == usual
                is_same_kind = not place.is_symlink() and place.is_dir() == path.endswith("/")
                if is_usual and is_same_kind and _changed_at(place) > opened:
                    modes[path] = before[path]
            # `git stash -u` deletes empty folders and `pop` does not restore them, so keep those.
            if gone := {path for path in folders if not os.path.lexists(self.top / path)}:
                full = folders_of(self.files_of(self.state.base))
                deleted = {*(full - folders_of(names)), *(f"{name}/" for name in names)}
                modes |= {p: before[p] for p in gone if deleted.isdisjoint(folders_of([p]))}
        return modes

    def _shelve(self) -> None:
        self.repository.checkouts.pop(self.name, None)
        if self.top.exists():
            remove(self.shelf)
            self.shelf.parent.mkdir(exist_ok=True)
            self.top.rename(self.shelf)
        # Else `git log --all` in the run's repository would look for the step's own commits.
        (self._own / "gitdir").unlink(missing_ok=True)


def _changed_at(path: Path) -> int:
    try:
        return path.lstat().st_mtime_ns
    except OSError:
        return 0


def _delete(top: Path, names: Iterable[str]) -> None:
    """Delete files, and the folders that this leaves empty."""
    deleted = {}  # one path for each folder
    for name in names:
        with suppress(OSError):
            os.unlink(os.path.join(top, name))
            deleted[name.rpartition("/")[0]] = name
    for name in deleted.values():
        remove_empty_parents(top, name)
