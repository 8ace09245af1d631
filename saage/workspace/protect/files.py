"""The state of a path as text, and durable copies of files, named by their content."""

from __future__ import annotations

import hashlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

from saage.files import sync

_CHUNK = 2**20


def state(path: Path) -> str:
    """`file:MODE:DIGEST`, `folder:MODE`, `link:TARGET`, `special`, or empty if nothing is there."""
    try:
        mode = path.lstat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return ""
    if stat.S_ISLNK(mode):
        return f"link:{os.readlink(path)}"
    if stat.S_ISDIR(mode):
        return f"folder:{stat.S_IMODE(mode):o}"
    return f"file:{stat.S_IMODE(mode):o}:{digest(path)}" if stat.S_ISREG(mode) else "special"


def digest(path: Path) -> str:
    hasher = hashlib.sha256()
    try:
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(_CHUNK):
                hasher.update(chunk)
    except (PermissionError, FileNotFoundError):
        return "unreadable"
    return hasher.hexdigest()


def save(path: Path, keep: Path) -> None:
    """The copy appears whole and rightly named, even if another step is writing the file."""
    descriptor, partial = tempfile.mkstemp(dir=keep)
    os.close(descriptor)
    try:
        copy_durably(path, Path(partial))
        os.replace(partial, keep / digest(Path(partial)))
    finally:
        Path(partial).unlink(missing_ok=True)


def copy_durably(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
    with target.open("r+b") as file:
        sync(file.fileno())
