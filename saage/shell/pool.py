"""A run's pool of shells. Each reads commands from its stdin, and exits once the engine has.

Starting a shell costs more than a short command, so a shell is reused if its last command left no
process behind.
"""

from __future__ import annotations

import asyncio
import errno
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from saage.errors import StepError, UsageError, is_exhaustion
from saage.runs.recorder import Recorder
from saage.shell.base import STEP_MARK, Launch, System, Writable, marker
from saage.shell.launch_state import State, end, exit_code, inspect, settled, this_system
from saage.shell.relay import DONE, EXIT, FULL, OUT, RELAY_ENDED
from saage.shell.script import Command, quoted_path, shell_text

_MOST_IDLE = 16
_TERMINATED = 143
_BROKEN_PIPE = -13
_CANNOT_FORK = (2, 254)  # how dash and bash exit then
_CHILD_SECONDS = 0.5  # the longest that a step waits for a child that holds its output
_SHORT_SECONDS = 0.25  # too short for pids to wrap around


def find_shell() -> str:
    chosen = os.environ.get("SAAGE_SHELL")
    if not chosen:
        return this_system().find_shell()
    found = shutil.which(chosen)
    if found is None:
        raise UsageError(f"SAAGE_SHELL is {chosen!r}, which is not a program that can be run")
    return os.path.abspath(found)


def _with_inodes(paths: Iterable[str]) -> Writable:
    """Landlock's rules apply to inodes, so a recreated folder needs a new shell."""
    found = []
    for path in paths:
        if os.access(path, os.F_OK):  # most are missing, and an exception is slow
            with suppress(OSError):
                status = os.stat(path)
                found.append((path, status.st_dev, status.st_ino))
    return tuple(found)


class Shell:
    def __init__(
        self, system: System, program: str, environment: Mapping[str, str], writable: Writable
    ) -> None:
        self.name = os.urandom(6).hex()
        self.environment, self.writable = dict(environment), writable
        self.process, self._input, self._output = system.spawn(
            program, self.name, environment, writable
        )
        self.started = system.started(self.process.pid) or ""
        self.commands = 0
        self.is_clean = False  # idle, and alone in its session
        self._system = system

    async def run(self, text: str, stem: str) -> bool:
        """Run `text`. False if the shell died before it reported the end."""
        system, began = self._system, time.monotonic()
        last_pid = system.last_pid()
        if not await self._ask(system.order(text, stem)):
            return False
        if last_pid is not None and time.monotonic() - began < _SHORT_SECONDS:
            self.is_clean = system.is_alone(self.process.pid, last_pid)
            if self.is_clean and (system.last_pid() or 0) <= last_pid + 1:
                return True  # it started no program
        # A child may still be passing output on, as in `exec > >(tee log)`.
        if order := system.last_order(self.is_clean):
            is_clean, self.is_clean = self.is_clean, False
            with suppress(asyncio.TimeoutError):
                self.is_clean = await asyncio.wait_for(self._ask(order), _CHILD_SECONDS) & is_clean
        return True

    async def _ask(self, order: bytes) -> bool:
        unsent, said = memoryview(order), b""
        with suppress(OSError):  # it is dead, as the read will show
            while unsent:
                unsent = unsent[self._input.write(unsent) :]
        while DONE not in said:
            if not (more := await self._system.read(self._output.fileno())):
                return False
            said = said[-len(DONE) :] + more
            if FULL in said:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return True

    async def flush(self) -> None:
        """Wait until all that a stopped command printed is in its files."""
        if order := self._system.last_order(is_alone=False):
            with suppress(asyncio.TimeoutError, OSError):
                await asyncio.wait_for(self._ask(order), _CHILD_SECONDS)

    def dismiss(self) -> None:
        self._input.close()
        self._output.close()


