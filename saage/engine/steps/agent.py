"""`agent`: a model with tools, until it gives an answer that the step can use."""

from __future__ import annotations

import json
from functools import partial
from typing import Any, NamedTuple

from saage.engine import captures, equipment, verdicts
from saage.engine.nodes import StepNode, fail
from saage.engine.protection import protecting
from saage.engine.retiring import retire
from saage.engine.scope import Role, Scope
from saage.harness.loop import Assignment, Ending, Opening, converse
from saage.runs.records import Retired
from saage.spec import steps
from saage.values import head_and_tail


class _Reading(NamedTuple):
    """What the step takes from an agent's answers."""

    result: Any
    values: dict[str, Any]
    verdict: str | None
    unmatched: str
    misfit: str  # how the answer departs from the schema


class Node(StepNode[steps.Agent, Assignment]):
    def render(self, scope: Scope) -> Assignment:
        step = self.step
        system = equipment.system_prompt(scope, step)
        return Assignment(
            opening=Opening(system, self._task(scope, system)),
            model=scope.run.models.for_step(scope.pin, step),
            tools={},
            bench=equipment.workbench(scope, step),
            max_steps=scope.count("max_steps", step.max_steps, least=1),
            # A provider that enforces the schema would leave no room for the verdict.
            schema=None if scope.role else step.schema,
            review=partial(self._review, scope.role),
        )

    async def perform(self, scope: Scope, assignment: Assignment) -> None:
        if scope.run.forced:
            await _start_over_if_changed(scope, assignment.opening)
        try:
            async with protecting(scope, assignment.bench.protect):
                assignment = await equipment.equipped(scope, self.step, assignment)
                ending = await converse(scope.effects, assignment)
        finally:
            if usage := scope.state.usage:
                scope.outcome.metrics.update(
                    input_tokens=usage.input_tokens,
                    output_tokens=usage.output_tokens,
                    cost_usd=usage.cost_usd,
                )
        self._conclude(scope, ending)

    def _task(self, scope: Scope, system: str) -> str:
        step = self.step
        if step.prompt is not None:
            task = scope.render(step.prompt)
        else:
            described = scope.flow.skills[step.skill or ""].description
            task = equipment.skill_text(scope, step, described) or step.description
        parts = [task if task.strip() else "Follow your instructions.", *scope.briefing]
        if step.schema is not None:
            parts.append(
                f"Give your final answer as JSON under this schema:\n{json.dumps(step.schema)}"
            )
        if scope.role and "action:" not in (system + task).lower():
            parts.append(f"End your final answer with {verdicts.choices(scope.role)}.")
        return "\n\n".join(parts)

    def _read(self, answers: list[str]) -> _Reading:
        # An agent that is asked again may give only what was missing.
        search = captures.searching("\n".join(answers))
        values, unmatched = captures.capture(self.step.set, search)
        result, misfit = answers[-1] if answers else "", ""
        if self.step.schema is not None:
            result, misfit = captures.fitting_json(answers, self.step.schema)
        verdict = verdicts.verdict_of(search(verdicts.VERDICT))
        return _Reading(result, values, verdict, unmatched, misfit)

    def _review(self, role: Role | None, answers: list[str]) -> str:
        reading, faults = self._read(answers), []
        if reading.misfit:
            faults.append(f"Your answer does not fit the JSON schema: {reading.misfit}.")
        if reading.unmatched:
            faults.append(f"Your answer must contain text that matches {reading.unmatched}.")
        if role and reading.verdict not in verdicts.FITTING[role]:
            faults.append(f"Your answer must end with {verdicts.choices(role)}.")
        return "\n".join([*faults, "Give your final answer again."]) if faults else ""

    def _conclude(self, scope: Scope, ending: Ending) -> None:
        outcome, reading = scope.outcome, self._read(ending.answers)
        scope.store.names.update(reading.values)
        outcome.result = reading.result
        # Words said on the way are no verdict.
        outcome.verdict = None if ending.failure else reading.verdict
        outcome.passes = outcome.verdict == "pass"
        said = head_and_tail(ending.answers[-1], 500) if ending.answers else ""
        if ending.failure:
            fail(scope, *ending.failure)
        elif reading.misfit:
            fail(scope, "schema", f"its answer does not fit the schema: {reading.misfit}\n{said}")
        elif reading.unmatched:
            fail(scope, "no_match", f"nothing in its answer matches {reading.unmatched}\n{said}")
        if outcome.failure or (scope.judged and not outcome.passes):
            outcome.feedback = head_and_tail("\n\n".join(ending.answers), verdicts.FEEDBACK_CHARS)


async def _start_over_if_changed(scope: Scope, opening: Opening) -> None:
    """After --force, a half-finished conversation goes on only if it was asked the same thing."""
    recorder, started = scope.effects.recorder, scope.state.started
    begun = scope.effects.at("opening").recorded(Opening)
    mask = recorder.masker.text
    if begun not in (None, Opening(mask(opening.system), mask(opening.task))):
        await retire(recorder, Retired(steps=(started.path,)))
        recorder.append(started)
