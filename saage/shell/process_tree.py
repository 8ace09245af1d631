"""Finds and ends every process of one command, and no other."""

from __future__ import annotations

import asyncio
import os
import signal
import time
from collections import defaultdict
from contextlib import suppress

import psutil

from saage.shell.process_info import parent_and_variable, session_of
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
            deadline = time.monotonic() + GRACE_SECONDS
            # With only the shell there, nothing has begun that could use the grace.
            while self._look() - {self._shell} and time.monotonic() < deadline:
                self._send(signal.SIGTERM)
                self._send(signal.SIGCONT)
                while any(map(_is_alive, self._members)) and time.monotonic() < deadline:
                    await asyncio.sleep(0.02)
        finally:
            deadline = time.monotonic() + _KILL_SECONDS
            while self._members and self._look() and time.monotonic() < deadline:
                self._send(signal.SIGKILL)
                time.sleep(0.005)

    def _send(self, number: int) -> None:
        # The group at one stroke, or a script would see its program die and go on to its next line.
        outside = [member for member in self._members if _group_of(member.pid) != self._shell]
        if len(outside) < len(self._members):
            with suppress(OSError):
                os.killpg(self._shell, number)
        for process in sorted(outside, key=lambda member: member.pid):
            with suppress(psutil.Error):
                process.send_signal(number)

    def _look(self) -> set[int]:
        """Bring the members up to date, and give their pids."""
        found = [member.pid for member in self._members if member.is_running()]
        children: dict[int, list[int]] = defaultdict(list)
        session = []
        for pid in set(psutil.pids()) - {os.getpid()}:
            parent, number = parent_and_variable(pid, self._marker)
            children[parent].append(pid)
            if session_of(pid) == self._shell:
                session.append(pid)
            # A fork of the shell shows the value that the shell was started with.
            if number in (self._number, "0"):
                found.append(pid)
        # A session's number can be recycled too, once all its processes are gone.
        if self._shell_is_alive or not set(session).isdisjoint(found):
            found += session
        self._shell_is_alive = False
        self._members = set()
        for pid in found:
            found += children.pop(pid, ())
            with suppress(psutil.Error):
                if _is_alive(process := psutil.Process(pid)):
                    self._members.add(process)
        return {member.pid for member in self._members}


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
