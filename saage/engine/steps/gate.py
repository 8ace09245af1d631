"""`gate`: wait for a person's yes or no."""

from __future__ import annotations

import asyncio

import msgspec

from saage.engine.branches import Parked
from saage.engine.nodes import StepNode, fail
from saage.engine.scope import Scope
from saage.engine.services import Answer
from saage.runs.history import GATE
from saage.runs.records import Intent
from saage.spec import steps

_POLL_SECONDS = 0.05


class Node(StepNode[steps.Gate, str]):
    firm = True

    def render(self, scope: Scope) -> str:
        return scope.render(self.step.prompt)

    async def perform(self, scope: Scope, prompt: str) -> None:
        effects, outcome = scope.effects, scope.outcome
        answer = effects.recorded(Answer)
        if answer is None:
            if effects.intent(str) is None:
                await effects.intend(GATE, prompt)
            subject = answer_subject(scope.history.intents[effects.path])
            answer = effects.record(GATE, await _wait(scope, subject))
            await effects.recorder.sync()
            effects.recorder.folder.discard_message(subject)
        outcome.result = {"approved": answer.approved, "note": answer.note}
        outcome.passes = answer.approved
        if not answer.approved:
            outcome.verdict = "fail"
            fail(
                scope,
                "rejected",
                f"it was rejected: {answer.note}" if answer.note else "it was rejected",
            )


def answer_subject(question: Intent) -> str:
    """Names one asking of a gate, so that an old answer cannot open it when it asks again."""
    return f"{question.path} {question.clock}"


async def _wait(scope: Scope, subject: str) -> Answer:
    run, recorder = scope.run, scope.effects.recorder
    person, prompt = run.hooks.person, scope.effects.intent(str) or ""
    asking: asyncio.Future[Answer | None] | None = None
    if run.notifier is not None:
        run.notifier.asked(scope.effects.path, subject)
    run.waiting_gates += 1
    try:
        while (message := recorder.folder.message(subject)) is None:
            scope.effects.check(budget=False)
            if asking is None and person is not None:
                asking = asyncio.ensure_future(person.decide(scope.effects.path, prompt))
            if asking is None or asking.done():
                if asking is not None and (answer := asking.result()) is not None:
                    return answer
                stuck = run.waiting_gates + sum(is_held_up() for is_held_up in run.queued)
                if run.parked or (stuck == recorder.branches and not _answered(scope)):
                    run.parked = True
                    raise Parked
            await asyncio.sleep(_POLL_SECONDS)
        return msgspec.json.decode(message, type=Answer)
    finally:
        run.waiting_gates -= 1
        if asking is not None:
            asking.cancel()


def _answered(scope: Scope) -> bool:
    """Whether another gate has an answer that it has yet to pick up."""
    folder, intents = scope.effects.recorder.folder, scope.history.intents.values()
    return any(i.kind == GATE and folder.message(answer_subject(i)) is not None for i in intents)
