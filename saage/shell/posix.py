"""Shells on Linux, macOS and the BSDs: each leads a session of its own."""

from __future__ import annotations

import asyncio
import errno
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache, lru_cache, partial
from typing import Any

from saage.errors import UsageError
from saage.shell import relay
from saage.shell.base import Launch, Spawned, Writable, marker
from saage.shell.processes import LINUX, ProcessTree, is_left_by, let_go, read_proc, stat_fields
from saage.shell.relay import SCRIPT
from saage.shell.script import quoted

_MOST_PIDS_TO_CHECK = 200  # beyond this, a new shell is the cheaper way
_MOST_OPEN_FILES = 65536 if LINUX else 10240  # macOS refuses more, whatever its hard limit
_SPARE_FILES = 8
_MOST_THREADS = 32
_LONGEST_ORDER = 4000  # so that it fits in any socket


@cache
def _raise_open_file_limit() -> int:
    """Raise the soft limit as far as is useful, and give what it was."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_OPEN_FILES)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return soft


@cache
def _pid_counter() -> int:
    """It stays open, since each command reads it several times."""
    return os.open("/proc/sys/kernel/ns_last_pid", os.O_RDONLY)


def _open_file_limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return soft if soft >= 0 else _MOST_OPEN_FILES


class Posix:
    def __init__(self) -> None:
        self._relay: _Relay | None = None
        self._counts_pids = False
        # Shells that one thread has started can inspect each other's processes, as `lsof` does.
        self._confined_thread = lru_cache(_MOST_THREADS)(_confined_thread)

    def raise_limits(self) -> None:
        _raise_open_file_limit()

    def find_shell(self) -> str:
        found = next(filter(None, map(shutil.which, ("bash", "/bin/bash", "/bin/sh", "sh"))), None)
        if found is None:
            raise UsageError("there is no `sh` to run commands with; set SAAGE_SHELL to a shell")
        return os.path.abspath(found)

    def boot(self) -> str:
        if LINUX:
            return read_proc("/proc/sys/kernel/random/boot_id").decode()[:13]
        return self.started(1) or ""  # the time of booting moves when the clock is set

    def started(self, pid: int) -> str | None:
        if LINUX:
            fields = stat_fields(pid)
            if not fields or fields[0] in b"ZX":
                return None
            return f"{self.boot()}+{fields[19].decode()}"  # in ticks, unaffected by clock changes
        import psutil

        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.status() != psutil.STATUS_ZOMBIE:
                # The public `create_time` moves when the clock is set; psutil goes by this too.
                return f"{process._proc.create_time(monotonic=True):.3f}"  # type: ignore[attr-defined]
        return None

    def warm(self) -> None:
        self._relay = self._relay or _Relay()

    def spawn(
        self, shell: str, name: str, environment: Mapping[str, str], writable: Writable
    ) -> Spawned:
        if self._relay is None or not self._relay.has_room():
            self.close()
            self._relay = _Relay()
        with ExitStack() as passed_on:
            ours, engine = map(passed_on.enter_context, socket.socketpair())
            stdin, control = map(passed_on.enter_context, socket.socketpair())
            (out, stdout), (err, stderr) = _pipe(passed_on), _pipe(passed_on)
            # Fail early, while enough descriptors are left to record the running commands.
            if stderr + _SPARE_FILES > _open_file_limit():
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            self._relay.admit([engine.fileno(), control.fileno(), out, err])
            start: Callable[[], subprocess.Popen[Any]] = partial(
                subprocess.Popen,
                [shell],
                stdin=stdin.fileno(),
                stdout=stdout,
                stderr=stderr,
                cwd="/",
                env={**environment, marker(name): "0"},
                start_new_session=True,
                # This costs a whole fork, so it is only for an engine under `nohup` or `&`.
                preexec_fn=_default_signals if _has_ignored_or_blocked_signals() else None,
            )
            process = (
                self._confined_thread(writable).submit(start).result() if writable else start()
            )
            channel = open(ours.detach(), "r+b", buffering=0)  # noqa: SIM115
            return Spawned(process, channel, channel)

    def order(self, text: str, stem: str) -> bytes:
        if len(script := os.fsencode(text)) > _LONGEST_ORDER:
            with open(stem + SCRIPT, "wb") as file:
                file.write(script)
            text = f". {quoted(stem + SCRIPT)}"
        limit = _raise_open_file_limit()  # commands get the limit that the user had
        return os.fsencode(f"{stem}\0ulimit -Sn {limit if limit >= 0 else 'unlimited'}; {text}\0")

    def last_order(self, is_alone: bool) -> bytes:
        return relay.FLUSH if is_alone else relay.LEAVE

    def close(self) -> None:
        self._confined_thread.cache_clear()
        if self._relay is not None:
            self._relay.close()
            self._relay = None

    async def read(self, descriptor: int) -> bytes:
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        loop.add_reader(descriptor, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(descriptor)
        with suppress(ConnectionError):
            return os.read(descriptor, 4096)
        return b""

    def last_pid(self) -> int | None:
        try:
            return int(os.pread(_pid_counter(), 16, 0))
        except (OSError, ValueError):
            return None

    def is_alone(self, pid: int, since: int) -> bool:
        # Look again until nothing is new: a process may fork and exit as it is being checked.
        checked = since
        while (last := self.last_pid()) != checked:
            if last is None or not checked < last <= since + _MOST_PIDS_TO_CHECK:
                return False
            for other in range(checked + 1, last + 1):
                if is_left_by(other, pid):
                    return False
            checked = last
        self._counts_pids |= checked > since  # the counter works if it has ever moved
        return self._counts_pids

    async def end_tree(self, launch: Launch) -> None:
        await ProcessTree(launch, self.started(launch.pid) == launch.started).end()


class _Relay:
    """This process's side of a relay."""

    def __init__(self) -> None:
        self._room = _open_file_limit() // relay.DESCRIPTORS - 2  # it has the same limit
        with ExitStack() as passed_on:
            ours, theirs = map(passed_on.enter_context, socket.socketpair())
            # Its command line does not name saage, so `pkill -9 -f saage` leaves commands going.
            self._process = subprocess.Popen(
                [os.path.realpath(sys.executable), "-IS", "-"],
                stdin=passed_on.enter_context(open(relay.__file__, "rb")),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={name: value for name, value in os.environ.items() if "LD_" in name[:5]},
                start_new_session=True,
            )
            self._socket = socket.socket(fileno=ours.detach())

    def has_room(self) -> bool:
        return self._room > 0 and self._process.poll() is None

    def admit(self, descriptors: list[int]) -> None:
        self._room -= 1
        socket.send_fds(self._socket, [b"+"], descriptors)
        if not self._socket.recv(1):  # macOS loses a socket that is closed before it has arrived
            raise ConnectionError(relay.RELAY_ENDED)

    def close(self) -> None:
        self._socket.close()
        let_go(self._process)


def _confined_thread(writable: Writable) -> Executor:
    """A thread that can write only under these paths. It ends when it is no longer referred to."""
    from saage.shell import landlock

    thread = ThreadPoolExecutor(1)
    thread.submit(landlock.allow_writing, [path for path, _, _ in writable]).result()
    return thread


def _pipe(closing: ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        closing.callback(os.close, end)
    return ends


def _ignored_signals() -> list[int]:
    """Those that a child would keep ignoring; `subprocess` itself restores Python's two."""
    names = ("HUP", "INT", "QUIT", "TERM", "CHLD", "ALRM", "USR1", "USR2", "TSTP", "TTIN", "TTOU")
    numbers = (getattr(signal, f"SIG{name}") for name in names)
    return [number for number in numbers if signal.getsignal(number) == signal.SIG_IGN]


def _has_ignored_or_blocked_signals() -> bool:
    return bool(_ignored_signals() or signal.pthread_sigmask(signal.SIG_BLOCK, ()))


def _default_signals() -> None:
    for number in _ignored_signals():
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
