"""Runs a command once, however often the engine dies meanwhile.

The intent names a shell that is already waiting, and only when the intent is durable is the
command sent to it. The shell writes the output and the exit code to files. So at any instant a
command has either not begun, and never will, or can be adopted.
"""

from __future__ import annotations

import asyncio
import errno
import os
from contextlib import suppress
from functools import partial

from saage.errors import StepError
from saage.runs.effects import Effects, TimeUp
from saage.runs.output import CommandOutput, Stream
from saage.shell.hardware import Sampler
from saage.shell.keeping import keep
from saage.shell.launches import (
    ERR,
    EXIT,
    KIND,
    OUT,
    State,
    exit_code,
    inspect,
    launches,
    raw_files,
    remove_files,
    settled,
    stop,
    sweep,
)
from saage.shell.script import Command, check_startable
from saage.shell.shells import Shell, Shells, find_shell
from saage.shell.system import Launch

__all__ = [
    "KIND",
    "Command",
    "Launch",
    "OutcomeUnknown",
    "State",
    "find_shell",
    "inspect",
    "launches",
    "raw_files",
    "run_command",
    "stop",
    "sweep",
]

_TIMED_OUT = 124
_TERMINATED = 143


class OutcomeUnknown(Exception):
    """The command died with no exit code while no engine was watching."""


async def run_command(effects: Effects, command: Command) -> CommandOutput:
    """The command's result: from the ledger, from the process that has it, or from a new one."""
    known = effects.recorded(CommandOutput)
    if known is not None:
        return known
    execution = _Execution(effects, command)
    try:
        return await execution.result()
    except OSError as error:
        raise effects.recorder.storage_halt(error) from None
    finally:
        execution.close()


class _Execution:
    def __init__(self, effects: Effects, command: Command) -> None:
        self._effects = effects
        self._recorder = effects.recorder
        self._command = command
        self._shells = Shells.of(effects.recorder)
        self._launch = effects.intent(Launch)
        self._shell: Shell | None = None
        self._sampler: Sampler | None = None
        if command.measure_hw:
            self._sampler = Sampler({**command.environment, **command.variables})

    async def result(self) -> CommandOutput:
        try:
            code = None if self._launch is None else await self._adopt(self._launch)
            if code is None:
                code = await self._start()
        except (TimeUp, asyncio.CancelledError) as reason:
            return await self._cut_short(reason)
        # A cancellation from here on leaves the intent open, and a resume takes the result.
        return await self._record(code)

    def close(self) -> None:
        if self._sampler is not None:
            self._sampler.stop()
        if self._shell is not None:
            is_settled = self._effects.path not in self._recorder.history.intents
            self._shells.release(self._shell, is_settled=is_settled)

    async def _adopt(self, launch: Launch) -> int | None:
        """The exit code, or None if the command is to be started."""
        folder = self._recorder.folder
        state = inspect(launch, folder)
        if state.status == "running":
            self._watch_hardware()
            state = await self._effects.in_time(settled(launch, folder))
        if state.exit is not None:
            return state.exit
        if state.status != "unstarted":
            await stop(launch, folder)
            if not self._command.rerun_if_lost:
                await self._abandon()
                raise OutcomeUnknown(
                    "the command was started, but died with no exit code while saage was not "
                    "running; it may have done all, some or none of its work"
                )
            self._effects.check(budget=False)  # it may be lost because its time was up
        await self._abandon()
        return None

    async def _start(self) -> int:
        effects = self._effects
        effects.check(budget=not effects.cleanup)
        check_startable(self._command)
        shell, launch, text = self._shells.prepare(self._command)
        self._shell, self._launch = shell, launch
        await effects.intend(KIND, launch)
        self._watch_hardware()
        has_reported = await effects.in_time(shell.run(text))
        code = exit_code(self._shells.spool + launch.token)
        if code is not None:
            return code
        if has_reported:
            raise OSError(errno.ENOSPC, "there was no room for a command's output or exit code")
        return await self._after_shell_died(shell, launch)

    async def _after_shell_died(self, shell: Shell, launch: Launch) -> int:
        stem = self._shells.spool + launch.token
        while (status := shell.process.poll()) is None:
            await asyncio.sleep(0.002)
        if not os.path.exists(stem + OUT):
            await self._abandon()
            raise StepError(
                "exit",
                f"{find_shell()} ended (status {status}) before it ran the command; "
                "saage needs a POSIX shell, which SAAGE_SHELL can name",
            )
        if os.path.exists(stem + EXIT):  # another process stopped it
            return _TERMINATED
        if status >= 0:  # signalled, as by `kill 0`, it passed on the command's own code
            return status
        await stop(launch, self._recorder.folder)
        return 128 - status

    async def _cut_short(self, reason: BaseException) -> CommandOutput:
        is_own = isinstance(reason, TimeUp) and reason.limit.path == self._effects.path
        code = None
        if self._launch is not None:
            try:
                await stop(self._launch, self._recorder.folder)
            except asyncio.CancelledError as cancelled:
                reason = cancelled
            code = exit_code(self._shells.spool + self._launch.token)
        if code is None and not is_own:
            await self._abandon()
            raise reason
        output = await self._record(code)
        if is_own and isinstance(reason, TimeUp):
            return output
        raise reason

    async def _record(self, code: int | None) -> CommandOutput:
        """No code means that the command's own time ran out."""
        recorder, launch = self._recorder, self._launch
        stdout = stderr = Stream()
        if launch is not None:
            stem = self._shells.spool + launch.token
            stdout, stderr = await keep(recorder, stem + OUT), await keep(recorder, stem + ERR)
        output = CommandOutput(
            _TIMED_OUT if code is None else code,
            stdout,
            stderr,
            timed_out=code is None,
            hardware={} if self._sampler is None else self._sampler.summary(),
        )
        output = self._effects.record(KIND, output)
        if launch is not None:
            recorder.after_sync(partial(remove_files, stem))
        return output

    async def _abandon(self) -> None:
        """Give up the launch, and keep what it printed for whoever looks into it."""
        if self._launch is None:
            return
        stem = self._shells.spool + self._launch.token
        with suppress(OSError):  # nothing depends on this copy
            for suffix in (OUT, ERR):
                await keep(self._recorder, stem + suffix, in_logs=True)
        self._effects.abandon()
        self._launch = None
        self._recorder.after_sync(partial(remove_files, stem))

    def _watch_hardware(self) -> None:
        if self._sampler is not None:
            self._sampler.start()
