"""Walks a tree as git would see it, whether or not it is a repository."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from saage.errors import is_exhaustion

_NEVER_WALKED = frozenset({".git", "__pycache__", "node_modules"})
_LARGEST_RULES = 1024 * 1024
_MATCH_SECONDS = 2.0

_Test = Callable[[str], object]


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
    """It raises TimeoutError rather than hang, as a glob with many stars can on a long name."""
    import regex

    return partial(regex.compile(pattern, regex.S).match, concurrent=False, timeout=_MATCH_SECONDS)


def _translate(line: str) -> tuple[str, bool] | None:
    """A rule that matches an entry itself; what lies in an ignored folder is never reached."""
    import regex
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

    try:
        # `folder/**` is what lies in the folder; pathspec would take in the folder too.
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
    """Those that `folder` itself adds, the stronger first."""
    found = []
    for name in (".gitignore", ".git/info/exclude"):
        if os.path.isfile(folder + name) and os.access(folder + name, os.R_OK):
            with open(folder + name, encoding="utf-8-sig", errors="surrogateescape") as file:
                found.append(_Rules(folder, file.read(_LARGEST_RULES).split("\n")))
    return found


def _ignored(rules: list[_Rules], path: str, name: str) -> bool:
    for each in rules:
        if (verdict := each.ignores(path, name)) is not None:
            return verdict
    return False


def _slashed(folder: Path) -> str:
    return folder.as_posix().rstrip("/") + "/"


def _inherited(start: Path, workspace: Path) -> list[_Rules]:
    """The rules of the folders above `start`. Asking for an ignored folder sets them aside."""
    line = [start, *start.parents]
    top = next((f for f in line if os.path.lexists(f / ".git")), workspace)
    rules: list[_Rules] = []
    for folder in reversed(line[: line.index(top)] if top in line else []):
        rules = _rules_of(_slashed(folder.parent)) + rules
        path = _slashed(folder)
        if _ignored(rules, path, folder.name + "/") or _ignored(rules, path + "\0", "\0"):
            rules = []
    return rules


def walk(
    start: Path, workspace: Path, hidden: Path | None
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each entry with its path from `start`, shallow ones first. Links are not followed."""
    top, skipped = _slashed(start), hidden and _slashed(hidden).casefold()
    queue = deque([(top, _inherited(start, workspace))])
    while queue:
        folder, rules = queue.popleft()
        try:
            with os.scandir(folder) as scan:
                entries = {entry.name: entry for entry in scan}
        except OSError as error:
            if folder == top or is_exhaustion(error):
                raise
            continue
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
                queue.append((path, rules))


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
