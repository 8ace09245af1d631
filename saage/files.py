"""Writes files durably and atomically, and deletes trees whatever their modes."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PRIVATE_MODE = 0o600
_CHUNK_BYTES = 2**20


def current_folder() -> str | None:
    """None if it has been deleted, which must not stop a run that does not need it."""
    with suppress(FileNotFoundError):
        return os.getcwd()
    return None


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


def sync_disk_of(folder: Path) -> None:
    """Quicker than syncing many files one by one. On Linux it waits for no other disk or share."""
    if sys.platform == "linux":
        import ctypes

        descriptor = os.open(folder, os.O_RDONLY)
        try:
            ctypes.CDLL(None).syncfs(descriptor)
        finally:
            os.close(descriptor)
    elif sys.platform != "win32":
        os.sync()


def write_whole(
    path: Path,
    content: bytes | Iterable[bytes],
    *,
    mode: int | None = None,
    owner: tuple[int, int] | None = None,
    mtime_ns: int | None = None,
    durable: bool = True,
    draft_name: str | None = None,
) -> None:
    """Readers see the old content or the new, never a part; if `durable`, even after a power cut.

    With a fixed `draft_name`, a second try clears the draft that a killed one left.
    """
    draft = path.with_name(draft_name or f".saage-{os.urandom(6).hex()}")
    try:
        if draft_name:
            draft.unlink(missing_ok=True)
        write_new(draft, content, mode=mode, owner=owner, durable=durable)
        if mtime_ns is not None:
            os.utime(draft, ns=(mtime_ns, mtime_ns))
        os.replace(draft, path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def write_new(
    path: Path,
    content: bytes | Iterable[bytes],
    *,
    mode: int | None = None,
    owner: tuple[int, int] | None = None,
    attributes_of: Path | None = None,
    durable: bool = True,
) -> None:
    """Create a file. With a `mode`, it is private until it is whole. `owner` is a uid and a gid."""
    first_mode = 0o666 if mode is None else PRIVATE_MODE
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, first_mode)) as file:
        file.writelines([content] if isinstance(content, bytes) else content)
        file.flush()
        if owner and hasattr(os, "chown"):
            for uid, gid in ((-1, owner[1]), (owner[0], -1)):
                with suppress(OSError):  # only root may give a file away
                    os.chown(path, uid, gid)
        if attributes_of:  # before the mode, which may forbid it
            _copy_attributes(attributes_of, path)
        if mode is not None and mode != PRIVATE_MODE:
            with suppress(PermissionError):  # a file system without modes
                path.chmod(mode)
        if durable:
            sync(file.fileno())


def _copy_attributes(source: Path, target: Path) -> None:
    """Extended attributes and access lists, as far as the system allows."""
    if sys.platform == "darwin":
        import ctypes

        acl_and_xattr = 0b101
        ctypes.CDLL(None).copyfile(bytes(source), bytes(target), None, acl_and_xattr)
    elif sys.platform == "linux":
        with suppress(OSError):
            for name in sorted(os.listxattr(source), reverse=True):  # `user.*` needs write access
                # These vouch for the old content, and a write in place would void them too.
                if name not in ("security.capability", "security.ima", "security.evm"):
                    with suppress(OSError):
                        os.setxattr(target, name, os.getxattr(source, name))


def read_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


@contextmanager
def writable_folder(folder: Path) -> Iterator[None]:
    """Lift a folder's lack of permissions for a while."""
    if os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        yield
        return
    mode = folder.stat().st_mode
    folder.chmod(mode | 0o700)
    try:
        yield
    finally:
        folder.chmod(mode)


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
