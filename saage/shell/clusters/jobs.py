"""Submits, follows, stops and inspects cluster jobs, through any `Executor`."""

from __future__ import annotations

import asyncio
import hashlib
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from saage.config.executors import PluginSpec
from saage.errors import StepError, UsageError
from saage.runs.folder import RunFolder
from saage.runs.recorder import Recorder
from saage.shell.base import Job, Launch
from saage.shell.clusters.base import PREFIX, JobStatus, NoAnswer, QueueFull, executor_for, refresh
from saage.shell.launch_state import FETCHED, NOTES, RECEIPT, STOPPED, State, modified, this_system
from saage.shell.relay import ERR, EXIT, OUT
from saage.shell.script import Command
from saage.threads import to_its_end
from saage.values import seconds

_UNKNOWN = "is not known to the scheduler"
_REACH_SECONDS = 5.0  # for a scheduler to answer, when someone is waiting to stop a job
_DYING_SECONDS = 45.0  # Slurm's grace is 30 by default
_HURRIED_SECONDS = 0.5
_SUBMITS_AT_ONCE = 4
# `UsageError` is for a missing plug-in, which must not keep its run from being listed.
_UNREACHABLE = (NoAnswer, UsageError)


class Submission:
    """The `Launcher` for a cluster: submits one command, and follows the job to its end."""

    def __init__(self, recorder: Recorder, job: Job) -> None:
        self._recorder, self._job = recorder, job
        self._poller = Poller.of(recorder, job)
        self._executor = self._poller.executor
        self._unsent: Command | None = None
        # A job that is missing after an engine died does not count against `reruns`.
        self._unlisted = JobStatus("unstarted", _UNKNOWN)
        self._lag = seconds(job.spec.lag)

    async def prepare(self, command: Command) -> Launch:
        # Fail at once if the cluster has never answered, since its settings may be wrong.
        if not self._poller.has_answered:
            try:
                await self._poller.listing(soon=True)
            except NoAnswer as error:
                raise StepError("job_failed", self._no_answer_text(error)) from None
        self._unsent = command
        name = PREFIX + os.urandom(8).hex()
        return Launch(command.excerpt, *_here(), 0, "", name, self._job)

    async def run(self, launch: Launch) -> State:
        self._make_raw_files(launch)
        unlisted = JobStatus("lost", _UNKNOWN)
        async with self._poller.submitting:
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
                except NoAnswer as error:
                    unlisted = JobStatus("lost", f"was not accepted ({error})")
        _forget_answer(self._job, self._recorder.folder)
        self._unlisted = unlisted
        return await self._follow(launch)

    async def adopt(self, launch: Launch) -> State:
        if self._was_never_sent(launch):
            return State("unstarted", 0)
        self._make_raw_files(launch)
        return await self._follow(launch)

    async def _follow(self, launch: Launch) -> State:
        self._poller.followed[launch.token] = None
        try:
            return await self._outcome(launch)
        except StepError as error:
            return await self._state(launch, JobStatus("failed", str(error)))
        finally:
            del self._poller.followed[launch.token]

    async def stop(self, launch: Launch) -> State:
        if self._unsent is not None or self._was_never_sent(launch):
            return State("lost", 0)
        with suppress(OSError):  # this file tells a resume that saage cancelled the job
            self._file(launch, STOPPED).touch()
        give_up = time.monotonic() + _REACH_SECONDS
        while True:
            try:
                return await self._cancel(launch)
            except NoAnswer as error:
                if time.monotonic() > give_up:
                    self._recorder.warn(
                        f"job {launch.token} may still be running: {self._no_answer_text(error)}. "
                        "Cancel the run again to retry."
                    )
                    return State("running", time.time())
            await asyncio.sleep(1)

    def close(self, is_settled: bool) -> None:
        """There is nothing to release."""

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
                # It must be missing twice, since the first query may have overtaken the submit.
                elif over_since and (await to_its_end(self._executor.withdraw, name) or is_overdue):
                    return await self._state(launch, self._unlisted)
                over_since = over_since or time.monotonic()
            except NoAnswer as error:
                over_since = None
                self._recorder.warn(f"{self._no_answer_text(error)}; saage waits, and keeps asking")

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
        if _launch_status(seen, is_stopped=True) == "finished":
            return State("finished", 0)  # a later `adopt` collects the result
        with suppress(NoAnswer, OSError):
            await to_its_end(self._executor.fetch, name)
        return State("lost", 0)

    async def _job_status(self, name: str, soon: bool = False) -> JobStatus | None:
        return (await self._poller.listing(soon)).get(name) or self._executor.trace(name)

    async def _state(self, launch: Launch, seen: JobStatus) -> State:
        is_stopped = self._file(launch, STOPPED).exists()
        status = _launch_status(seen, is_stopped)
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

    def _no_answer_text(self, error: NoAnswer) -> str:
        return f"the executor {self._job.executor} does not answer: {error}"

    def _make_raw_files(self, launch: Launch) -> None:
        for suffix in (OUT, ERR):
            self._file(launch, suffix).open("ab").close()

    def _file(self, launch: Launch, suffix: str) -> Path:
        return self._recorder.folder.spool / (launch.token + suffix)


def _here() -> tuple[str, str]:
    return socket.gethostname(), this_system().boot()


