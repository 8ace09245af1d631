"""`protect`: save the matching files before a step, and restore them after it.

A snapshot maps each path to its state. It covers the matching files and folders, their parent
folders, and the targets of protected symlinks (by absolute path, if outside the workspace).
"""

from __future__ import annotations

import json
import os
import posixpath
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from itertools import count
from pathlib import Path

from saage.config import saage_home
from saage.errors import StepError, is_exhaustion
from saage.files import PRIVATE_MODE, sync, writable_folder, write_new
from saage.runs.folder import sync_folder
from saage.values import head_and_tail
from saage.workspace.content_store import ContentStore, digest_of
from saage.workspace.disk import status_key
from saage.workspace.scan import is_settled
from saage.workspace.walk import CACHES, Walk, folders_above

# Tools write these as they run. They are covered only by a glob that names them.
_BY_PRODUCTS = {".git", ".hypothesis", *CACHES}
# `tests/` means the project's, not those of every package that a step installs.
_INSTALLED = {".venv", "venv", "node_modules"}
_JOURNAL = ".saage-changed.jsonl"
_UNREADABLE = "unreadable"  # in a state, in place of the digest

# By path: `file:MODE:DIGEST`, `folder:MODE`, `link:TARGET`, `special`, or empty for what is gone.
States = dict[str, str]


class Globs:
    """Gitignore-style globs. Paths are relative, with forward slashes."""

    def __init__(self, globs: Sequence[str]) -> None:
        from pathspec import GitIgnoreSpec

        lines = [re.sub(r"^(!?)\./", r"\1/", glob.strip()) for glob in globs]
        wanted = [line.rstrip("/") for line in lines if not line.startswith("!")]
        self._named = {part for line in wanted for part in line.split("/")}
        if ".." in self._named:
            raise StepError("protected", "a `protect` glob cannot reach outside the workspace")
        try:
            spec = GitIgnoreSpec.from_lines(lines)
        except (ValueError, re.error) as error:
            raise StepError("protected", f"a `protect` glob is malformed: {error}") from None
        self._anchored = [line.lstrip("/").split("/") for line in wanted if "/" in line]
        self._anywhere = len(self._anchored) < len(wanted)
        # A folder's path ends in a slash. This does not check `skips` for the folders above.
        self.match = lru_cache(2**17)(spec.match_file)

    def skips(self, folder: str) -> bool:
        parent, _, name = folder.rpartition("/")
        if name in self._named:
            return False
        inside_protected = name in _INSTALLED and parent and self.match(f"{parent}/")
        return name in _BY_PRODUCTS or (name in _INSTALLED and not inside_protected)

    def may_contain(self, folder: str) -> bool:
        return self._anywhere or any(_may_lead_into(glob, folder, True) for glob in self._anchored)

    def points_into(self, folder: str) -> bool:
        """Whether a glob names this folder or a path in it, and not just through `**`."""
        named = any(_may_lead_into(glob, folder, False) for glob in self._anchored)
        return named or self.match(f"{folder}/")


def _may_lead_into(glob: Sequence[str], folder: str, at_any_depth: bool) -> bool:
    for pattern, name in zip(glob, folder.split("/"), strict=False):
        if pattern == "**":
            return at_any_depth
        # Gitignore's escapes and classes differ from fnmatch's; let the full match decide those.
        if not (re.search(r"[\\\[]", pattern) or fnmatchcase(name, pattern)):
            return False
    return True


def matches(globs: Sequence[str], relative_path: str | os.PathLike[str]) -> bool:
    path, spec = posixpath.normpath(Path(relative_path).as_posix()), Globs(globs)
    return spec.match(path) and not any(map(spec.skips, _parents(path)))


def differences(old: States, new: States) -> States:
    return {p: new.get(p, "") for p in old.keys() | new.keys() if old.get(p) != new.get(p)}


def updated(states: States, changes: States) -> States:
    return {path: state for path, state in (states | changes).items() if state}


