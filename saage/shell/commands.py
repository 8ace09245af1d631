"""Runs a command once, however often the engine dies meanwhile.

A command is started only after its intent is synced to the ledger. So whenever the engine dies, the
command either will never start, or can be found and adopted by a resume. Cluster jobs are the same.
"""

from __future__ import annotations

import asyncio
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol, TypeVar

from msgspec.structs import replace

from saage.errors import StepError
from saage.runs import effect_kinds
from saage.runs.effects import Effects, TimeUp
from saage.runs.folder import RunFolder
from saage.runs.output import CommandOutput, Stream
from saage.runs.recorder import Recorder
from saage.shell import timeout_watchdog
from saage.shell.base import Job, Launch
from saage.shell.launch_state import (
    LAUNCH,
    State,
    launches,
    raw_files,
    remove_files,
    sweep,
)
from saage.shell.launch_state import inspect as inspect_local
from saage.shell.output_files import LARGE_BYTES, keep, size_of
from saage.shell.pool import Local, Shells, find_shell
from saage.shell.processes import let_go, start_detached
from saage.shell.relay import ERR, OUT
from saage.shell.script import Command, check_startable
from saage.shell.timeout_watchdog import FILE_CLOCK_LAG
from saage.shell.utilization import Sampler
from saage.threads import to_its_end

__all__ = [
    "LAUNCH",
    "LET_GO",
    "Command",
    "Job",
    "Launch",
    "OutcomeUnknown",
    "State",
    "find_shell",
    "inspect",
    "launches",
    "observe",
    "raw_files",
    "run_command",
    "stop",
    "sweep",
]

T = TypeVar("T")

LET_GO = "let go"  # cancelled with this message, a wait leaves its command for a resume to adopt
_TIMED_OUT = State("finished", 0, 124, timed_out=True)
_LOST = State("finished", 0, -1, "it died with no exit code while saage was not running")


class OutcomeUnknown(Exception):
    """The command died with no exit code while no engine was watching."""


class Launcher(Protocol):
    """Runs one command, locally or on a cluster. A StepError means that nothing was started."""

    async def prepare(self, command: Command) -> Launch:
        """The intent to record. Nothing can start yet."""

    async def run(self, launch: Launch) -> State:
        """Start what was prepared, and wait until it has an exit code or is gone."""

    async def adopt(self, launch: Launch) -> State:
        """Wait likewise for what an earlier engine prepared."""

    async def stop(self, launch: Launch) -> State:
        """Gives `lost` if it was stopped, `finished` if it had ended, `running` if unreachable."""

    def close(self, is_settled: bool) -> None: ...


async def run_command(effects: Effects, command: Command) -> CommandOutput:
    """The command's result: from the ledger, from the process that has it, or from a new one."""
    output = effects.recorded(effect_kinds.COMMAND)
    if output is None:
        execution = _Execution(effects, command)
        try:
            output = await execution.result()
        except OSError as error:
            raise effects.recorder.storage_halt(error) from None
        finally:
            execution.close()
    if output.exit == _LOST.exit:
        raise OutcomeUnknown(output.reason)
    return output


def inspect(launch: Launch, folder: RunFolder, fetch: bool = False) -> State:
    if launch.job is None:
        return inspect_local(launch, folder)
    from saage.shell.clusters.jobs import inspect_job

    return inspect_job(launch, folder, fetch)


def observe(launch: Launch, folder: RunFolder, has_engine: bool) -> State:
    """Like `inspect`, but also fetches a cluster job's output if no engine is doing that."""
    if launch.job is not None and has_engine:
        return State("running", time.time())
    return inspect(launch, folder, fetch=True)


async def stop(launch: Launch, effects: Effects) -> bool:
    """End a command or job that an earlier engine left. False if it is out of reach."""
    recorder = effects.recorder
    had_died = inspect(launch, recorder.folder).status == "lost"
    state = await _launcher(recorder, launch.job).stop(launch)
    # The intent stays if a resume can take the result, or must tell an agent that there is none.
    if state.status == "lost" and not (had_died and effects.part):
        await to_its_end(_keep_partial_output, recorder, launch)
        effects.abandon()
    return state.status != "running"


