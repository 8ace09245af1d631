"""`counting_loop`: repeats a body until `exit_when` is true or `max_iterations` is reached."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pocketflow import AsyncNode

from saage.engine.node import Body, Cycle, Hydrate, Stage, StepNode
from saage.engine.outcome import Outcome, kept_on_failure
from saage.engine.scope import Scope
from saage.engine.verdicts import outcome_of
from saage.runs.loop_orders import orders_of
from saage.runs.records import StepFinished
from saage.spec import steps


@dataclass
class _Loop:
    scope: Scope
    cap: int
    metrics: dict[str, Any]
    records: list[StepFinished] = field(default_factory=list)  # of the latest iteration


class Node(StepNode[steps.CountingLoop, int]):
    def __init__(self, step: steps.CountingLoop, hydrate: Hydrate) -> None:
        super().__init__(step, hydrate)
        self._body = Body(step.body, hydrate)
        body, end = Stage(self._run_body), AsyncNode()
        body - "again" >> body
        body - "done" >> end
        self._cycle = Cycle(start=body)

    def render(self, scope: Scope) -> int:
        return scope.count("max_iterations", self.step.max_iterations)

    async def perform(self, scope: Scope, cap: int) -> Outcome:
        loop = _Loop(scope, cap, {"iterations": 0, "exit_reason": "failed"})
        if cap == 0:
            loop.metrics["exit_reason"] = "max_iterations"
        else:
            with kept_on_failure(scope.path, Outcome(metrics=loop.metrics)):
                await self._cycle.run(loop)
        outcome = outcome_of(scope, loop.records)
        outcome.metrics = loop.metrics
        return outcome

    async def _run_body(self, loop: _Loop) -> str:
        scope, metrics, exit_when = loop.scope, loop.metrics, self.step.exit_when
        # A started iteration always completes, so a resume ends the loop at the same one.
        if orders_of(scope.effects) and not scope.has_begun_pass(metrics["iterations"] + 1):
            metrics["exit_reason"] = "finish"
            return "done"
        metrics["iterations"] += 1
        loop.records = await self._body.run(scope.iteration(metrics["iterations"], loop.cap))
        if loop.records[-1].stops:
            metrics["exit_reason"] = "failed"
        elif exit_when is not None and scope.holds(exit_when):
            metrics["exit_reason"] = "exit_when"
        elif metrics["iterations"] == loop.cap:
            metrics["exit_reason"] = "max_iterations"
        else:
            return "again"
        return "done"
