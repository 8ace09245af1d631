"""`polling_loop`: poll a job until it is complete, has failed, or the wait is over."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace
from pocketflow import AsyncNode

from saage.engine import verdicts
from saage.engine.node import Body, Cycle, Hydrate, Stage, StepNode
from saage.engine.outcome import Outcome, StepFailed, kept_on_failure
from saage.engine.scope import Scope
from saage.runs.effects import TimeUp
from saage.runs.records import StepFinished
from saage.spec import steps


class Timing(NamedTuple):
    interval: float
    max_wait: float


@dataclass
class _Loop:
    scope: Scope
    interval: float
    outcome: Outcome
    earlier_polls: int  # from failed tries; their verdicts must not end this try too
    number: int = 0  # of the latest poll
    records: list[StepFinished] = field(default_factory=list)  # of the steps that gave its verdict


class Node(StepNode[steps.PollingLoop, Timing]):
    never_tolerated = True

    def __init__(self, step: steps.PollingLoop, hydrate: Hydrate) -> None:
        super().__init__(step, hydrate)
        self._poll = Body(step.poll, hydrate)
        self._status = Body(step.status, hydrate) if step.status else None
        poll, wait, end = Stage(self._run_poll), Stage(self._wait), AsyncNode()
        poll - "running" >> wait
        wait - "again" >> poll
        poll - "over" >> end
        self._cycle = Cycle(start=poll)

    def render(self, scope: Scope) -> Timing:
        return Timing(
            scope.duration("interval_seconds", self.step.interval_seconds),
            scope.duration("max_wait_seconds", self.step.max_wait_seconds),
        )

    async def perform(self, scope: Scope, timing: Timing) -> Outcome:
        cap, outcome = scope.time_limit(timing.max_wait), Outcome(metrics={"iterations": 0})
        limited = replace(scope, effects=scope.effects.limited(cap))
        loop = _Loop(limited, timing.interval, outcome, scope.allowance(0).used_earlier)
        try:
            with kept_on_failure(scope.path, outcome):
                await self._cycle.run(loop)
        except TimeUp as stop:
            if stop.limit is not cap:
                raise
            outcome.metrics["exit_reason"] = "timeout"
            message = f"the job was not complete after max_wait_seconds ({cap.seconds:g} s)"
            raise StepFailed("timeout", message, outcome) from None
        return _ending(scope, loop.records, outcome)

    async def _run_poll(self, loop: _Loop) -> str:
        loop.number += 1
        loop.outcome.metrics["iterations"] = loop.number
        scope = loop.scope.iteration(loop.number)
        scope.rejection = scope.rejection.as_other_failure()
        if self._status is None:
            loop.records = await self._poll.run(scope.asked_for("status"))
        else:
            ignored = scope.rejection.instead("the job's status is checked anyway")
            await self._poll.run(replace(scope, role=None, strict=True, rejection=ignored))
            loop.records = await self._status.run(scope.asked_for("status"))
        if loop.number <= loop.earlier_polls:
            return "running"
        last, verdict = loop.records[-1], verdicts.verdict(loop.records)
        loop.outcome.result_of = last.path
        is_complete = verdict == "complete" and last.status == "ok"
        if is_complete or verdict == "fail" or (last.stops and self._status is not None):
            return "over"
        if verdict not in (None, *verdicts.FITTING["status"]):
            scope.warn(f"'{verdict}' counts as running; say {verdicts.choices('status')}")
        return "running"

    async def _wait(self, loop: _Loop) -> str:
        effects = loop.scope.effects
        if loop.scope.iterations_begun == loop.number:  # else the next poll is recorded already
            waited = effects.recorder.clock() - loop.records[-1].clock
            await effects.pause(loop.interval - waited)
        return "again"


def _ending(scope: Scope, records: list[StepFinished], outcome: Outcome) -> Outcome:
    """The loop's outcome, given its last poll."""
    last, metrics = records[-1], outcome.metrics
    if verdicts.verdict(records) == "fail":
        metrics["exit_reason"] = "job_failed"
        raise StepFailed("job_failed", f"step {last.id} reports that the job failed", outcome)
    if last.stops:
        metrics["exit_reason"] = "failed"
        return replace(verdicts.outcome_of(scope, records), metrics=metrics)
    metrics["exit_reason"] = "complete"
    return replace(outcome, passes=True, verdict="complete")