def _keep_partial_output(recorder: Recorder, launch: Launch) -> None:
    """Keep the output of an abandoned command in the logs, for debugging."""
    if recorder.history.opened.masked and not recorder.masker:
        return  # this process does not have the run's secrets, so it cannot mask them
    with suppress(OSError):  # nothing depends on this copy
        for raw in map(str, raw_files(launch, recorder.folder)):
            keep(recorder, raw, size_of(raw), True)


def _launcher(recorder: Recorder, job: Job | None) -> Launcher:
    if job is None:
        return Local(recorder)
    from saage.shell.clusters.jobs import Submission

    return Submission(recorder, job)


class _Execution:
    def __init__(self, effects: Effects, command: Command) -> None:
        self._effects = effects
        self._recorder = effects.recorder
        self._command = command
        self._spool = Shells.of(effects.recorder).spool
        self._launch = effects.intent(LAUNCH)
        # The ledger says where a command is; the flow and the config may have changed since.
        self._launcher = _launcher(self._recorder, (self._launch or command).job)
        self._reruns = 0
        self._is_late = False
        self._cancelled: asyncio.CancelledError | None = None  # raised once the result is recorded
        self._sampler: Sampler | None = None
        if command.measure_hw:
            self._sampler = Sampler({**command.environment, **command.variables})

    async def result(self) -> CommandOutput:
        try:
            state = await (self._start() if self._launch is None else self._adopt(self._launch))
            while state.exit is None:
                state = await self._start_again(state)
        except (TimeUp, asyncio.CancelledError) as reason:
            if reason.args == (LET_GO,):
                raise
            output = await self._cut_short(reason)
        else:
            output = await self._record(state)
        if self._cancelled is not None:
            raise self._cancelled
        return output

    def close(self) -> None:
        if self._sampler is not None:
            self._sampler.stop()
        self._launcher.close(self._effects.path not in self._recorder.history.intents)

    async def _adopt(self, launch: Launch) -> State:
        halt = self._recorder.halt
        if launch.due is not None:
            launch = await self._keep_to_time(launch, launch.due)
        if launch.job is None:
            if (state := inspect(launch, self._recorder.folder)).status != "running":
                return state
        elif halt is not None and halt.kind == "cancelled" and not self._effects.cleanup:
            raise halt  # it could not be stopped, and is not to be waited for either
        elif self._command.may_have_moved and self._command.job not in (None, launch.job):
            launch = await self._move(launch)
        self._watch(launch)
        return await self._effects.in_time(self._launcher.adopt(launch))

    async def _keep_to_time(self, launch: Launch, was_due: float) -> Launch:
        """A command that ran past its time with no engine has timed out, however it then ended."""
        due = self._due()
        if due is None or due > max(was_due, time.time()) + 1:
            if inspect(launch, self._recorder.folder).status == "running":
                self._launch = launch = replace(launch, due=due)  # --force has given it more time
                await self._effects.intend(LAUNCH, launch)
        elif due <= time.time() + FILE_CLOCK_LAG:
            state = inspect(launch, self._recorder.folder)
            # An engine that stops a command on the dot leaves a file time from just before.
            if state.last_alive > was_due - (FILE_CLOCK_LAG if state.status == "lost" else 0):
                self._is_late = True
                await self._effects.in_time(asyncio.sleep(2 * FILE_CLOCK_LAG))  # raises TimeUp
        return launch

    def _due(self) -> float | None:
        left = self._effects.seconds_left()
        return None if left is None else round(time.time() + left, 3)

    async def _move(self, launch: Launch) -> Launch:
        """Look for the job at the cluster's new address, when the old one no longer answers."""
        old, new = launch.job, self._command.job
        if old and new and type(old.spec) is type(new.spec):
            self._launch = launch = replace(launch, job=replace(old, spec=new.spec))
            self._launcher = _launcher(self._recorder, launch.job)
            await self._effects.intend(LAUNCH, launch)
        return launch

    async def _start(self) -> State:
        effects = self._effects
        if self._cancelled is not None:
            raise self._cancelled
        effects.check(budget=not effects.cleanup, is_free=True)
        check_startable(self._command)
        launch = await self._launcher.prepare(self._command)
        since = next((limit.since for limit in effects.limits if limit.path == effects.path), None)
        self._launch = launch = replace(launch, due=self._due(), since=since)
        self._watch(launch)
        await effects.intend(LAUNCH, launch)
        try:
            return await effects.in_time(self._launcher.run(launch))
        except StepError:
            await self._abandon()
            raise

    async def _start_again(self, state: State) -> State:
        """After a launch that has ended with no exit code."""
        launch = self._launch
        assert launch is not None
        if state.status != "unstarted":
            await self._launcher.stop(launch)
            if not self._command.rerun_if_lost:
                return _LOST
            self._effects.check(budget=False)  # it may be lost because its time was up
        if launch.job is not None and state.reason:
            self._reruns += state.status == "lost"
            if self._reruns > launch.job.spec.reruns:
                reason = f"{state.reason}, and its {launch.job.spec.reruns} `reruns` are used up"
                return State("finished", 0, 1, reason)
            self._recorder.warn(f"{state.reason}; it is submitted again", self._effects.step)
        await self._abandon()
        self._launcher = _launcher(self._recorder, self._command.job)
        return await self._start()

    async def _cut_short(self, reason: BaseException) -> CommandOutput:
        launch, state = self._launch, State("lost", 0)
        if launch is not None:
            try:
                state = await self._launcher.stop(launch)
            except asyncio.CancelledError as cancelled:
                self._cancelled = cancelled
                state = State("running", 0) if launch.job else await self._launcher.stop(launch)
        is_own = isinstance(reason, TimeUp) and reason.limit.path == self._effects.path
        if is_own and launch and state.status == "finished" and state.exit is None:
            state = await self._launcher.adopt(launch)  # only its output is still to come
        if is_own and state.status != "running":
            return await self._record(_TIMED_OUT if state.exit is None or self._is_late else state)
        if state.exit is not None:
            await self._record(state)
        elif state.status == "lost":
            await self._abandon()
        raise self._cancelled or reason

    async def _record(self, state: State) -> CommandOutput:
        assert state.exit is not None
        stem = self._spool + self._launch.token if self._launch else ""
        output = CommandOutput(
            exit=state.exit,
            stdout=await self._keep(stem + OUT) if stem else Stream(),
            stderr=await self._keep(stem + ERR) if stem else Stream(),
            timed_out=state.timed_out,
            hardware=await self._in_thread(self._sampler.summary) if self._sampler else {},
            reason=state.reason,
        )
        output = self._effects.record(effect_kinds.COMMAND, output)
        if self._launch is not None:
            self._recorder.after_sync(partial(remove_files, stem, self._launch.job is not None))
        return output

    async def _abandon(self) -> None:
        if self._launch is None:
            return
        stem = self._spool + self._launch.token
        await self._in_thread(partial(_keep_partial_output, self._recorder, self._launch))
        self._effects.abandon()
        self._recorder.after_sync(partial(remove_files, stem, self._launch.job is not None))
        self._launch = None

    async def _keep(self, raw: str) -> Stream:
        size = size_of(raw)
        work = partial(keep, self._recorder, raw, size, False)
        return work() if size <= LARGE_BYTES else await self._in_thread(work)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await to_its_end(work, on_cancel=partial(setattr, self, "_cancelled"))

    def _watch(self, launch: Launch) -> None:
        if launch.due is not None:
            self._recorder.shared(timeout_watchdog, partial(_start_watchdog, self._recorder))
        if self._sampler is not None:
            self._sampler.start()


def _start_watchdog(recorder: Recorder) -> None:
    folder = os.path.abspath(recorder.folder.path)
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = start_detached(timeout_watchdog.__name__, folder, **streams)

    def leave() -> None:
        if not launches(recorder.history, recorder.folder):
            process.kill()
        let_go(process)

    recorder.closing.callback(leave)
