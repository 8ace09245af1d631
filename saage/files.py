"""Syncing a file, replacing one whole, and deleting a tree whatever its modes."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path


def sync(descriptor: int) -> None:
    """Get a file or a folder onto the disk. On macOS, `fsync` stops at the drive's cache."""
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # as on a share
                raise
    os.fsync(descriptor)


def write_whole(path: Path, data: bytes) -> None:
    """Readers see the old content or the new, never a part, even after a power cut."""
    draft = path.with_name(f".{os.urandom(6).hex()}")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            sync(file.fileno())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def remove(path: Path, *, must: bool = False) -> None:
    """Delete whatever is there, read-only or not, and follow no link. With `must`, or raise."""
    if path.is_symlink() or not path.is_dir():
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
        return
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        path.chmod(stat.S_IRWXU)
        for folder, folders, files in os.walk(path):
            for name in folders + (files if os.name == "nt" else []):
                if not os.path.islink(inner := os.path.join(folder, name)):
                    with suppress(OSError):
                        os.chmod(inner, stat.S_IRWXU)
        shutil.rmtree(path, ignore_errors=not must)