class ProtectedFiles:
    """The protected files of one workspace. Copies of their contents are stored under `keep`."""

    def __init__(self, workspace: Path, globs: Sequence[str], keep: Path) -> None:
        self.workspace, self.globs, self.keep = workspace.resolve(), globs, keep
        self._top, self._globs = os.path.join(self.workspace, ""), Globs(globs)
        self._roots = [self.workspace]  # and what protected links lead to
        self._read: dict[str, tuple[object, str]] = {}  # by path: a status, and the state it had

    def snapshot(self) -> States:
        """The current states. The files' contents are safely on disk when this returns."""
        for glob in self.globs:
            is_absolute = glob.startswith(f"{self.workspace}/")
            if is_absolute and not (self.workspace / glob.split("/")[1]).exists():
                message = f"write the `protect` glob {glob} relative to the workspace"
                raise StepError("protected", message)
        self.save(states := self.look())
        return dict(sorted(states.items()))

    def look(self, known: States | None = None) -> States:
        """The current states. With `known`, it follows only links whose targets are the same."""

        def may_follow(link: str) -> bool:
            return known is None or _has_same_target(self.workspace, known, link)

        states: States = {}
        roots = [self.workspace]
        with _as_step_error("read"):
            waiting = list(_covered_paths(self.workspace, self._globs, may_follow, [self.keep]))
            while waiting:
                path = waiting.pop()
                if not path or path in states or not (state := self.state(path)):
                    continue
                states[path] = state
                if (folder := path.rpartition("/")[0]) not in states and not os.path.isabs(path):
                    waiting.append(folder)
                if state.startswith("link:") and os.path.exists(self.workspace / path):
                    waiting.append(_link_target(self.workspace, path))
                    roots.append(self.workspace / waiting[-1])
        self._roots = roots
        return states

    def state(self, path: str) -> str:
        """A file is read again only if its status has changed."""
        place = path if os.path.isabs(path) else self._top + path
        try:
            found = os.lstat(place)
        except (FileNotFoundError, NotADirectoryError):
            return ""
        status = status_key(found)
        if (read := self._read.get(path)) and read[0] == status:
            return read[1]
        now = time.time_ns()
        state = _state(Path(place), found.st_mode)
        if os.name == "posix" and is_settled(status, now):  # on Windows, any time can be forged
            self._read[path] = status, state
        return state

    def save(self, states: States) -> None:
        from concurrent.futures import ThreadPoolExecutor

        sources = {
            state.rpartition(":")[2]: self.workspace / path
            for path, state in states.items()
            if state.startswith("file:") and not state.endswith(_UNREADABLE)
        }
        with _as_step_error("copied"):
            self.keep.mkdir(parents=True, exist_ok=True)
            store = ContentStore(self.keep)
            missing = sources.keys() - store.digests()
            with ThreadPoolExecutor(16) as pool:  # syncs made together share the disk's wait
                list(pool.map(lambda digest: store.put_file(sources[digest], digest), missing))
            sync_folder(self.keep)
            sync_folder(self.keep.parent)

    def restore(self, before: States, replaced: Path) -> list[str]:
        """Undo every change since `before`, and return the changed paths.

        `replaced` must be this step's own folder: it also remembers what was changed, so that a
        second call after a crash reports the same. Raises `StepError` if a file cannot be put back.
        """
        restorer = _Restorer(self, before, replaced)
        with _as_step_error("checked and restored"):
            restorer.restore_known()
            restorer.remove_new(self._globs)
        if restorer.lost:
            lost = ", ".join(sorted(restorer.lost))
            raise StepError("protected", f"protected files changed and cannot be restored: {lost}")
        return restorer.changed()

    def clean_up(self, before: States, replaced: Path) -> list[str]:
        """Like `restore` for files already found unchanged, but it never undoes a later edit."""
        with _as_step_error("checked and restored"):
            _remove_bytecode(self.workspace / path for path in before if path.endswith(".py"))
            return _Restorer(self, before, replaced).changed()

    def real(self, path: str) -> Path:
        place = self.workspace / path
        return Path(os.path.realpath(place.parent), place.name)

    def may_reach(self, files: Sequence[Path]) -> bool:
        return any(file.is_relative_to(root) for file in files for root in self._roots)

    def is_among(self, files: Sequence[Path]) -> Callable[[str], bool]:
        """A test for whether a path is one of these files, is inside one, or is a parent of one."""
        named, above = set(files), {folder for file in files for folder in file.parents}

        def test(path: str) -> bool:
            real = self.real(path)
            is_folder_above = real in above and self.state(path).partition(":")[0] in ("folder", "")
            return is_folder_above or not named.isdisjoint((real, *real.parents))

        return test


