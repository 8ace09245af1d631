"""Landlock, with which a Linux thread gives up writing, for itself and all that it starts."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _SET_NO_NEW_PRIVS = 1, 1, 38
# A right that a ruleset does not name stays as it was: reading, running, ioctl and the network.
_WRITE_FILE, _READ_DIR, _TRUNCATE = 1 << 1, 1 << 3, 1 << 14
_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 14))  # REMOVE_DIR to MAKE_SYM, and REFER

_libc = ctypes.CDLL(None, use_errno=True)


def problem(folder: str) -> str | None:
    """Why commands cannot be confined to `folder`."""
    try:
        if _version() < 2:  # version 1 forbids every move between folders, which breaks most builds
            return "it needs Linux 5.19 or later"
    except OSError as error:
        return f"Landlock is not available ({error.strerror})"
    try:  # on some shared file systems, such as 9p, a rule opens nothing
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_restrict, [folder], _READ_DIR).result()
            os.close(thread.submit(os.open, folder, os.O_DIRECTORY).result())
    except FileNotFoundError:
        return None  # no command can start there
    except OSError as error:
        return f"Landlock does not work in {folder} ({error.strerror})"
    return None


def confined_thread(writable: Iterable[str]) -> ThreadPoolExecutor:
    """A thread that can write only under these paths. It ends when it is no longer referred to."""
    rights = _WRITE_FILE | _CHANGE_FOLDER | (_TRUNCATE if _version() >= 3 else 0)
    thread = ThreadPoolExecutor(1)
    thread.submit(_restrict, writable, rights).result()
    return thread


def _restrict(paths: Iterable[str], rights: int) -> None:
    ruleset = _call("syscall", _CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    try:
        for path in paths:
            with suppress(FileNotFoundError):
                _allow(ruleset, path, rights if os.path.isdir(path) else rights & ~_CHANGE_FOLDER)
        _call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)  # Landlock demands it; it disables sudo
        _call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    file = os.open(path, os.O_PATH)
    try:
        _call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, file), 0)
    finally:
        os.close(file)


def _version() -> int:
    return _call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION)


def _call(function: str, *arguments: int | bytes) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = getattr(_libc, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
