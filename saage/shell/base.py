"""The `System` protocol that posix.py and windows.py implement, and the record of a launch."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping
from typing import IO, NamedTuple, Protocol

from msgspec import Struct

from saage.config import ExecutorSpec

STEP_MARK = "SAAGE_STEP_MARK_"  # how the variables of leftovers.py begin

# The paths that a shell may write under, each with its device and inode. Empty for no limit.
Writable = tuple[tuple[str, int, int], ...]


class Job(Struct, frozen=True, omit_defaults=True):
    """Where a cluster job is. With this, it can be found and stopped without flow or config."""

    executor: str
    spec: ExecutorSpec
    cwd: str
    keep: tuple[str, ...] = ()  # globs of the files that come back


class Launch(Struct, frozen=True, omit_defaults=True):
    """A command's intent: which shell or cluster it was given to, and what its files are called."""

    shown: str
    host: str
    boot: str
    pid: int
    started: str  # the shell's start time, as `System.started` gives it
    token: str  # the shell's name, a dash, and the command's number in that shell
    job: Job | None = None  # for a cluster job; the token is then its name, and there is no shell
    due: float | None = None  # the Unix time at which its time is up
    since: float | None = None  # when its own time limit began, on the run's clock


class Spawned(NamedTuple):
    """A new shell, with the streams for sending it commands and reading its reports."""

    process: subprocess.Popen[bytes]
    orders: IO[bytes]
    reports: IO[bytes]


class System(Protocol):
    def raise_limits(self) -> None:
        """Let this process open as many files as it may."""

    def find_shell(self) -> str: ...

    def boot(self) -> str:
        """Changes when the machine restarts."""

    def started(self, pid: int) -> str | None:
        """The process's start time, which reveals a reused pid. None if it is dead."""

    def warm(self) -> None:
        """Start any helper process early, so that the first command does not wait for it."""

    def spawn(
        self, shell: str, name: str, environment: Mapping[str, str], writable: Writable
    ) -> Spawned:
        """Start a shell that outlives this process."""

    def order(self, text: str, stem: str) -> bytes:
        """The bytes that make a shell run `text`, write the spool files at `stem`, and report."""

    def last_order(self, is_alone: bool) -> bytes:
        """The bytes that make it report again, once its background children's output is stored."""

    async def read(self, descriptor: int) -> bytes:
        """The next bytes from a pipe."""

    def last_pid(self) -> int | None:
        """The newest pid on the machine, where that can be known."""

    def is_alone(self, pid: int, since: int) -> bool:
        """Whether no process newer than pid `since` shares the session or output of shell `pid`."""

    async def end_tree(self, launch: Launch) -> None:
        """Kill all of the command's processes. If cancelled, it skips the grace period."""

    def close(self) -> None:
        """No more shells will be started."""


def marker(shell_name: str) -> str:
    """The variable that identifies a shell's descendants. Its value is the command's number."""
    return f"SAAGE_COMMAND_{shell_name}"
