"""`retry_loop`: an action and a check, until the check passes."""

from __future__ import annotations

from msgspec.structs import replace

from saage.engine import verdicts
from saage.engine.node import Body, Hydrate, StepNode, fail
from saage.engine.scope import Scope
from saage.spec import steps
from saage.values import head_and_tail


class Node(StepNode[steps.RetryLoop, int]):
    def __init__(self, step: steps.RetryLoop, hydrate: Hydrate) -> None:
        super().__init__(step, hydrate)
        self._action = Body(step.action, hydrate)
        self._check = Body(step.check, hydrate)

    def render(self, scope: Scope) -> int:
        return scope.count("max_iterations", self.step.max_iterations)

    async def perform(self, scope: Scope, allowance: int) -> None:
        outcome = scope.outcome
        outcome.metrics["iterations"] = 0
        cap = scope.state.spent_iterations + allowance
        feedback, firm = "", False
        for number in range(1, cap + 1):
            attempt = scope.iteration(number, cap)
            briefing = (f"The previous attempt did not pass. Feedback:\n\n{feedback}",)
            acting = replace(attempt, role=None, briefing=scope.briefing + briefing * (number > 1))
            action = await self._action.run(acting)
            outcome.result_of = action[-1].path
            deciding = action[-1:]
            if not action[-1].stops:
                deciding = await self._check.run(attempt.asked_for("check"))
                if verdicts.passes(deciding):
                    outcome.passes, outcome.verdict = True, verdicts.verdict(deciding)
                    outcome.metrics["exit_reason"] = "passed"
                    return
            feedback = verdicts.feedback(deciding, deciding[-1:])
            firm = any(record.failure and record.failure.firm for record in deciding)
        outcome.metrics["exit_reason"] = "exhausted"
        attempts = "1 attempt" if cap == 1 else f"{cap} attempts"
        last = f". The last one:\n{head_and_tail(feedback, 1500)}" if feedback else ""
        fail(scope, "exhausted", f"its check did not pass in {attempts}{last}", firm=firm)
        outcome.feedback = feedback
