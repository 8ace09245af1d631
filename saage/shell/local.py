"""Gets one command to a shell on this machine.

The intent names a shell that is already waiting, and only when the intent is durable is the
command sent to it. The shell writes the output and the exit code to files.
"""

from __future__ import annotations

import asyncio
import errno
import os

from saage.errors import StepError
from saage.runs.recorder import Recorder
from saage.shell.launches import EXIT, OUT, State, end, exit_code, inspect, settled
from saage.shell.script import Command
from saage.shell.shells import Shell, Shells, find_shell
from saage.shell.system import Launch

_TERMINATED = 143


class Local:
    def __init__(self, recorder: Recorder) -> None:
        self._folder = recorder.folder
        self._shells = Shells.of(recorder)
        self._shell: Shell | None = None
        self._text = b""

    async def prepare(self, command: Command) -> Launch:
        self._shell, launch, self._text = self._shells.prepare(command)
        return launch

    async def run(self, launch: Launch) -> State:
        assert self._shell is not None
        has_reported = await self._shell.run(self._text)
        code = exit_code(self._shells.spool + launch.token)
        if code is None and has_reported:
            raise OSError(errno.ENOSPC, "there was no room for a command's output or exit code")
        if code is None:
            code = await self._after_shell_died(self._shell, launch)
        return State("finished", 0, code)

    async def adopt(self, launch: Launch) -> State:
        return await settled(launch, self._folder)

    async def stop(self, launch: Launch) -> State:
        await end(launch, self._folder)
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
            raise StepError(
                "exit",
                f"{find_shell()} ended (status {status}) before it ran the command; "
                "saage needs a POSIX shell, which SAAGE_SHELL can name",
            )
        if os.path.exists(stem + EXIT):  # another process stopped it
            return _TERMINATED
        if status >= 0:  # signalled, as by `kill 0`, it passed on the command's own code
            return status
        await end(launch, self._folder)
        return 128 - status
