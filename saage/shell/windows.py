"""Shells on native Windows: Git's bash, each in a named Job Object that holds its whole tree."""

from __future__ import annotations

import asyncio
import ctypes
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from ctypes import wintypes
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from saage.errors import UsageError
from saage.shell.base import Launch, Spawned, Writable, marker
from saage.shell.script import without_relay

assert sys.platform == "win32" or not TYPE_CHECKING  # mypy checks this file only for Windows

_CREATE_SUSPENDED = 0x4
_JOB_OBJECT_TERMINATE = 0x8
_PROCESS_TERMINATE, _PROCESS_DUP_HANDLE, _PROCESS_SET_QUOTA = 0x1, 0x40, 0x100
_PROCESS_SUSPEND_RESUME, _PROCESS_QUERY_LIMITED_INFORMATION = 0x800, 0x1000
_SYNCHRONIZE = 0x100000
_DUPLICATE_SAME_ACCESS = 0x2
_WAIT_TIMEOUT = 0x102
_TERMINATED = 143
_KILL_SECONDS = 5.0


class Windows:
    def __init__(self) -> None:
        self._kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        for opener in ("CreateJobObjectW", "OpenJobObjectW", "OpenProcess", "GetCurrentProcess"):
            getattr(self._kernel, opener).restype = wintypes.HANDLE

    def raise_limits(self) -> None:
        """Windows has no soft limit."""

    def warm(self) -> None:
        """Shells need no other process."""

    def find_shell(self) -> str:
        git = shutil.which("git.exe")
        found = git and bash_beside(git)
        if not found:
            raise UsageError(
                "commands need Git for Windows' bash.exe: install Git and put git.exe on PATH, "
                "or set SAAGE_SHELL to a POSIX shell"
            )
        return found

    def boot(self) -> str:
        # The figure drifts. A false change only makes an unstarted command count as lost.
        return f"{psutil.boot_time() / 60:.0f}"

    def started(self, pid: int) -> str | None:
        access = _PROCESS_QUERY_LIMITED_INFORMATION | _SYNCHRONIZE
        with suppress(OSError), self._open("OpenProcess", access, False, pid) as process:
            if self._kernel.WaitForSingleObject(process, 0) == _WAIT_TIMEOUT:
                times = [ctypes.c_uint64() for _ in range(4)]
                self._call("GetProcessTimes", process, *map(ctypes.byref, times))
                return str(times[0].value)
        return None

    def spawn(
        self, shell: str, name: str, environment: Mapping[str, str], writable: Writable
    ) -> Spawned:
        def start(flags: int) -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                [shell],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=os.path.dirname(shell),
                env={**environment, marker(name): "0"},
                # A hidden console of its own keeps Ctrl-C and a closed terminal away from it.
                # It is suspended, because Git's bash.exe starts the real one at once.
                creationflags=flags | subprocess.CREATE_NO_WINDOW | _CREATE_SUSPENDED,
            )

        try:
            process = start(subprocess.CREATE_BREAKAWAY_FROM_JOB)
        except PermissionError:  # the engine is in a job that nothing may leave
            process = start(0)
        try:
            self._release_in_job(process.pid, name)
        except OSError:
            with process:
                process.kill()
            raise
        assert process.stdin and process.stdout
        return Spawned(process, process.stdin, process.stdout)

    def order(self, text: str, stem: str) -> bytes:
        # The command closes descriptor 9, so that the pipe ends when the shell does.
        return b"exec 9>&1 >/dev/null\n" + without_relay(text, stem)

    def last_order(self, is_alone: bool) -> bytes:
        return b""  # the shell has waited already

    def close(self) -> None:
        """Nothing is shared between shells."""

    async def read(self, descriptor: int) -> bytes:
        # The default pool has too few threads for a wide fan-out, and is waited for at exit.
        future: Future[bytes] = Future()
        future.set_running_or_notify_cancel()
        own = os.dup(descriptor)  # closing a descriptor that is being read would block

        def read() -> None:
            data = b""
            with suppress(OSError), open(own, "rb", buffering=0) as pipe:
                data = pipe.read(4096)
            future.set_result(data)

        threading.Thread(target=read, daemon=True).start()
        return await asyncio.wrap_future(future)

    def last_pid(self) -> int | None:
        return None

    def is_alone(self, pid: int, since: int) -> bool:
        return False

    async def end_tree(self, launch: Launch) -> None:
        """Windows has no signal that asks a tree to end, so there is no grace."""
        name = launch.token.partition("-")[0]
        with (
            suppress(OSError),
            self._open("OpenJobObjectW", _JOB_OBJECT_TERMINATE, False, _job(name)) as job,
        ):
            self._call("TerminateJobObject", job, _TERMINATED)
        # A job loses its name with its last handle, so orphans are found by the marker variable.
        deadline = time.monotonic() + _KILL_SECONDS
        while time.monotonic() < deadline and (
            _kill_marked(marker(name)) or self.started(launch.pid) == launch.started
        ):
            time.sleep(0.02)

    def _release_in_job(self, pid: int, name: str) -> None:
        access = (
            _PROCESS_TERMINATE | _PROCESS_DUP_HANDLE | _PROCESS_SET_QUOTA | _PROCESS_SUSPEND_RESUME
        )
        engine = wintypes.HANDLE(self._kernel.GetCurrentProcess())
        with (
            self._open("CreateJobObjectW", None, _job(name)) as job,
            self._open("OpenProcess", access, False, pid) as process,
        ):
            self._call("AssignProcessToJobObject", job, process)
            # The shell's own handle keeps the job's name alive when the engine is gone.
            copy = ctypes.byref(wintypes.HANDLE())
            self._call("DuplicateHandle", engine, job, process, copy, 0, 1, _DUPLICATE_SAME_ACCESS)
            if ctypes.WinDLL("ntdll").NtResumeProcess(process) < 0:
                raise OSError("the new shell could not be resumed")

    def _call(self, function: str, *arguments: object) -> Any:
        result = getattr(self._kernel, function)(*arguments)
        if not result:
            raise ctypes.WinError(ctypes.get_last_error())
        return result

    @contextmanager
    def _open(self, function: str, *arguments: object) -> Iterator[wintypes.HANDLE]:
        handle = wintypes.HANDLE(self._call(function, *arguments))
        try:
            yield handle
        finally:
            self._kernel.CloseHandle(handle)


def bash_beside(git: str) -> str | None:
    """Git for Windows' bash. The `bash` on PATH may be System32's, which starts WSL."""
    # git.exe is in `cmd`, `bin` or `mingw64/bin` of its installation, or is a Scoop shim.
    above = Path(git).resolve().parent.parent
    # bin/bash.exe puts the Unix tools on PATH; usr/bin/bash.exe, which it starts, does not.
    roots = (above, above.parent, above / "apps" / "git" / "current")
    candidates = (root / "bin" / "bash.exe" for root in roots)
    return next((str(bash) for bash in candidates if bash.is_file()), None)


def _job(shell_name: str) -> str:
    return f"Global\\saage-{shell_name}"  # global, so that another logon can stop it


def _kill_marked(variable: str) -> bool:
    found = False
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if variable.upper() in process.environ():
                process.kill()
                found = True
    return found