@contextmanager
def _as_step_error(done: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_exhaustion(error):
            raise
        why = head_and_tail(str(error), 500)
        raise StepError("protected", f"the protected files cannot be {done}: {why}") from None


class _Restorer:
    """Restores protected paths, and keeps a copy of whatever had replaced them."""

    def __init__(self, files: ProtectedFiles, before: States, replaced: Path):
        self.workspace, self.before, self.replaced = files.workspace, before, replaced
        self.store, self.state = ContentStore(files.keep), files.state
        self.links = {path for path, state in before.items() if state.startswith("link:")}
        self.lost: set[str] = set()
        self._has_same_target = partial(_has_same_target, self.workspace, before)

    def restore_known(self) -> None:
        # Parents first, and a link's target before all that is reached through the link.
        above = {path: self.links.intersection(_parents(path)) for path in self.before}
        for path in sorted(self.before, key=lambda path: (len(above[path]), path)):
            if not all(map(self._has_same_target, above[path])):
                self.lost.add(path)
                continue
            try:
                if (state := self.state(path)) != self.before[path]:
                    self._log_change(path)
                    self._restore(path, state)
            except OSError as error:
                if is_exhaustion(error):
                    raise
                self.lost.add(path)  # the others can still be put back

    def remove_new(self, globs: Globs) -> None:
        others = [self.store.folder, self.replaced]
        found = _covered_paths(self.workspace, globs, self._has_same_target, others)
        new = [path for path in found if path not in self.before]
        folders = {path for path in new if stat.S_ISDIR((self.workspace / path).lstat().st_mode)}
        for path in new:
            # A file that is also reached through a link may have gone already.
            if path not in folders and os.path.lexists(self.workspace / path):
                self._log_change(path)
                self._move_aside(path)
        _remove_bytecode(self.workspace / path for path in (*self.before, *new))
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # it contains files that are not protected
                (self.workspace / folder).rmdir()

    def changed(self) -> list[str]:
        journal = self.replaced / _JOURNAL
        lines = journal.read_text().split("\n") if journal.exists() else []
        return sorted({json.loads(line)[0] for line in lines if line.endswith('"]')})

    def _log_change(self, path: str) -> None:
        self.replaced.mkdir(parents=True, exist_ok=True)
        with (self.replaced / _JOURNAL).open("a") as journal:
            journal.write("\n" + json.dumps([path]))  # a torn line before it stays on its own
            journal.flush()
            sync(journal.fileno())
        sync_folder(self.replaced)

    def _restore(self, path: str, state: str) -> None:
        place = self.workspace / path
        kind, _, detail = self.before[path].partition(":")
        mode, _, digest = detail.partition(":")
        if kind == "special" or (kind == "file" and not self.store.is_intact(digest)):
            self.lost.add(path)
            return
        if state and not (kind == "folder" and state.startswith("folder:")):
            self._move_aside(path)
        place.parent.mkdir(parents=True, exist_ok=True)
        with writable_folder(place.parent):
            if kind == "link":
                place.symlink_to(detail)
            elif kind == "folder":
                place.mkdir(exist_ok=True)
            else:
                write_new(place, self.store.chunks(digest), mode=PRIVATE_MODE)
            if kind != "link":
                place.chmod(int(mode, 8))
            sync_folder(place.parent)

    def _move_aside(self, path: str) -> None:
        """Move it under `replaced`, never over or through something that is already there."""
        place, relative = self.workspace / path, Path(path).relative_to(Path(path).anchor)
        for attempt in count():
            target = self.replaced.resolve() / (f"again-{attempt}" if attempt else "") / relative
            if not os.path.lexists(target) and os.path.realpath(target) == str(target):
                with suppress(FileExistsError, NotADirectoryError):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    break
        mode = place.lstat().st_mode
        if stat.S_ISDIR(mode) or (stat.S_ISREG(mode) and not os.access(place, os.R_OK | os.W_OK)):
            place.chmod(mode | (0o700 if stat.S_ISDIR(mode) else 0o600))
        with writable_folder(place.parent):
            if stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode):
                shutil.move(place, target)
            else:  # a pipe or a socket has no content, and cannot be copied
                place.unlink()


