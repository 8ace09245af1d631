"""`counting_loop`: a body, until a condition holds or the cap is reached."""

from __future__ import annotations

from saage.engine.node import Body, Hydrate, StepNode
from saage.engine.scope import Scope
from saage.engine.verdicts import conclude
from saage.runs.records import StepFinished
from saage.spec import steps


class Node(StepNode[steps.CountingLoop, int]):
    def __init__(self, step: steps.CountingLoop, hydrate: Hydrate) -> None:
        super().__init__(step, hydrate)
        self._body = Body(step.body, hydrate)

    def render(self, scope: Scope) -> int:
        return scope.count("max_iterations", self.step.max_iterations)

    async def perform(self, scope: Scope, cap: int) -> None:
        metrics, exit_when = scope.outcome.metrics, self.step.exit_when
        metrics.update(iterations=0, exit_reason="failed")
        trail: list[StepFinished] = []
        for number in range(1, cap + 1):
            trail = await self._body.run(scope.iteration(number, cap))
            if trail[-1].stops:
                break
            if exit_when is not None and scope.holds(exit_when):
                metrics["exit_reason"] = "exit_when"
                break
        else:
            metrics["exit_reason"] = "max_iterations"
        conclude(scope, trail)
