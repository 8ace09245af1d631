"""Runs a command once, however often the engine dies meanwhile.

The intent names a shell that is already waiting, and only when the intent is durable is the
command sent to it. The shell writes the output and the exit code to files. So at any instant a
command has either not begun, and never will, or can be adopted.
"""

from __future__ import annotations

import asyncio
import errno
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from saage.errors import StepError
from saage.runs.effects import Effects, TimeUp
from saage.runs.output import CommandOutput, Stream
from saage.shell.hardware import Sampler
from saage.shell.keeping import LARGE_BYTES, keep, size_of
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

T = TypeVar("T")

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
        self._cancelled: asyncio.CancelledError | None = None  # put off until the ledger is right
        self._sampler: Sampler | None = None
        if command.measure_hw:
            self._sampler = Sampler({**command.environment, **command.variables})

    async def result(self) -> CommandOutput:
        try:
            code = None if self._launch is None else await self._adopt(self._launch)
            if code is None:
                code = await self._start()
        except (TimeUp, asyncio.CancelledError) as reason:
            output = await self._cut_short(reason)
        else:
            output = await self._record(code)
        if self._cancelled is not None:
            raise self._cancelled
        return output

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
                raise self._cancelled or OutcomeUnknown(
                    "the command was started, but died with no exit code while saage was not "
                    "running; it may have done all, some or none of its work"
                )
            self._effects.check(budget=False)  # it may be lost because its time was up
        await self._abandon()
        return None

    async def _start(self) -> int:
        effects = self._effects
        if self._cancelled is not None:
            raise self._cancelled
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
        code = None
        if self._launch is not None:
            try:
                await stop(self._launch, self._recorder.folder)
            except asyncio.CancelledError as cancelled:
                self._cancelled = cancelled
            code = exit_code(self._shells.spool + self._launch.token)
        if isinstance(reason, TimeUp) and reason.limit.path == self._effects.path:
            return await self._record(code)
        if code is None:
            await self._abandon()
        else:
            await self._record(code)
        raise self._cancelled or reason

    async def _record(self, code: int | None) -> CommandOutput:
        """No code means that the command's own time ran out."""
        stem = self._shells.spool + self._launch.token if self._launch else ""
        output = CommandOutput(
            exit=_TIMED_OUT if code is None else code,
            stdout=await self._keep(stem + OUT) if stem else Stream(),
            stderr=await self._keep(stem + ERR) if stem else Stream(),
            timed_out=code is None,
            hardware=await self._in_thread(self._sampler.summary) if self._sampler else {},
        )
        output = self._effects.record(KIND, output)
        if stem:
            self._recorder.after_sync(partial(remove_files, stem))
        return output

    async def _abandon(self) -> None:
        """Give up the launch, and keep what it printed for whoever looks into it."""
        if self._launch is None:
            return
        stem = self._shells.spool + self._launch.token
        with suppress(OSError):  # nothing depends on this copy
            for suffix in (OUT, ERR):
                await self._keep(stem + suffix, in_logs=True)
        self._effects.abandon()
        self._launch = None
        self._recorder.after_sync(partial(remove_files, stem))

    async def _keep(self, raw: str, in_logs: bool = False) -> Stream:
        size = size_of(raw)
        work = partial(keep, self._recorder, raw, size, in_logs)
        return work() if size <= LARGE_BYTES else await self._in_thread(work)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        future = asyncio.get_running_loop().run_in_executor(None, work)
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as cancelled:
                self._cancelled = cancelled
        return future.result()

    def _watch_hardware(self) -> None:
        if self._sampler is not None:
            self._sampler.start()
