"""`agent`: a model with tools, until it gives an answer that the step can use."""

from __future__ import annotations

import json
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from saage.config import ProviderSpec
from saage.engine import agent_setup, captures, verdict_text, verdicts
from saage.engine.discard import retire
from saage.engine.node import StepNode, fail
from saage.engine.protect import protecting
from saage.engine.scope import Scope
from saage.harness.loop import Assignment, Brief, Ending, Opening, converse
from saage.runs.records import Retired
from saage.spec import steps
from saage.values import head_and_tail

if TYPE_CHECKING:
    from saage.harness.external.conversation import Commission


class _Reading(NamedTuple):
    """What the step takes from an agent's answers."""

    result: Any
    values: dict[str, Any]
    verdict: str | None
    unmatched: str
    misfit: str  # how the answer departs from the schema


class Node(StepNode[steps.Agent, Brief]):
    def render(self, scope: Scope) -> Brief:
        step = self.step
        if spec := scope.run.models.program_for(scope.pin, step):
            return self._commission(scope, spec)
        system = agent_setup.system_prompt(scope, step)
        return Assignment(
            opening=Opening(system, self._task(scope, system)),
            model=scope.run.models.for_step(scope.pin, step),
            tools={},
            bench=agent_setup.workbench(scope, step),
            max_steps=scope.count("max_steps", step.max_steps, least=1),
            # A provider that enforces the schema would leave no room for the verdict.
            schema=None if scope.role else step.schema,
            review=partial(self._review, scope),
        )

    def _commission(self, scope: Scope, spec: ProviderSpec) -> Commission:
        from saage.engine import programs
        from saage.harness.external.conversation import Commission

        step = self.step
        system = programs.system_prompt(scope, step)
        return Commission(
            opening=Opening(system, self._task(scope, system)),
            bench=agent_setup.workbench(scope, step),
            max_steps=scope.count("max_steps", step.max_steps, least=1),
            review=partial(self._review, scope),
            spec=spec,
            command=programs.command(scope.run, step, spec),
            limits=programs.limits(scope.run, scope.flow, step, scope.environments.for_agent),
        )

    async def perform(self, scope: Scope, brief: Brief) -> None:
        spec = scope.run.models.program_for(scope.pin, self.step)
        await _start_over_if_changed(scope, brief.opening, spec.type if spec else None)
        async with protecting(scope, brief.bench.protect):
            ending = await self._converse(scope, brief)
        self._conclude(scope, ending)

    async def _converse(self, scope: Scope, brief: Brief) -> Ending:
        if isinstance(brief, Assignment):
            return await converse(
                scope.effects, await agent_setup.equipped(scope, self.step, brief)
            )
        from saage.harness.external import conversation

        return await conversation.converse(scope.effects, cast("Commission", brief))

    def _task(self, scope: Scope, system: str) -> str:
        step = self.step
        if step.prompt is not None:
            task = scope.render(step.prompt)
        else:
            described = scope.flow.skills[step.skill or ""].description
            task = agent_setup.skill_text(scope, step, described) or step.description
        parts = [task if task.strip() else "Follow your instructions.", *scope.briefing]
        if step.schema is not None:
            parts.append(
                f"Give your final answer as JSON under this schema:\n{json.dumps(step.schema)}"
            )
        if scope.role and not _names_a_verdict(system + task):
            parts.append(f"End your final answer with {verdicts.choices(scope.role)}.")
        return "\n\n".join(parts)

    def _read(self, answers: list[str]) -> _Reading:
        # An agent that is asked again may give only what was missing.
        search = captures.searching("\n".join(answers))
        values, unmatched = captures.capture(self.step.set, search)
        result, misfit = answers[-1] if answers else "", ""
        if self.step.schema is not None:
            result, misfit = captures.fitting_json(answers, self.step.schema)
        verdict = verdict_text.in_answers(answers)
        return _Reading(result, values, verdict, unmatched, misfit)

    def _review(self, scope: Scope, answers: list[str]) -> str:
        reading, faults = self._read(answers), []
        if reading.misfit:
            faults.append(f"Your answer does not fit the JSON schema: {reading.misfit}.")
        if reading.unmatched:
            faults.append(f"Your answer must contain text that matches {reading.unmatched}.")
        role = scope.role or ("check" if _is_in_doubt(scope, reading) else None)
        if role and reading.verdict not in verdicts.FITTING[role]:
            choices = verdicts.choices(role)
            faults.append(
                f"Your answer must end with {choices}, on a line alone, and give no other verdict."
            )
        return "\n".join([*faults, "Give your final answer again."]) if faults else ""

    def _conclude(self, scope: Scope, ending: Ending) -> None:
        outcome, reading = scope.outcome, self._read(ending.answers)
        scope.store.names.update(reading.values)
        outcome.result = reading.result
        # Words said on the way are no verdict.
        verdict = "fail" if _is_in_doubt(scope, reading) else reading.verdict
        outcome.verdict = None if ending.failure or verdict == verdict_text.UNCLEAR else verdict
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


def _is_in_doubt(scope: Scope, reading: _Reading) -> bool:
    """Any agent under a check can fail it, so any of them must be understood."""
    return scope.judged and scope.role != "status" and reading.verdict == verdict_text.UNCLEAR


def _names_a_verdict(instructions: str) -> bool:
    return any(map(verdict_text.is_in_capitals, verdict_text.MENTION.finditer(instructions)))


async def _start_over_if_changed(scope: Scope, opening: Opening, program: str | None) -> None:
    """A half-finished conversation goes on only with the program that began it and, after
    --force, only if it was asked the same thing."""
    recorder, started = scope.effects.recorder, scope.state.started
    begun, whose = scope.effects.at("opening").recorded(Opening), scope.effects.at("uses")
    mask = recorder.masker.text
    if begun is not None and (
        whose.recorded(str) != program
        or (scope.run.forced and begun != Opening(mask(opening.system), mask(opening.task)))
    ):
        await retire(recorder, Retired(steps=(started.path,)))
        recorder.append(started)
    if program is not None and whose.recorded(str) != program:
        whose.record("uses", program)
