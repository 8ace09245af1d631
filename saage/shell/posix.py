"""Shells on Linux, macOS and the BSDs: each leads a session of its own."""

from __future__ import annotations

import asyncio
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress

from saage.errors import UsageError
from saage.shell.system import Launch, marker

_LINUX = sys.platform == "linux"
_MOST_PIDS_TO_CHECK = 200  # beyond this, a new shell is the cheaper way


class Posix:
    def find_shell(self) -> str:
        found = shutil.which("/bin/sh") or shutil.which("sh")
        if found is None:
            raise UsageError("there is no `sh` to run commands with; set SAAGE_SHELL to a shell")
        return found

    def boot(self) -> str:
        if _LINUX:
            return _read("/proc/sys/kernel/random/boot_id").decode()[:13]
        import psutil

        return f"{psutil.boot_time():.0f}"

    def started(self, pid: int) -> str | None:
        if _LINUX:
            fields = _stat(pid)
            if not fields or fields[0] in b"ZX":
                return None
            return f"{self.boot()}+{fields[19].decode()}"  # ticks, which no clock change moves
        import psutil

        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.status() != psutil.STATUS_ZOMBIE:
                return f"{process.create_time():.3f}"
        return None

    def spawn(
        self, shell: str, name: str, environment: Mapping[str, str]
    ) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [shell],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={**environment, marker(name): "0"},
            start_new_session=True,
            # This costs a whole fork, so it is only for an engine under `nohup` or `&`.
            preexec_fn=_default_signals if _has_deaf_signals() else None,
        )

    async def read(self, descriptor: int) -> bytes:
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        loop.add_reader(descriptor, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(descriptor)
        return os.read(descriptor, 4096)

    def last_pid(self) -> int | None:
        text = _read("/proc/sys/kernel/ns_last_pid")
        return int(text) if text else None

    def is_alone(self, pid: int, since: int) -> bool:
        # Look again until nothing is new: a process may fork and exit as it is being checked.
        checked = since
        while (last := self.last_pid()) != checked:
            if last is None or not checked < last <= since + _MOST_PIDS_TO_CHECK:
                return False
            if any(session_of(other) == pid for other in range(checked + 1, last + 1)):
                return False
            checked = last
        return checked > since  # every command forks, so a count that stands still is a fake

    async def end_tree(self, launch: Launch) -> None:
        from saage.shell.posix_tree import Tree

        await Tree(launch, self.started(launch.pid) == launch.started).end()


def session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def parent_and_variable(pid: int, name: str) -> tuple[int, str | None]:
    """What can be seen of them. On Linux psutil would take several times as long."""
    if _LINUX:
        fields = _stat(pid)
        _, is_set, rest = (b"\0" + _read(f"/proc/{pid}/environ")).partition(f"\0{name}=".encode())
        value = os.fsdecode(rest.partition(b"\0")[0]) if is_set else None
        return int(fields[1]) if fields else 0, value
    import psutil

    parent = 0
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        parent = process.ppid()
        return parent, process.environ().get(name)
    return parent, None


def _stat(pid: int) -> list[bytes]:
    """The fields after the program's name, from the state on."""
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _read(path: str) -> bytes:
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


def _ignored_signals() -> list[int]:
    """Those that a child would go on ignoring; `subprocess` itself restores Python's two."""
    names = ("HUP", "INT", "QUIT", "TERM", "CHLD", "ALRM", "USR1", "USR2", "TSTP", "TTIN", "TTOU")
    numbers = (getattr(signal, f"SIG{name}") for name in names)
    return [number for number in numbers if signal.getsignal(number) == signal.SIG_IGN]


def _has_deaf_signals() -> bool:
    return bool(_ignored_signals() or signal.pthread_sigmask(signal.SIG_BLOCK, ()))


def _default_signals() -> None:
    for number in _ignored_signals():
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
