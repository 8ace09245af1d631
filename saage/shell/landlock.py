"""Landlock, with which a Linux thread gives up writing or reading, for itself and all it starts.

confine.py imports this file before each command, so it imports little, and nothing of saage's.
"""

import ctypes
import os
import struct

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _SET_NO_NEW_PRIVS = 1, 1, 38
# A right that a ruleset does not name stays as it was: reading, running, ioctl and the network.
_WRITE_FILE, _READ_FILE, _READ_DIR, _REFER, _TRUNCATE = 1 << 1, 1 << 2, 1 << 3, 1 << 13, 1 << 14
_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 14))  # REMOVE_DIR to MAKE_SYM, and REFER

_libc = ctypes.CDLL(None, use_errno=True)


def problem(folder: str) -> str | None:
    """Why commands cannot be confined to `folder`."""
    from concurrent.futures import ThreadPoolExecutor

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


def allow_writing(paths: list[str]) -> None:
    """From now on, this thread can write only under these paths."""
    _restrict(paths, _WRITE_FILE | _CHANGE_FOLDER | (_TRUNCATE if _version() >= 3 else 0))


def allow_reading(paths: list[str]) -> None:
    _restrict(paths, _READ_FILE | _REFER)  # a ruleset without REFER forbids moves between folders


def _restrict(paths: list[str], rights: int) -> None:
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    try:
        for path in filter(os.path.exists, paths):
            _allow(ruleset, path, rights if os.path.isdir(path) else rights & ~_CHANGE_FOLDER)
        call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)  # Landlock demands it; it disables sudo
        call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        file = os.open(path, os.O_PATH)
    except FileNotFoundError:  # as files in /tmp come and go
        return
    try:
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, file), 0)
    finally:
        os.close(file)


def _version() -> int:
    return call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION)


def call(function: str, *arguments: int | bytes) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = getattr(_libc, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
