"""What a git tree cannot store: non-default permissions, and empty folders."""

from __future__ import annotations

import os
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from saage.workspace.disk import as_prefix, is_obstructed
from saage.workspace.walk import CACHES, Ignores, Walk, folders_above

Modes = dict[str, int]  # by path; a folder's ends in `/`
_NEVER_WALKED = {".git", ".venv", *CACHES}


def with_executable(mode: int, is_executable: bool) -> int:
    if bool(mode & 0o100) == is_executable:
        return mode
    return mode | (mode & 0o444) >> 2 if is_executable else mode & ~0o111


def folders_of(names: Iterable[str]) -> set[str]:
    nearest = {name.rpartition("/")[0] + "/" for name in names} - {"/"}
    return {f"{folder}/" for path in nearest for folder in folders_above(path)}


def empty_folders(
    top: Path, start: Path, names: set[str], excluded: Collection[str]
) -> Iterator[str]:
    """The unignored empty folders under `start`. `names` are the files that git would add."""
    full, is_ignored = folders_of(names), Ignores(top)
    tree = Walk(str(top / start), as_prefix(start))
    for _, prefix, found in tree:
        if not (entries := list(found)) and prefix:
            yield prefix
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                path = prefix + entry.name
                is_excluded = entry.name in _NEVER_WALKED or path in excluded
                if f"{path}/" in full or not (is_excluded or is_ignored(path, True)):
                    tree.enter(entry.path, f"{path}/")


def read_modes(top: Path, names: set[str], folders: set[str], usual: int) -> Modes:
    """The modes of `folders`, and any non-default modes of the files and their parents."""
    modes = {}
    for path, mode in _found(top, names | folders_of(names | folders)):
        # saage must be able to fill and empty a folder.
        mode = mode & 0o777 | (0o700 if path.endswith("/") else 0)
        if path in folders or mode != with_executable(usual, bool(mode & 0o100)):
            modes[path] = mode
    return modes


def write_modes(top: Path, paths: Iterable[str], modes: Modes, usual: int) -> None:
    """Set the modes of `paths`, and create any missing folder that has an entry in `modes`."""
    paths = set(paths)
    for folder in sorted(path for path in paths & modes.keys() if path.endswith("/")):
        if not is_obstructed(top, folder):
            with suppress(FileExistsError, NotADirectoryError):
                (top / folder).mkdir(parents=True)
    for path, mode in _found(top, paths):
        wanted = with_executable(modes.get(path, usual), bool(mode & 0o100))
        if mode & 0o777 != wanted and not is_obstructed(top, path):
            with suppress(PermissionError):  # another user's file, or a file system without modes
                os.chmod(top / path, mode & 0o7000 | wanted)


def changed_modes(old: Modes, new: Modes) -> set[str]:
    return {path for path, _ in old.items() ^ new.items()}


def merged_modes(base: Modes, ours: Modes, theirs: Modes) -> Modes:
    """If both sides changed a mode, keep only the permissions that both grant."""
    merged = dict(ours)
    for path in changed_modes(base, theirs):
        if path in ours and ours[path] != base.get(path):
            merged[path] &= theirs.get(path, 0o777)
        elif path in theirs:
            merged[path] = theirs[path]
        else:
            merged.pop(path, None)
    return merged


def _found(top: Path, paths: Iterable[str]) -> Iterator[tuple[str, int]]:
    """The paths that exist with the right type (a folder's ends in `/`), with their modes."""
    start = os.path.join(top, "")
    for path in paths:
        try:
            mode = os.lstat(start + path.rstrip("/")).st_mode
        except OSError:
            continue
        if stat.S_ISDIR(mode) if path.endswith("/") else stat.S_ISREG(mode):
            yield path, mode
