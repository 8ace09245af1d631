"""Small helpers for paths and files. Relative paths use `/` on every system."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from saage.runs.folder import sync_folder
from saage.workspace.walk import folders_above

Status = tuple[int, int, int, int, int, int]
status_key = attrgetter("st_mode", "st_size", "st_mtime_ns", "st_ctime_ns", "st_dev", "st_ino")


def status_of(path: str | Path) -> Status | None:
    try:
        status: Status = status_key(os.lstat(path))
    except OSError:
        return None
    return status


def as_prefix(folder: Path) -> str:
    """`a/b` becomes `a/b/`, and `.` becomes the empty string."""
    return "".join(f"{part}/" for part in folder.parts)


def is_under(path: str, folders: Collection[str]) -> bool:
    return path in folders or any(folder in folders for folder in folders_above(path))


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def is_file_or_link(path: Path) -> bool:
    return path.is_symlink() or path.is_file()


def is_obstructed(top: Path, path: str) -> bool:
    """Whether a file or a link is where one of the path's parent folders should be."""
    return any(is_file_or_link(top / folder) for folder in folders_above(path))


def write_link(path: Path, target: str, draft_name: str) -> None:
    """Atomically replace `path` with a symlink."""
    draft = path.with_name(draft_name)
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    draft.replace(path)


def sync_parents(top: Path, paths: Iterable[str]) -> None:
    for folder in {(top / path).parent for path in paths}:
        with suppress(OSError):
            sync_folder(folder)


def remove_empty_parents(top: Path, path: str, kept: Collection[str] = ()) -> None:
    """It stops at a folder in `kept`, whose paths end in `/`."""
    with suppress(OSError):
        for folder in folders_above(path):
            if f"{folder}/" in kept:
                break
            (top / folder).rmdir()
