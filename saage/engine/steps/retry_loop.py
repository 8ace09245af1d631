"""`retry_loop`: an action and a check, until the check passes."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace
from pocketflow import AsyncNode

from saage.engine import verdicts
from saage.engine.node import Body, Cycle, Hydrate, Stage, StepNode
from saage.engine.outcome import Outcome, StepFailed, kept_on_failure
from saage.engine.scope import Allowance, Scope
from saage.runs.records import Failure, StepFinished
from saage.spec import steps
from saage.values import head_and_tail


@dataclass
class _Loop:
    scope: Scope
    allowance: Allowance
    outcome: Outcome
    stop_on_failure: bool
    number: int = 0  # of the latest attempt
    feedback: str = ""  # on the latest attempt
    answer: str = ""  # the latest action's result, if that is text
    never_tolerated: bool = False  # a failure in the latest attempt
    given_up: Failure | None = None
    stopped_by: StepFinished | None = None

    def attempt(self) -> Scope:
        scope, cap = self.scope, self.allowance.cap
        rejection = scope.rejection.in_attempt(
            scope.step_id, self.number, cap, self.stop_on_failure
        )
        return replace(scope.iteration(self.number, cap), rejection=rejection)

    def after_miss(self, records: list[StepFinished]) -> str:
        self.feedback = verdicts.feedback(records, records[-1:])
        self.never_tolerated = any(r.failure and r.failure.never_tolerated for r in records)
        failure = records[-1].failure
        if self.stop_on_failure and records[-1].stops and not self._has_note(failure):
            self.stopped_by = records[-1]
            return "exhausted"
        if failure and failure.kind == "gave_up" and self.number > self.allowance.used_earlier:
            self.given_up = failure
        return "exhausted" if self.given_up or self.allowance.is_spent(self.number) else "retry"

    def _has_note(self, failure: Failure | None) -> bool:
        gate = self.scope.finished(failure.step) if failure and failure.kind == "rejected" else None
        return bool(gate and gate.result and gate.result["note"].strip())


class Node(StepNode[steps.RetryLoop, int]):
    def __init__(self, step: steps.RetryLoop, hydrate: Hydrate) -> None:
        super().__init__(step, hydrate)
        self._action = Body(step.action, hydrate)
        self._check = Body(step.check, hydrate)
        action, check, end = Stage(self._run_action), Stage(self._run_check), AsyncNode()
        action - "check" >> check
        action - "retry" >> action
        action - "exhausted" >> end
        check - "retry" >> action
        check - "exhausted" >> end
        check - "passed" >> end
        self._cycle = Cycle(start=action)

    def render(self, scope: Scope) -> int:
        return scope.count("max_iterations", self.step.max_iterations)

    async def perform(self, scope: Scope, attempts: int) -> Outcome:
        outcome = Outcome(metrics={"iterations": 0})
        loop = _Loop(scope, scope.allowance(attempts), outcome, self.step.stop_on_failure)
        if not loop.allowance.is_spent(0):
            with kept_on_failure(scope.path, outcome):
                await self._cycle.run(loop)
        if outcome.passes:
            outcome.metrics["exit_reason"] = "passed"
            return outcome
        if loop.stopped_by:  # as in a sequence, so that a resume runs that step again
            stopped = verdicts.outcome_of(scope, [loop.stopped_by])
            return replace(stopped, metrics={**outcome.metrics, "exit_reason": "failed"})
        outcome.metrics["exit_reason"], outcome.feedback = "exhausted", loop.feedback
        if failure := loop.given_up:
            outcome.metrics["exit_reason"] = "gave_up"
            raise StepFailed("gave_up", failure.message, outcome, loop.never_tolerated)
        made = "1 attempt" if loop.number == 1 else f"{loop.number} attempts"
        last = f"\nThe last attempt:\n{head_and_tail(loop.feedback, 1500)}" if loop.feedback else ""
        message = f"its check did not pass in {made}{last}"
        if loop.answer:  # it may say why the check cannot pass
            message = (
                f"{message.rstrip()}\nIts action's last answer: {head_and_tail(loop.answer, 500)}"
            )
        raise StepFailed("exhausted", message, outcome, loop.never_tolerated)

    async def _run_action(self, loop: _Loop) -> str:
        loop.number += 1
        loop.outcome.metrics["iterations"] = loop.number
        scope = replace(loop.attempt(), role=None)
        if self.step.fresh:
            scope.retried = None
        elif loop.number > 1:
            scope.retried = scope.retried or scope.path
        if loop.number > 1:
            scope.prompt_notes += (
                f"The previous attempt did not pass. Feedback:\n\n{loop.feedback}",
            )
        last = (await self._action.run(scope))[-1]
        loop.outcome.result_of = last.path
        loop.answer = last.result if isinstance(last.result, str) and not last.stops else ""
        return loop.after_miss([last]) if last.stops else "check"

    async def _run_check(self, loop: _Loop) -> str:
        scope = replace(loop.attempt().asked_for("check"), retried=None)  # a checker starts fresh
        records = await self._check.run(scope)
        if not verdicts.passes(records):
            return loop.after_miss(records)
        loop.outcome.passes, loop.outcome.verdict = True, verdicts.verdict(records)
        return "passed"
