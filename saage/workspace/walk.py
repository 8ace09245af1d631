"""Walks a tree of files: all of it, or what git would not ignore.

Every run imports this file, so what only some walks need is imported where it is used.
"""

from __future__ import annotations

import os
import re
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from saage.config import saage_home
from saage.errors import is_exhaustion

if TYPE_CHECKING:
    from tempfile import TemporaryDirectory

CACHES = frozenset({"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"})
_NEVER_WALKED = frozenset({".git", "__pycache__", "node_modules"})
_NOT_RESULTS = frozenset({"__pycache__", "node_modules", "site-packages"})
MOST_WRITTEN, _WRITTEN_SECONDS = 200, 0.25  # a run's summary is not worth a long wait
_LARGEST_RULES = 1024 * 1024
_MATCH_SECONDS = 2.0

T = TypeVar("T")
_Test = Callable[[str], object]


class Walk(Generic[T]):
    """Yields `top`, and then each folder that the caller enters, breadth first.

    Each folder comes with the state that it was entered with, and its entries. A folder that is
    missing or forbidden has no entries; with `lenient`, other errors are treated the same way.
    Running out of descriptors or memory always raises, since the folder may have files.
    """

    def __init__(self, top: str, state: T, *, lenient: bool = False) -> None:
        self._waiting = deque([(top, state)])
        self._lenient = lenient

    def enter(self, folder: str, state: T) -> None:
        self._waiting.append((folder, state))

    def __iter__(self) -> Iterator[tuple[str, T, Iterator[os.DirEntry[str]]]]:
        while self._waiting:
            folder, state = self._waiting.popleft()
            yield folder, state, self._entries(folder)

    def _entries(self, folder: str) -> Iterator[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as entries:
                yield from entries
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass
        except OSError as error:
            if is_exhaustion(error) or not self._lenient:
                raise


def walk_all(top: Path, skipped: Collection[str] = ()) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each entry, ignored or not, with its path from `top`. Names in `skipped` are left out."""
    tree = Walk(str(top), "")
    for _, prefix, entries in tree:
        for entry in entries:
            if entry.name not in skipped:
                yield prefix + entry.name, entry
                if entry.is_dir(follow_symlinks=False):
                    tree.enter(entry.path, f"{prefix}{entry.name}/")


def files_under(top: Path, skipped: Collection[str] = ()) -> Iterator[str]:
    """The files and links of `walk_all`."""
    return (name for name, e in walk_all(top, skipped) if not e.is_dir(follow_symlinks=False))


def files_written(workspace: str, since: float, venv: str) -> tuple[tuple[str, ...], bool]:
    """Files changed since that time, for a run's summary, and whether there may be more."""
    skipped = {venv, str(saage_home())}
    found: list[str] = []
    give_up = time.monotonic() + _WRITTEN_SECONDS
    tree = Walk(workspace, None, lenient=True)
    try:
        for entry in (entry for _, _, entries in tree for entry in entries):
            if len(found) >= MOST_WRITTEN or time.monotonic() > give_up:
                return tuple(sorted(found)), True
            if entry.is_dir(follow_symlinks=False):
                hidden = entry.name.startswith(".") and entry.name != ".github"
                if not (hidden or entry.name in _NOT_RESULTS or entry.path in skipped):
                    tree.enter(entry.path, None)
            elif _is_changed(entry, since):
                found.append(os.path.relpath(entry.path, workspace))
    except OSError:  # the run must still be able to end
        return tuple(sorted(found)), True
    return tuple(sorted(found)), False


def _is_changed(entry: os.DirEntry[str], since: float) -> bool:
    try:
        return entry.stat(follow_symlinks=False).st_mtime >= since
    except (FileNotFoundError, PermissionError):
        return False


def walk(
    start: Path, workspace: Path, hidden: Path | None
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each entry that no ignore file names, with its path from `start`. It needs no git."""
    top, skipped = _slashed(start), hidden and _slashed(hidden).casefold()
    os.scandir(top).close()  # the folder that was asked for must be readable
    tree = Walk(top, _inherited(start, workspace), lenient=True)
    for folder, rules, found in tree:
        entries = {entry.name: entry for entry in found}
        if "pyvenv.cfg" in entries and folder != top:
            continue
        if ".git" in entries or ".gitignore" in entries:
            rules = _rules_of(folder) + ([] if ".git" in entries else rules)
        for name in sorted(entries.keys() - _NEVER_WALKED):
            entry = entries[name]
            is_folder = entry.is_dir(follow_symlinks=False)
            last = name + "/" if is_folder else name
            path = folder + last
            if _ignored(rules, path, last) or (is_folder and path.casefold() == skipped):
                continue
            yield path[len(top) :], entry
            if is_folder:
                tree.enter(path, rules)


class _Rules:
    """One ignore file. Paths are absolute, with `/`, which also ends a folder's."""

    def __init__(self, folder: str, lines: list[str]) -> None:
        self._cut = len(folder)
        self._rules: list[tuple[_Test, bool]] = []
        by_name, by_path = [], []
        for line in reversed(lines):
            if rule := _translate(line):
                pattern, ignore = rule
                self._rules.append((_test(pattern), ignore))
                if "/" in line.rstrip().rstrip("/"):
                    by_path.append(pattern)
                else:
                    by_name.append(pattern.replace("^(?:.+/)?", "", 1))
        # Most files match no rule, and these two find that out at once.
        self._any_name = _test("|".join(by_name) or "(?!)")
        self._any_path = _test("|".join(by_path) or "(?!)")

    def ignores(self, path: str, name: str) -> bool | None:
        relative = path[self._cut :]
        if self._any_name(name) or self._any_path(relative):
            return next((ignore for rule, ignore in self._rules if rule(relative)), None)
        return None


def _test(pattern: str) -> _Test:
    """The test raises TimeoutError rather than hang, as a glob with many stars can."""
    import regex

    return partial(regex.compile(pattern, regex.S).match, concurrent=False, timeout=_MATCH_SECONDS)


def _translate(line: str) -> tuple[str, bool] | None:
    """A rule's regex, and whether a match means ignored. It does not match a folder's contents."""
    import regex
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

    try:
        # `folder/**` matches only the folder's contents; pathspec would match the folder too.
        line = re.sub(r"/\*\*(/?)\s*$", r"/**/*\1", line)
        pattern, ignore = GitIgnoreSpecPattern.pattern_to_regex(line)
        if not isinstance(pattern, str):
            return None
        pattern = pattern.replace("(?:(?P<ps_d>/)|$)", "/?$").replace("(?P<ps_d>/)", "/$")
        if pattern == "/$":  # `*/`
            pattern = ".+/$"
        return regex.compile(pattern, regex.S).pattern, bool(ignore)
    except (ValueError, regex.error):
        return None  # git also skips a rule that it cannot read


def _rules_of(folder: str) -> list[_Rules]:
    """The ignore rules in `folder`, highest priority first."""
    found = []
    for name in (".gitignore", ".git/info/exclude"):
        if os.path.isfile(folder + name) and os.access(folder + name, os.R_OK):
            with open(folder + name, encoding="utf-8-sig", errors="surrogateescape") as file:
                found.append(_compiled(folder, file.read(_LARGEST_RULES)))
    return found


@lru_cache(1024)
def _compiled(folder: str, text: str) -> _Rules:
    return _Rules(folder, text.split("\n"))


def _ignored(rules: list[_Rules], path: str, name: str) -> bool:
    for each in rules:
        if (verdict := each.ignores(path, name)) is not None:
            return verdict
    return False


def _slashed(folder: Path) -> str:
    return folder.as_posix().rstrip("/") + "/"


def _inherited(start: Path, workspace: Path) -> list[_Rules]:
    """The rules of the folders above `start`, except those that ignore `start` itself."""
    line = [start, *start.parents]
    top = repository_top(start) or workspace
    rules: list[_Rules] = []
    for folder in reversed(line[: line.index(top)] if top in line else []):
        rules = _rules_of(_slashed(folder.parent)) + rules
        path = _slashed(folder)
        if _ignored(rules, path, folder.name + "/") or _ignored(rules, path + "\0", "\0"):
            rules = []
    return rules


class Ignores:
    """Whether git would ignore a path under `top`, or it is an installed environment.

    It asks git only for the user's global rules and the tracked files, and only once.
    """

    def __init__(self, top: Path) -> None:
        self._top = top
        self._is_repository = repository_top(top) is not None
        self._folders: dict[str, list[_Rules] | None] = {}  # None: it is ignored as a whole

    def reload(self) -> None:
        self._folders.clear()

    def __call__(self, path: str, is_folder: bool) -> bool:
        return self._matches(path, is_folder) and path not in self._tracked

    def _matches(self, path: str, is_folder: bool) -> bool:
        folder, _, name = path.rpartition("/")
        rules, absolute = self._rules_in(folder), _slashed(self._top) + path
        if rules is None or (is_folder and is_installed(absolute)):
            return True
        end = "/" if is_folder else ""
        return _ignored(rules, absolute + end, name + end)

    def _rules_in(self, folder: str) -> list[_Rules] | None:
        if folder not in self._folders:
            absolute = _slashed(self._top / folder)
            if not folder:
                outer: list[_Rules] | None = _inherited(self._top, self._top) + self._global
            elif self._matches(folder, True):
                outer = None
            else:
                is_nested = os.path.lexists(absolute + ".git")
                outer = self._global if is_nested else self._rules_in(folder.rpartition("/")[0])
            self._folders[folder] = None if outer is None else _rules_of(absolute) + outer
        return self._folders[folder]

    @cached_property
    def _global(self) -> list[_Rules]:
        if not self._is_repository:
            return []
        from saage.workspace.git import UserGit

        rules = UserGit(self._top).global_ignore_rules(self._top)
        return [_compiled(_slashed(self._top), os.fsdecode(rules))] if rules else []

    @cached_property
    def _tracked(self) -> set[str]:
        """The tracked files and their parent folders."""
        if not self._is_repository:
            return set()
        from saage.workspace.git import GitError, UserGit

        try:
            names = UserGit(self._top).names("ls-files")
        except GitError:
            return set()
        return {each for name in names for each in (name, *folders_above(name))}


class BadGlob(ValueError):
    pass


def glob_test(glob: str | None) -> Callable[[str], bool]:
    """A test of a relative path. Globs are gitignore's, with `{a,b}` as well."""
    if not glob:
        return lambda path: True
    globs = [glob.removeprefix("./")]
    while len(globs) <= 100 and (braces := re.search(r"\{([^{}]*)\}", globs[0])):
        before, after = globs.pop(0)[: braces.start()], braces.string[braces.end() :]
        globs += [before + choice + after for choice in braces[1].split(",")]
    rules = [(_test(rule[0]), rule[1]) for each in globs if (rule := _translate(each))]
    if len(rules) < len(globs) or len(globs) > 100:
        raise BadGlob(f"'{glob}' is not a usable glob; write one such as *.py or src/**/*.ts")
    return lambda path: any(bool(rule(path)) == wanted for rule, wanted in rules)


class Found(NamedTuple):
    entry: os.DirEntry[str]
    is_ignored: bool  # by git, or as a virtual environment; the walk does not enter it
    top: str  # the root of the repository whose ignore rules apply here


class GitWalker:
    """Asks git what is ignored, so that tracked files and the user's global rules count too.

    It leaves out caches and the paths in `skipped`, which the caller may add to during a walk.
    """

    def __init__(self, skipped: Collection[str] = ()) -> None:
        self._skipped = skipped

    def walk(self, top: str, *, with_git: bool) -> Iterator[Found]:
        tree = Walk(top, (top, self._ignored(top)))
        for folder, (base, ignored), found in tree:
            entries = list(filter(self._is_wanted, found))
            if folder != top and any(entry.name == ".git" for entry in entries):
                base, ignored = folder, self._ignored(folder)
            for entry in entries:
                if entry.name == ".git" and not with_git:
                    continue
                is_folder = entry.is_dir(follow_symlinks=False)
                is_ignored = entry.path in ignored or (is_folder and is_venv(entry.path))
                yield Found(entry, is_ignored, base)
                if is_folder and not is_ignored and entry.path not in self._skipped:
                    tree.enter(entry.path, (base, ignored))

    def everything(self, top: str) -> Iterator[os.DirEntry[str]]:
        """Everything under `top`, ignored or not, except the contents of virtual environments."""
        tree = Walk(top, None)
        for _, _, entries in tree:
            for entry in filter(self._is_wanted, entries):
                yield entry
                if entry.is_dir(follow_symlinks=False) and not is_venv(entry.path):
                    tree.enter(entry.path, None)

    def close(self) -> None:
        if "_empty_repository" in vars(self):
            self._empty_repository.cleanup()

    def _is_wanted(self, entry: os.DirEntry[str]) -> bool:
        return entry.name not in CACHES and entry.path not in self._skipped

    def _ignored(self, folder: str) -> set[str]:
        from saage.workspace.git import GitError, UserGit

        try:
            names = UserGit(Path(folder)).ignored()
        except GitError:
            names = ["./"]
        if "./" in names:  # it is in no repository, so only its .gitignore files count
            options = ("--git-dir", self._empty_repository.name, "--work-tree", ".")
            names = UserGit(Path(folder), options=options).ignored()
        return {os.path.normpath(os.path.join(folder, name)) for name in names}

    @cached_property
    def _empty_repository(self) -> TemporaryDirectory[str]:
        from tempfile import TemporaryDirectory

        from saage.workspace.git import UserGit

        folder = TemporaryDirectory(prefix="saage-")
        UserGit(Path(folder.name))("init", "--quiet", "--bare", "--template=")
        return folder


def repository_top(folder: Path) -> Path | None:
    """The nearest folder that has a `.git`, from `folder` up."""
    return next((f for f in (folder, *folder.parents) if os.path.exists(f / ".git")), None)


def is_installed(folder: str) -> bool:
    return os.path.basename(folder) == "node_modules" or is_venv(folder)


def is_venv(path: str) -> bool:
    return any(os.path.exists(os.path.join(path, mark)) for mark in ("pyvenv.cfg", "conda-meta"))


def folders_above(path: str) -> Iterator[str]:
    """The parent folders of a relative path, nearest first."""
    while path := path.rpartition("/")[0]:
        yield path
