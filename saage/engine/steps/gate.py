"""`gate`: wait for a person's yes or no."""

from __future__ import annotations

import asyncio

import msgspec

from saage.engine.branches import Parked
from saage.engine.node import StepNode
from saage.engine.outcome import Outcome, StepFailed
from saage.engine.scope import Scope
from saage.errors import StepError
from saage.runs import effect_kinds, paths
from saage.runs.inbox import Answer, Subject, answer_to
from saage.runs.records import Intent, Notice
from saage.spec import steps
from saage.values import listed

_POLL_SECONDS = 0.05


class Node(StepNode[steps.Gate, str]):
    never_tolerated = True

    def render(self, scope: Scope) -> str:
        return scope.render(self.step.prompt)

    async def perform(self, scope: Scope, prompt: str) -> Outcome:
        effects = scope.effects
        answer = effects.recorded(effect_kinds.ANSWER)
        if answer is None:
            if effects.intent(effect_kinds.QUESTION) is None:
                _show_changes(scope)
            question = await scope.question(prompt)
            answer = effects.record(effect_kinds.ANSWER, await _wait(scope, question))
            await effects.recorder.sync()
            effects.recorder.folder.inbox.remove(answer_to(question))
        result = {"approved": answer.approved, "note": answer.note}
        if answer.approved:
            return Outcome(result=result, passes=True)
        message = f"it was rejected: {answer.note}" if answer.note else "it was rejected"
        raise StepFailed("rejected", message, Outcome(result=result, verdict="fail"))


def _show_changes(scope: Scope) -> None:
    if changed := scope.tracker and scope.tracker.files_changed_by(paths.ROOT):
        names = listed(tuple(f"{path} ({word})" for path, word in changed.items()))
        text = f"so far: {names}. See the changes with: saage diff {scope.run.run_id}"
        scope.effects.recorder.append(Notice(path=scope.path, text=text, warning=False))


async def _wait(scope: Scope, question: Intent) -> Answer:
    run, recorder, gate_waits = scope.run, scope.effects.recorder, scope.run.gate_waits
    person, prompt = run.hooks.person, effect_kinds.QUESTION.read(question)
    subject = answer_to(question)
    asking: asyncio.Future[Answer | None] | None = None
    if run.notifier is not None:
        run.notifier.asked(question)
    gate_waits.gates.add(subject)
    try:
        while (answer := _left_answer(scope, subject)) is None:
            scope.effects.check(budget=False)
            if asking is None and person is not None and hasattr(person, "decide"):
                asking = asyncio.ensure_future(person.decide(scope.effects.path, prompt))
            if asking is None or asking.done():
                if asking is not None and (answer := _valid(scope, asking.result())):
                    return answer
                if not scope.may_park:
                    scope.effects.abandon()
                    raise StepError("rejected", "nobody answered, and a stopping flow cannot wait")
                if gate_waits.parked or gate_waits.is_complete(recorder):
                    gate_waits.parked.add(scope.effects.path)
                    raise Parked
            await asyncio.sleep(_POLL_SECONDS)
        return answer
    finally:
        gate_waits.gates.remove(subject)
        if asking is not None:
            asking.cancel()


def _left_answer(scope: Scope, subject: Subject) -> Answer | None:
    inbox = scope.effects.recorder.folder.inbox
    if (message := inbox.read(subject)) is None:
        return None
    if (answer := _valid(scope, msgspec.Raw(message))) is None:
        inbox.remove(subject)
    return answer


def _valid(scope: Scope, given: object) -> Answer | None:
    """Whatever is not an answer leaves the gate waiting."""
    try:
        answer: Answer | None = msgspec.json.decode(msgspec.json.encode(given), type=Answer | None)
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
        scope.warn(f"an answer that could not be read was ignored: {error}")
        return None
    return answer