class Poller:
    """A run's view of one cluster: one query per interval, however many jobs wait for it."""

    def __init__(self, recorder: Recorder, job: Job) -> None:
        self.executor = executor_for(job, recorder.folder)
        self.has_answered = False
        self.submitting = asyncio.Semaphore(_SUBMITS_AT_ONCE)
        self.followed: dict[str, None] = {}  # jobs, in the order that their output is fetched
        self._interval = seconds(job.spec.poll)
        self._asked = float("-inf")
        self._coming: asyncio.Task[dict[str, JobStatus] | NoAnswer] | None = None
        self._hurry = asyncio.Event()
        self._asking = asyncio.Lock()
        recorder.closing.callback(lambda: self._coming and self._coming.cancel())

    @classmethod
    def of(cls, recorder: Recorder, job: Job) -> Poller:
        return recorder.shared((cls, repr(job.spec)), lambda: cls(recorder, job))

    async def listing(self, soon: bool = False) -> dict[str, JobStatus]:
        """Waits for the next query, so that the answer includes all that was done before."""
        if self._coming is None:
            self._coming = asyncio.create_task(self._ask())
        if soon:
            self._hurry.set()
        answer = await asyncio.shield(self._coming)
        if isinstance(answer, NoAnswer):
            raise NoAnswer(*answer.args)
        return answer

    async def _ask(self) -> dict[str, JobStatus] | NoAnswer:
        async with self._asking:
            await asyncio.sleep(self._until(min(self._interval, _HURRIED_SECONDS)))
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._hurry.wait(), self._until(self._interval))
            self._coming = None
            self._hurry.clear()
            try:
                jobs = await asyncio.to_thread(self.executor.jobs)
            except NoAnswer as error:
                return error
            finally:
                self._asked = time.monotonic()
            self.has_answered = True
            await self._fetch_one(jobs)
            return jobs

    def _until(self, pause: float) -> float:
        return max(self._asked + pause - time.monotonic(), 0)

    async def _fetch_one(self, jobs: dict[str, JobStatus]) -> None:
        for name in self.followed:
            if name in jobs and jobs[name].phase == "running":
                self.followed[name] = self.followed.pop(name)
                with suppress(NoAnswer, OSError):  # `collect` will report the same error
                    await asyncio.to_thread(self.executor.fetch, name)
                return


class _Answer(msgspec.Struct):
    """The scheduler's last answer, kept in the spool so that inspecting many jobs is one query."""

    at: float
    jobs: dict[str, JobStatus] | None  # None if there was none


def _launch_status(
    seen: JobStatus, is_stopped: bool
) -> Literal["unstarted", "running", "finished", "lost"]:
    """A job that saage itself cancelled runs again. One that someone else did has failed."""
    if seen.is_active:
        return "running"
    if seen.phase == "lost" or (seen.phase == "cancelled" and is_stopped):
        return "lost"
    return "unstarted" if seen.phase == "unstarted" else "finished"


def inspect_job(launch: Launch, folder: RunFolder, fetch: bool = False) -> State:
    """For a process that is not waiting for the job. `fetch` also updates its raw output."""
    job, name, stem = launch.job, launch.token, str(folder.spool / launch.token)
    assert job is not None
    answer = _last_answer(job, folder)
    if answer.jobs is None:
        return State("running", answer.at)
    try:
        seen = answer.jobs.get(name) or executor_for(job, folder).trace(name)
    except _UNREACHABLE:
        return State("running", answer.at)
    if fetch and seen and seen.phase != "queued":
        _fetch_once(launch.token, job, folder, answer)
    if seen is not None and seen.is_active:
        return State("running", time.time())
    files = max(modified(stem + suffix) for suffix in (RECEIPT, EXIT, NOTES, STOPPED))
    if seen is None:
        return State("lost", files)
    return State(_launch_status(seen, Path(stem + STOPPED).exists()), seen.at or files)


def _forget_answer(job: Job, folder: RunFolder) -> None:
    _answer_file(job, folder).unlink(missing_ok=True)


def _fetch_once(name: str, job: Job, folder: RunFolder, answer: _Answer) -> None:
    """Fetch the output once for each answer from the scheduler, however often a reader asks."""
    stamp = folder.spool / (name + FETCHED)
    with suppress(*_UNREACHABLE, OSError):
        if not stamp.exists() or stamp.read_text() != str(answer.at):
            stamp.write_text(str(answer.at))
            executor_for(job, folder).fetch(name)


def _last_answer(job: Job, folder: RunFolder) -> _Answer:
    file = _answer_file(job, folder)
    with suppress(OSError, msgspec.DecodeError):  # another process may be writing it
        answer = msgspec.json.decode(file.read_bytes(), type=_Answer)
        if 0 <= time.time() - answer.at < seconds(job.spec.poll):
            return answer
    jobs = None
    with suppress(*_UNREACHABLE):
        jobs = executor_for(job, folder).jobs()
    answer = _Answer(time.time(), jobs)
    with suppress(OSError):
        file.write_bytes(msgspec.json.encode(answer))
    return answer


def _answer_file(job: Job, folder: RunFolder) -> Path:
    return folder.spool / f"{hashlib.sha256(repr(job.spec).encode()).hexdigest()[:16]}.jobs"