class Shells:
    def __init__(self, recorder: Recorder) -> None:
        self.spool = os.path.join(os.path.abspath(recorder.folder.spool), "")
        self._system = this_system()
        self._host, self._boot = socket.gethostname(), self._system.boot()
        self._program = ""
        self._idle: list[Shell] = []
        self._leaving: list[subprocess.Popen[bytes]] = []
        recorder.closing.callback(self._close)

    @classmethod
    def of(cls, recorder: Recorder) -> Shells:
        return recorder.shared(cls, lambda: cls(recorder))

    def warm(self) -> None:
        with suppress(OSError):  # the first command will hit the same error, and report it
            self._system.warm()

    def prepare(self, command: Command) -> tuple[Shell, Launch, str]:
        """A shell for `command`, the intent to record, and the text to send after that."""
        environment, exports = command.environment, command.variables
        if os.name == "nt":  # bash turns a Windows PATH into its own form only as it starts
            environment, exports = {**environment, **exports}, {}
        if marks := [name for name in exports if name.startswith(STEP_MARK)]:
            # A subshell shows only the variables that its shell started with.
            environment = {**environment, **dict.fromkeys(marks, "1")}
        writable = _with_inodes(command.writable)
        shell = self._take_idle(environment, writable) or self._start(environment, writable)
        if marks and not shell.commands:
            from saage.shell.leftovers import mark_shell

            mark_shell(shell.process.pid, marks)
        shell.commands += 1
        shell.is_clean = False
        token = f"{shell.name}-{shell.commands}"
        pid = shell.process.pid
        launch = Launch(command.excerpt, self._host, self._boot, pid, shell.started, token)
        exports = {**exports, marker(shell.name): str(shell.commands)}
        text = shell_text(command, exports, quoted_path(self._program), self.spool + token)
        return shell, launch, text

    def release(self, shell: Shell, *, is_settled: bool) -> None:
        """A shell that an open intent still names must never run anything else."""
        if not (is_settled and shell.is_clean):
            self._dismiss(shell)
            return
        self._idle.append(shell)
        if len(self._idle) > _MOST_IDLE:
            self._dismiss(self._idle.pop(0))

    def _take_idle(self, environment: Mapping[str, str], writable: Writable) -> Shell | None:
        for shell in self._idle[::-1]:
            if shell.writable == writable and shell.environment == environment:
                self._idle.remove(shell)
                if shell.process.poll() is None:
                    return shell
                self._dismiss(shell)
        return None

    def _start(self, environment: Mapping[str, str], writable: Writable) -> Shell:
        self._program = self._program or find_shell()
        try:
            return Shell(self._system, self._program, environment, writable)
        except (OSError, ValueError) as error:
            if is_exhaustion(error) or isinstance(error, ConnectionError):
                raise
            raise StepError("exit", f"cannot start the shell {self._program}: {error}") from None

    def _dismiss(self, shell: Shell) -> None:
        shell.dismiss()
        self._leaving = [p for p in (*self._leaving, shell.process) if p.poll() is None]

    def _close(self) -> None:
        while self._idle:
            self._dismiss(self._idle.pop())
        self._system.close()
        with suppress(subprocess.TimeoutExpired):
            for process in self._leaving:
                process.wait(0.2)


class Local:
    """The `Launcher` for this machine. The shell starts first, so that the intent can name it."""

    def __init__(self, recorder: Recorder) -> None:
        self._folder = recorder.folder
        self._shells = Shells.of(recorder)
        self._shell: Shell | None = None
        self._text = ""

    async def prepare(self, command: Command) -> Launch:
        self._shell, launch, self._text = self._shells.prepare(command)
        return launch

    async def run(self, launch: Launch) -> State:
        assert self._shell is not None
        stem = self._shells.spool + launch.token
        has_reported = await self._shell.run(self._text, stem)
        code = exit_code(stem)
        if code is None and has_reported:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if code is None:
            code = await self._after_shell_died(self._shell, launch)
        return State("finished", 0, code)

    async def adopt(self, launch: Launch) -> State:
        return await settled(launch, self._folder)

    async def stop(self, launch: Launch) -> State:
        await end(launch, self._folder)
        if self._shell is not None and self._shell.process.poll() is not None:
            await self._shell.flush()
        state = inspect(launch, self._folder)
        return state if state.exit is not None else State("lost", state.last_alive)

    def close(self, is_settled: bool) -> None:
        if self._shell is not None:
            self._shells.release(self._shell, is_settled=is_settled)

    async def _after_shell_died(self, shell: Shell, launch: Launch) -> int:
        stem = self._shells.spool + launch.token
        while (status := shell.process.poll()) is None:
            await asyncio.sleep(0.002)
        if not os.path.exists(stem + OUT):
            if status in _CANNOT_FORK:
                raise OSError(errno.EAGAIN, "the shell could not start a process")
            raise StepError(
                "exit",
                f"{find_shell()} ended (status {status}) before it ran the command; "
                "saage needs a POSIX shell, which SAAGE_SHELL can name",
            )
        if os.path.exists(stem + EXIT):  # another process stopped it
            return _TERMINATED
        if status == _BROKEN_PIPE:
            raise ConnectionError(RELAY_ENDED)
        if status >= 0:  # after a signal such as `kill 0`, the shell exits with the command's code
            return status
        await end(launch, self._folder)
        return 128 - status
