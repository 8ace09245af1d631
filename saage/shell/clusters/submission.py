"""Gets one command to a cluster, and finds out what became of it there."""

from __future__ import annotations

import asyncio
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from saage.config.executors import PluginSpec
from saage.errors import StepError
from saage.runs.recorder import Recorder
from saage.shell.clusters.base import PREFIX, JobStatus, NoAnswer, QueueFull, refresh
from saage.shell.clusters.job_status import forget_listing, status_of
from saage.shell.clusters.poller import Watch
from saage.shell.launches import RECEIPT, STOPPED, State
from saage.shell.relay import ERR, OUT
from saage.shell.script import Command
from saage.shell.system import Job, Launch, this_system
from saage.threads import to_its_end
from saage.values import seconds

_UNKNOWN = "is not known to the scheduler"
_REACH_SECONDS = 5.0  # for a scheduler to answer, when someone is waiting to stop a job
_DYING_SECONDS = 45.0  # Slurm's grace is 30 by default


class Submission:
    def __init__(self, recorder: Recorder, job: Job) -> None:
        self._recorder, self._job = recorder, job
        self._watch = Watch.of(recorder, job)
        self._executor = self._watch.executor
        self._unsent: Command | None = None
        # An engine's death is no fault of the job's, and so uses up none of its reruns.
        self._unlisted = JobStatus("unstarted", _UNKNOWN)
        self._lag = seconds(job.spec.lag)

    async def prepare(self, command: Command) -> Launch:
        # Only an executor that has answered before is waited for: else its settings may be wrong.
        if not self._watch.has_answered:
            try:
                await self._watch.listing(soon=True)
            except NoAnswer as silence:
                raise StepError("job_failed", self._silent(silence)) from None
        self._unsent = command
        name = PREFIX + os.urandom(8).hex()
        return Launch(command.brief, *_here(), 0, "", name, self._job)

    async def run(self, launch: Launch) -> State:
        self._make_raw_files(launch)
        unlisted = JobStatus("lost", _UNKNOWN)
        async with self._watch.submitting:
            while command := self._unsent:
                if isinstance(self._job.spec, PluginSpec):  # it may send at any point from here
                    self._file(launch, RECEIPT).touch()
                self._unsent = None
                try:
                    await to_its_end(self._executor.submit, launch.token, self._job, command)
                except QueueFull as full:
                    self._unsent = command
                    self._recorder.warn(f"jobs wait for room on {self._job.executor}: {full}")
                    await asyncio.sleep(seconds(self._job.spec.poll))
                except NoAnswer as silence:
                    unlisted = JobStatus("lost", f"was not accepted ({silence})")
        forget_listing(self._job, self._recorder.folder)
        self._unlisted = unlisted
        return await self._follow(launch)

    async def adopt(self, launch: Launch) -> State:
        if self._was_never_sent(launch):
            return State("unstarted", 0)
        self._make_raw_files(launch)
        return await self._follow(launch)

    async def _follow(self, launch: Launch) -> State:
        self._watch.followed[launch.token] = None
        try:
            return await self._outcome(launch)
        except StepError as error:
            return await self._state(launch, JobStatus("failed", str(error)))
        finally:
            del self._watch.followed[launch.token]

    async def stop(self, launch: Launch) -> State:
        if self._unsent is not None or self._was_never_sent(launch):
            return State("lost", 0)
        with suppress(OSError):  # without it, a resume takes the cancelling for someone else's
            self._file(launch, STOPPED).touch()
        give_up = time.monotonic() + _REACH_SECONDS
        while True:
            try:
                return await self._cancel(launch)
            except NoAnswer as silence:
                if time.monotonic() > give_up:
                    self._recorder.warn(
                        f"job {launch.token} may still be running: {self._silent(silence)}. "
                        f"`saage cancel {self._recorder.folder.id}` tries again."
                    )
                    return State("running", time.time())
            await asyncio.sleep(1)

    def close(self, is_settled: bool) -> None:
        """A job holds nothing of this process."""

    async def _outcome(self, launch: Launch) -> State:
        name, over_since = launch.token, None
        while True:
            try:
                seen = await self._job_status(name)
                if seen is not None and seen.is_active:
                    over_since = None
                    if seen.detail:
                        self._recorder.warn(f"a job on {self._job.executor} {seen.detail}")
                    continue
                if seen is not None and seen.phase != "ended":
                    return await self._state(launch, seen)
                is_overdue = over_since is not None and time.monotonic() - over_since > self._lag
                if seen is not None:
                    code = await to_its_end(self._executor.collect, name, self._job)
                    if code is not None:
                        refresh(self._job.cwd)
                        return State("finished", 0, code)
                    if is_overdue:
                        return await self._state(launch, seen._replace(phase="failed"))
                # Missing twice, since it may have been on its way in the first time.
                elif over_since and (await to_its_end(self._executor.withdraw, name) or is_overdue):
                    return await self._state(launch, self._unlisted)
                over_since = over_since or time.monotonic()
            except NoAnswer as silence:
                over_since = None
                self._recorder.warn(f"{self._silent(silence)}; saage waits, and keeps asking")

    async def _cancel(self, launch: Launch) -> State:
        name, give_up = launch.token, time.monotonic() + _DYING_SECONDS
        is_asked = False
        while (seen := await self._job_status(name, soon=True)) is None or seen.is_active:
            is_running = seen is not None and seen.phase == "running"
            if is_running and is_asked and time.monotonic() < give_up:
                continue
            is_withdrawn = not is_running and await to_its_end(self._executor.withdraw, name)
            await to_its_end(self._executor.cancel, name)
            if is_withdrawn or is_asked:
                return State("lost", 0)
            is_asked = True
        if status_of(seen, is_stopped=True) == "finished":
            return State("finished", 0)  # it is for whoever adopts it to take the result
        with suppress(NoAnswer, OSError):
            await to_its_end(self._executor.fetch, name)
        return State("lost", 0)

    async def _job_status(self, name: str, soon: bool = False) -> JobStatus | None:
        return (await self._watch.listing(soon)).get(name) or self._executor.trace(name)

    async def _state(self, launch: Launch, seen: JobStatus) -> State:
        is_stopped = self._file(launch, STOPPED).exists()
        status = status_of(seen, is_stopped)
        reason = f"job {launch.token} on {self._job.executor} {seen.detail}"
        if status != "finished":
            return State(status, 0, reason=reason if seen.detail and not is_stopped else "")
        with suppress(NoAnswer):
            await to_its_end(self._executor.fetch, launch.token)
        timed_out = seen.phase == "timed_out"
        return State(status, 0, 124 if timed_out else 1, reason, timed_out)

    def _was_never_sent(self, launch: Launch) -> bool:
        """After a power cut, or on another host, a missing file proves nothing."""
        return (launch.host, launch.boot) == _here() and not self._file(launch, RECEIPT).exists()

    def _silent(self, silence: NoAnswer) -> str:
        return f"the executor {self._job.executor} does not answer: {silence}"

    def _make_raw_files(self, launch: Launch) -> None:
        for suffix in (OUT, ERR):
            self._file(launch, suffix).open("ab").close()

    def _file(self, launch: Launch, suffix: str) -> Path:
        return self._recorder.folder.spool / (launch.token + suffix)


def _here() -> tuple[str, str]:
    return socket.gethostname(), this_system().boot()
