"""`polling_loop`: poll a job until it is complete, has failed, or the wait is over."""

from __future__ import annotations

from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from saage.engine import verdicts
from saage.engine.node import Body, Hydrate, StepNode, fail
from saage.engine.scope import Scope
from saage.runs.effects import TimeLimit, TimeUp
from saage.runs.records import StepFinished
from saage.spec import steps


class Timing(NamedTuple):
    interval: float
    max_wait: float


class Node(StepNode[steps.PollingLoop, Timing]):
    firm = True

    def __init__(self, step: steps.PollingLoop, hydrate: Hydrate) -> None:
        super().__init__(step, hydrate)
        self._poll = Body(step.poll, hydrate)
        self._status = Body(step.status, hydrate) if step.status else None

    def render(self, scope: Scope) -> Timing:
        return Timing(
            scope.duration("interval_seconds", self.step.interval_seconds),
            scope.duration("max_wait_seconds", self.step.max_wait_seconds),
        )

    async def perform(self, scope: Scope, timing: Timing) -> None:
        cap = TimeLimit(scope.effects.step, timing.max_wait, scope.state.clock_from)
        scope.outcome.metrics["iterations"] = 0
        try:
            await self._watch(replace(scope, effects=scope.effects.limited(cap)), timing.interval)
        except TimeUp as stop:
            if stop.limit is not cap:
                raise
            scope.outcome.metrics["exit_reason"] = "timeout"
            message = f"the job was not complete after max_wait_seconds ({cap.seconds:g} s)"
            fail(scope, "timeout", message)

    async def _watch(self, scope: Scope, interval: float) -> None:
        for number in count(1):
            trail = await self._look(scope.iteration(number))
            # Polls from before a resume of this failed step must not end it the same way again.
            if number > scope.state.spent_iterations and self._is_over(scope, trail):
                return
            progress = scope.state.progress
            if progress is not None and progress.iteration == number:  # else: a replay
                waited = scope.effects.recorder.clock() - trail[-1].clock
                await scope.effects.pause(interval - waited)

    async def _look(self, scope: Scope) -> list[StepFinished]:
        if self._status is None:
            return await self._poll.run(scope.asked_for("status"))
        await self._poll.run(replace(scope, role=None, strict=True))
        return await self._status.run(scope.asked_for("status"))

    def _is_over(self, scope: Scope, trail: list[StepFinished]) -> bool:
        outcome, last = scope.outcome, trail[-1]
        verdict = verdicts.verdict(trail)
        outcome.result_of = last.path
        if verdict == "fail":
            outcome.metrics["exit_reason"] = "job_failed"
            fail(scope, "job_failed", f"step {last.id} says that the job has failed")
        elif last.stops and self._status is not None:
            outcome.metrics["exit_reason"] = "failed"
            verdicts.conclude(scope, trail)
        elif verdict == "complete" and last.status == "ok":
            outcome.metrics["exit_reason"] = "complete"
            outcome.passes, outcome.verdict = True, verdict
        else:
            if verdict not in (None, *verdicts.FITTING["status"]):
                scope.warn(f"'{verdict}' counts as running; say {verdicts.choices('status')}")
            return False
        return True
