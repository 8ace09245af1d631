"""A folder's files as plain values, to compare byte for byte."""

import os
import stat
from pathlib import Path


def tree(top, skipped=(".git",)):
    """By path: the mode, and a file's bytes or a link's target."""
    found = {}
    for folder, folders, files in os.walk(top):
        folders[:] = [name for name in folders if name not in skipped]
        for path in (Path(folder, name) for name in (*folders, *files) if name not in skipped):
            mode = path.lstat().st_mode
            content = os.readlink(path) if path.is_symlink() else None
            content = path.read_bytes() if stat.S_ISREG(mode) else content
            found[path.relative_to(top).as_posix()] = oct(mode), content
    return found
