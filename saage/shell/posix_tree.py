"""Finds and ends every process of one command, and no other."""

from __future__ import annotations

import asyncio
import os
import signal
import time
from collections import defaultdict
from contextlib import suppress

import psutil

from saage.shell.posix import session_of
from saage.shell.system import Launch, marker

GRACE_SECONDS = 5.0
_KILL_SECONDS = 2.0  # one that is stuck in a driver dies when it gets out; nothing can hurry it


class Tree:
    """The shell's session, whatever carries the command's marker, and all their descendants."""

    def __init__(self, launch: Launch, shell_is_alive: bool) -> None:
        name, _, self._number = launch.token.partition("-")
        self._marker = marker(name)
        self._shell = launch.pid
        self._shell_is_alive = shell_is_alive
        # A `Process` knows its start time, and neither equals nor signals a later one of its pid.
        self._members: set[psutil.Process] = set()

    async def end(self) -> None:
        try:
            self._look()
            self._send(signal.SIGTERM)
            self._send(signal.SIGCONT)
            deadline = time.monotonic() + GRACE_SECONDS
            while time.monotonic() < deadline and (self._any_alive() or self._look()):
                await asyncio.sleep(0.02)
        finally:
            deadline = time.monotonic() + _KILL_SECONDS
            while self._members and self._look() and time.monotonic() < deadline:
                self._send(signal.SIGKILL)
                time.sleep(0.005)

    def _any_alive(self) -> bool:
        return any(map(_is_alive, self._members))

    def _send(self, number: int) -> None:
        # The group at one stroke, or a script would see its program die and go on to its next line.
        outside = [member for member in self._members if _group_of(member.pid) != self._shell]
        if len(outside) < len(self._members):
            with suppress(OSError):
                os.killpg(self._shell, number)
        for process in sorted(outside, key=lambda member: member.pid):
            with suppress(psutil.Error):
                process.send_signal(number)

    def _look(self) -> bool:
        """Bring the members up to date; whether there are any."""
        children: dict[int, list[psutil.Process]] = defaultdict(list)
        found, session = [], []
        for pid in set(psutil.pids()) - {os.getpid()}:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                children[process.ppid()].append(process)
                if session_of(pid) == self._shell:
                    session.append(process)
                if process in self._members or self._is_marked(process):
                    found.append(process)
        # A session's number can be recycled too, once all its processes are gone.
        if self._shell_is_alive or not set(session).isdisjoint(found):
            found += session
        self._shell_is_alive = False
        for process in found:
            found += children.pop(process.pid, ())
        self._members = set(filter(_is_alive, found))
        return bool(self._members)

    def _is_marked(self, process: psutil.Process) -> bool:
        try:
            # A fork of the shell shows the value that the shell was started with.
            return process.environ().get(self._marker) in (self._number, "0")
        except (psutil.Error, OSError):
            return False


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


def _is_alive(process: psutil.Process) -> bool:
    try:
        # The first thread of a process may be a zombie while the others work on.
        is_dead = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return not is_dead and process.is_running()
    except psutil.Error:
        return False
