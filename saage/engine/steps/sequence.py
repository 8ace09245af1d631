"""`sequence`: steps in order."""

from __future__ import annotations

from saage.engine.node import Body, Hydrate, StepNode
from saage.engine.outcome import Outcome
from saage.engine.scope import Scope
from saage.engine.verdicts import outcome_of
from saage.spec import steps


class Node(StepNode[steps.Sequence, None]):
    def __init__(self, step: steps.Sequence, hydrate: Hydrate) -> None:
        super().__init__(step, hydrate)
        self._body = Body(step.body, hydrate)

    async def perform(self, scope: Scope, plan: None) -> Outcome:
        return outcome_of(scope, await self._body.run(scope))