def _remove_bytecode(paths: Iterable[Path]) -> None:
    """Python trusts a .pyc whose recorded mtime and size match, and those are easy to forge."""
    modules: dict[Path, set[str]] = {}
    for path in paths:
        if path.suffix == ".py":
            modules.setdefault(path.parent / "__pycache__", set()).add(path.name.partition(".")[0])
    for cache, names in modules.items():
        if cache.is_symlink():
            with writable_folder(cache.parent):
                cache.unlink()
        elif cache.is_dir():
            with writable_folder(cache):
                for compiled in cache.glob("*.pyc"):
                    if compiled.name.partition(".")[0] in names and not compiled.is_dir():
                        compiled.unlink(missing_ok=True)
            with suppress(OSError):  # it caches other modules too
                cache.rmdir()


def _covered_paths(
    workspace: Path, globs: Globs, may_follow: Callable[[str], bool], others: Sequence[Path]
) -> Iterator[str]:
    """The matching files, links and folders, and the links that a glob passes through."""
    ours = {os.path.realpath(path) for path in (*others, saage_home())}
    # `trail` holds the real folders that links were followed from, so that a loop is not entered.
    tree: Walk[tuple[str, tuple[str, ...]]] = Walk(str(workspace), ("", (str(workspace),)))
    for real_folder, (prefix, trail), entries in tree:
        for entry in entries:
            path = prefix + entry.name
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            if not is_folder:
                if globs.match(path) and entry.name != ".git":
                    yield path
            elif globs.skips(path) or entry.path in ours:
                continue
            elif not entry.is_symlink():
                if globs.match(f"{path}/"):
                    yield path
                if globs.may_contain(path):
                    tree.enter(entry.path, (f"{path}/", trail))
            elif globs.points_into(path):
                yield path
                real = os.path.realpath(entry)
                circles = any(Path(seen).is_relative_to(real) for seen in (*trail, real_folder))
                if may_follow(path) and not circles:
                    tree.enter(real, (f"{path}/", (*trail, real_folder)))


def _parents(path: str) -> list[str]:
    """The nearest first. The folders above a target outside the workspace are not protected."""
    return [] if os.path.isabs(path) else list(folders_above(path))


def _link_target(workspace: Path, link: str) -> str:
    real = Path(os.path.realpath(workspace / link))
    if real == workspace:
        return ""
    return (real.relative_to(workspace) if real.is_relative_to(workspace) else real).as_posix()


def _has_same_target(workspace: Path, before: States, link: str) -> bool:
    return before.get(link, "").startswith("link:") and _link_target(workspace, link) in before


def _state(path: Path, mode: int) -> str:
    if stat.S_ISLNK(mode):
        return f"link:{os.readlink(path)}"
    if stat.S_ISDIR(mode):
        return f"folder:{stat.S_IMODE(mode):o}"
    if stat.S_ISREG(mode):
        return f"file:{stat.S_IMODE(mode):o}:{digest_of(path) or _UNREADABLE}"
    return "special"
