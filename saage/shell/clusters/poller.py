"""A run's view of one cluster: one query per interval, however many jobs wait for it."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress

from saage.runs.recorder import Recorder
from saage.shell.clusters.base import JobStatus, NoAnswer, executor_for
from saage.shell.system import Job
from saage.values import seconds

_HURRIED_SECONDS = 0.5
_SUBMITS_AT_ONCE = 4

Listing = dict[str, JobStatus]


class Watch:
    def __init__(self, recorder: Recorder, job: Job) -> None:
        self.executor = executor_for(job, recorder.folder)
        self.has_answered = False
        self.submitting = asyncio.Semaphore(_SUBMITS_AT_ONCE)
        self.followed: dict[str, None] = {}  # jobs, in the order that their output is fetched
        self._interval = seconds(job.spec.poll)
        self._asked = float("-inf")
        self._coming: asyncio.Task[Listing | NoAnswer] | None = None
        self._hurry = asyncio.Event()
        self._asking = asyncio.Lock()
        recorder.closing.callback(lambda: self._coming and self._coming.cancel())

    @classmethod
    def of(cls, recorder: Recorder, job: Job) -> Watch:
        return recorder.shared((cls, repr(job.spec)), lambda: cls(recorder, job))

    async def listing(self, soon: bool = False) -> Listing:
        """The answer to a query that has not begun yet, and so knows of all that was done."""
        if self._coming is None:
            self._coming = asyncio.create_task(self._ask())
        if soon:
            self._hurry.set()
        answer = await asyncio.shield(self._coming)
        if isinstance(answer, NoAnswer):
            raise NoAnswer(*answer.args)
        return answer

    async def _ask(self) -> Listing | NoAnswer:
        async with self._asking:
            await asyncio.sleep(self._until(min(self._interval, _HURRIED_SECONDS)))
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._hurry.wait(), self._until(self._interval))
            self._coming = None
            self._hurry.clear()
            try:
                jobs = await asyncio.to_thread(self.executor.jobs)
            except NoAnswer as silence:
                return silence
            finally:
                self._asked = time.monotonic()
            self.has_answered = True
            await self._fetch_one(jobs)
            return jobs

    def _until(self, pause: float) -> float:
        return max(self._asked + pause - time.monotonic(), 0)

    async def _fetch_one(self, jobs: Listing) -> None:
        for name in self.followed:
            if name in jobs and jobs[name].phase == "running":
                self.followed[name] = self.followed.pop(name)
                with suppress(NoAnswer, OSError):  # `collect` will meet the same trouble
                    await asyncio.to_thread(self.executor.fetch, name)
                return
