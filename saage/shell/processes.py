"""Starts detached processes; on POSIX, also inspects processes and ends a command's tree.

Every run imports this file, so psutil is imported where it is used. Linux's /proc is read directly,
which is several times as fast.
"""

from __future__ import annotations

import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from saage.shell.base import Launch, marker

if TYPE_CHECKING:
    import psutil

LINUX = sys.platform == "linux"
GRACE_SECONDS = 5.0  # between SIGTERM and SIGKILL
KILL_SECONDS = 2.0  # the wait after SIGKILL, which a process stuck in a driver can outlast


def start_detached(module: str, *arguments: str, **streams: Any) -> subprocess.Popen[bytes]:
    """Run the `main` of one of saage's modules, in a process that outlives this one."""
    if sys.platform == "win32":
        apart = {"creationflags": subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP}
    else:
        apart: dict[str, Any] = {"start_new_session": True}
    return subprocess.Popen([*main_of(module), *arguments], **streams, **apart)


def start_on_leaving(module: str, *arguments: str) -> subprocess.Popen[bytes]:
    """`start_detached`, once this process dies or lets go. Until then it is only a POSIX shell."""
    command = ["/bin/sh", "-c", 'read _; exec "$@"', "sh", *main_of(module), *arguments]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True
    )


def main_of(module: str) -> list[str]:
    # Not with `-m`, which would let files in the current folder shadow saage's.
    code = f"import sys; sys.path[0] = sys.argv.pop(1); import {module} as m; m.main()"
    return [sys.executable, "-c", code, str(Path(__file__).parents[2])]


def let_go(process: subprocess.Popen[bytes]) -> None:
    """Close its stdin, and reap it whenever it ends."""
    threading.Thread(target=process.communicate, daemon=True).start()


class ProcessTree:
    """The shell's session, whatever carries the command's marker, and all their descendants."""

    def __init__(self, launch: Launch, shell_is_alive: bool) -> None:
        name, _, self._number = launch.token.partition("-")
        self._marker = marker(name)
        self._shell = launch.pid
        self._shell_is_alive = shell_is_alive
        # A psutil `Process` remembers its start time, so a reused pid is never signalled.
        self._members: set[psutil.Process] = set()

    async def end(self) -> None:
        try:
            deadline = time.monotonic() + GRACE_SECONDS
            # If only the shell is left, no program needs time to clean up.
            while self._look() - {self._shell} and time.monotonic() < deadline:
                self._send(signal.SIGTERM)
                self._send(signal.SIGCONT)
                while any(map(is_alive, self._members)) and time.monotonic() < deadline:
                    await asyncio.sleep(0.02)
        finally:
            deadline = time.monotonic() + KILL_SECONDS
            while self._members and self._look() and time.monotonic() < deadline:
                self._send(signal.SIGKILL)
                time.sleep(0.005)

    def _send(self, number: int) -> None:
        import psutil

        # Signal the whole group at once, or a script would see its program die and carry on.
        outside = [member for member in self._members if _group_of(member.pid) != self._shell]
        if len(outside) < len(self._members):
            with suppress(OSError):
                os.killpg(self._shell, number)
        for process in sorted(outside, key=lambda member: member.pid):
            with suppress(psutil.Error):
                process.send_signal(number)

    def _look(self) -> set[int]:
        """Bring the members up to date, and give their pids."""
        import psutil

        found = [member.pid for member in self._members if member.is_running()]
        children: dict[int, list[int]] = defaultdict(list)
        session = []
        for pid in set(psutil.pids()) - {os.getpid()}:
            parent, environment = parent_and_environment(pid)
            children[parent].append(pid)
            if session_of(pid) == self._shell:
                session.append(pid)
            # A subshell that has not run `exec` still shows "0", which the shell was started with.
            if environment.get(self._marker) in (self._number, "0"):
                found.append(pid)
        # A session id can be reused, so trust it only while a known process is in that session.
        if self._shell_is_alive or not set(session).isdisjoint(found):
            found += session
        self._shell_is_alive = False
        self._members = set()
        for pid in found:
            found += children.pop(pid, ())
            with suppress(psutil.Error):
                if is_alive(process := psutil.Process(pid)):
                    self._members.add(process)
        return {member.pid for member in self._members}


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


def is_alive(process: psutil.Process) -> bool:
    import psutil

    try:
        # The first thread of a process may be a zombie while the others work on.
        is_dead = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return not is_dead and process.is_running()
    except psutil.Error:
        return False


def is_left_by(pid: int, shell: int) -> bool:
    """Whether a finished command left `pid` behind, in the shell's session or holding its pipes."""
    if (session := session_of(pid)) is None:
        return False
    if session == shell:  # the shell's own child is only the subshell for the next command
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


def parent_and_environment(pid: int) -> tuple[int, dict[str, str]]:
    """The process's parent pid and at least saage's own variables; 0 and none if unreadable."""
    if LINUX:
        fields = stat_fields(pid)
        text = "\0" + os.fsdecode(read_proc(f"/proc/{pid}/environ"))
        return int(fields[1]) if fields else 0, dict(re.findall(r"\0(SAAGE_\w+)=([^\0]*)", text))
    import psutil

    parent = 0
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        parent = process.ppid()
        return parent, process.environ()
    return parent, {}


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
