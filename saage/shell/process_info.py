"""What a POSIX system shows of a process. On Linux it is read from /proc, which is quick."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

LINUX = sys.platform == "linux"


def is_left_by(pid: int, shell: int) -> bool:
    """Whether it is in the shell's session or, as a daemon may, still holds the shell's pipes."""
    if (session := session_of(pid)) is None:
        return False
    if session == shell:  # what a command left is an orphan; a child waits for the next command
        return stat_fields(pid)[1:2] != [b"%d" % shell]
    # While a subshell waits for the next command, the shell's stderr is at 3, and /dev/null at 2.
    pipes = {file for file in _open_files(shell, "123") if file.startswith("pipe:")}
    with suppress(OSError):
        return not pipes.isdisjoint(_open_files(pid, os.listdir(f"/proc/{pid}/fd")))
    return False


def _open_files(pid: int, descriptors: Iterable[str]) -> Iterator[str]:
    for number in descriptors:
        with suppress(OSError):
            yield os.readlink(f"/proc/{pid}/fd/{number}")


def session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def parent_and_variable(pid: int, name: str) -> tuple[int, str | None]:
    """What can be seen of them. On Linux psutil would take several times as long."""
    if LINUX:
        fields = stat_fields(pid)
        _, is_set, rest = (b"\0" + read_proc(f"/proc/{pid}/environ")).partition(
            f"\0{name}=".encode()
        )
        value = os.fsdecode(rest.partition(b"\0")[0]) if is_set else None
        return int(fields[1]) if fields else 0, value
    import psutil

    parent = 0
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        parent = process.ppid()
        return parent, process.environ().get(name)
    return parent, None


def stat_fields(pid: int) -> list[bytes]:
    """The fields after the program's name, from the state on."""
    return read_proc(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def read_proc(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = chunk = os.read(descriptor, 4096)
            while len(chunk) == 4096:
                chunk = os.read(descriptor, 4096)
                data += chunk
            return data
        finally:
            os.close(descriptor)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""
