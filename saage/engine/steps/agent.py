"""`agent`: a model with tools, until it gives an answer that the step can use."""

from __future__ import annotations

import json
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from saage.config import ProviderSpec
from saage.engine import agent_setup, captures, verdict_text, verdicts
from saage.engine.continuation import prompt_for
from saage.engine.node import StepNode
from saage.engine.outcome import Outcome, StepFailed
from saage.engine.protect import marked, protecting, undo_earlier_changes
from saage.engine.scope import Scope
from saage.errors import FailureKind
from saage.harness.loop import Ending, ModelTask, Task, converse
from saage.runs import effect_kinds
from saage.runs.effect_kinds import USES
from saage.runs.messages import Prompt
from saage.spec import steps
from saage.values import head_and_tail
from saage.workspace.protection import at_work

if TYPE_CHECKING:
    from saage.harness.external.conversation import ProgramTask

_REASON_CHARS = 3000


class _Reading(NamedTuple):
    """What the step takes from an agent's answers."""

    result: Any
    values: dict[str, Any]
    verdict: str | None
    unmatched: str
    misfit: str  # how the answer departs from the schema


class Node(StepNode[steps.Agent, Task]):
    def render(self, scope: Scope) -> Task:
        step = self.step
        if scope.texts(step.protect):
            scope = marked(scope)
        if spec := scope.run.models.program_for(scope.pin, step):
            return self._program_task(scope, spec)
        return ModelTask(
            prompt=self._prompt(scope, agent_setup.system_prompt(scope, step), None),
            model=scope.run.models.for_step(scope.pin, step),
            tools={},
            bench=agent_setup.workbench(scope, step),
            max_steps=scope.count("max_steps", step.max_steps, least=1),
            # A provider that enforces the schema would leave no room for the verdict.
            schema=None if scope.role else step.schema,
            review=partial(self._review, scope),
        )

    def _program_task(self, scope: Scope, spec: ProviderSpec) -> ProgramTask:
        from saage.engine import agent_program_setup
        from saage.harness.external.conversation import ProgramTask

        step = self.step
        return ProgramTask(
            prompt=self._prompt(scope, agent_setup.program_system_prompt(scope, step), spec.type),
            bench=agent_setup.workbench(scope, step),
            max_steps=scope.count("max_steps", step.max_steps, least=1),
            review=partial(self._review, scope),
            spec=spec,
            command=agent_program_setup.command(scope.run, step, spec),
            limits=agent_program_setup.limits(
                scope.run, scope.flow, step, scope.environments.for_agent
            ),
        )

    async def perform(self, scope: Scope, task: Task) -> Outcome:
        spec = scope.run.models.program_for(scope.pin, self.step)
        await _record_prompt(scope, task, spec.type if spec else None)
        async with protecting(scope, task.bench.protect, scope.try_number):
            ending = await self._converse(scope, task)
        return self._outcome(scope, ending)

    async def _converse(self, scope: Scope, task: Task) -> Ending:
        if isinstance(task, ModelTask):
            async with agent_setup.commands_of(scope, task):
                return await converse(
                    scope.effects, await agent_setup.with_tools(scope, self.step, task)
                )
        from saage.harness.external import conversation

        async with at_work(scope.effects, scope.tracker):
            return await conversation.converse(scope.effects, cast("ProgramTask", task))

    def _prompt(self, scope: Scope, system: str, program: str | None) -> Prompt:
        step = self.step
        if step.prompt is not None:
            task = scope.render(step.prompt)
        else:
            described = scope.flow.skills[step.skill or ""].description
            task = agent_setup.skill_text(scope, step, described) or step.description
        parts = [task if task.strip() else "Follow your instructions.", *scope.prompt_notes]
        if step.schema is not None:
            parts.append(
                f"Give your final answer as JSON under this schema:\n{json.dumps(step.schema)}"
            )
        if scope.role and not _names_a_verdict(system + task):
            parts.append(f"End your final answer with {verdicts.choices(scope.role)}.")
        return prompt_for(scope, step, system, parts, program)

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

    def _outcome(self, scope: Scope, ending: Ending) -> Outcome:
        reading = self._read(ending.answers)
        scope.store.names.update(reading.values)
        outcome = Outcome(result=reading.result)
        verdict = "fail" if _is_in_doubt(scope, reading) else reading.verdict
        # An agent that did not finish has given no verdict, whatever it said on the way.
        outcome.verdict = None if ending.failure or verdict == verdict_text.UNCLEAR else verdict
        outcome.passes = outcome.verdict == "pass"
        problem = _problem(ending, reading)
        if problem or (scope.judged and not outcome.passes):
            outcome.feedback = head_and_tail("\n\n".join(ending.answers), verdicts.FEEDBACK_CHARS)
        if problem:
            raise StepFailed(*problem, outcome)
        return outcome


def _problem(ending: Ending, reading: _Reading) -> tuple[FailureKind, str] | None:
    said = head_and_tail(ending.answers[-1], 500) if ending.answers else ""
    if ending.failure:
        return ending.failure[0], head_and_tail(ending.failure[1], _REASON_CHARS)
    if reading.misfit:
        return "schema", f"its answer does not fit the schema: {reading.misfit}\n{said}"
    if reading.unmatched:
        return "no_match", f"nothing in its answer matches {reading.unmatched}\n{said}"
    return None


def _is_in_doubt(scope: Scope, reading: _Reading) -> bool:
    """Any agent under a check can fail it, so any of them must be understood."""
    return scope.judged and scope.role != "status" and reading.verdict == verdict_text.UNCLEAR


def _names_a_verdict(instructions: str) -> bool:
    return any(map(verdict_text.is_in_capitals, verdict_text.MENTION.finditer(instructions)))


async def _record_prompt(scope: Scope, task: Task, program: str | None) -> None:
    """A half-finished conversation goes on only with the program that began it and, after
    --force, only if it was asked the same thing."""
    effects, uses = scope.effects.at("opening"), scope.effects.at("uses")
    prompt, mask = task.prompt, scope.run.masker.text

    def outdated(begun: Prompt) -> list[str] | None:
        asked = mask(prompt.system), mask(prompt.text)
        is_edited = scope.run.forced and (begun.system, begun.text) != asked
        return [scope.path] if is_edited or uses.recorded(USES) != program else None

    begun = effects.recorded(effect_kinds.PROMPT)
    if begun is not None and outdated(begun):
        await undo_earlier_changes(scope, task.bench.protect, scope.try_number)
    if program is not None and begun is None:
        uses.record(USES, program)  # first, or a crash would leave a prompt with no program
    await scope.while_unchanged(effects, effect_kinds.PROMPT, prompt, outdated)
    if program is not None:
        uses.remember(USES, program)  # again, if the step has started over
