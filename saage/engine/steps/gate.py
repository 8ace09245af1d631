"""`gate`: wait for a person's yes or no."""

from __future__ import annotations

from functools import partial

from saage.engine.answers import answer_at
from saage.engine.node import StepNode
from saage.engine.outcome import Outcome, StepFailed
from saage.engine.scope import Scope
from saage.errors import StepError
from saage.runs import effect_kinds, paths
from saage.runs.records import Notice
from saage.spec import steps
from saage.values import listed


class Node(StepNode[steps.Gate, str]):
    never_tolerated = True

    def render(self, scope: Scope) -> str:
        return scope.render(self.step.prompt)

    async def perform(self, scope: Scope, prompt: str) -> Outcome:
        effects, decide = scope.effects, getattr(scope.run.hooks.person, "decide", None)
        if effects.effect is None and effects.intent(effect_kinds.QUESTION) is None:
            _show_changes(scope)
        answer = await answer_at(scope, effects, prompt, decide and partial(decide, effects.path))
        if answer is None:
            raise StepError("rejected", "nobody answered, and a stopping flow cannot wait")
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
