"""`agent`: a model with tools, until it gives an answer that the step can use."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from saage.engine import agent_setup, captures, climbed_skills, verdicts
from saage.engine.continuation import prompt_for
from saage.engine.node import StepNode
from saage.engine.outcome import Outcome, StepFailed
from saage.engine.protect import marked, protecting, undo_earlier_changes
from saage.engine.scope import Scope
from saage.engine.team import Team
from saage.errors import FailureKind
from saage.harness.loop import Ending, Task
from saage.harness.tools.base import ChatSetup
from saage.runs import effect_kinds
from saage.runs.effect_kinds import USES
from saage.runs.messages import Prompt
from saage.spec import steps
from saage.values import head_and_tail

_REASON_CHARS = 3000


class _Reading(NamedTuple):
    """What the step takes from an agent's answers."""

    result: Any
    values: dict[str, Any]
    verdict: str | None
    unmatched: str
    schema_errors: str  # the answer's schema errors


class Plan(NamedTuple):
    team: Team
    task: Task
    skill_texts: dict[str, str]


class Node(StepNode[steps.Agent, Plan]):
    def render(self, scope: Scope) -> Plan:
        skill_texts = climbed_skills.texts_for(scope, self.step)
        scope = climbed_skills.with_texts(scope, skill_texts)
        if scope.texts(self.step.protect):
            scope = marked(scope)
        team = Team(scope, self.step, partial(self._review, scope), self.chat_setup(scope))
        task = team.task_of(team.first)
        prompt = self.prompt(scope, task.prompt.system, team.program_of(team.first))
        return Plan(team, replace(task, prompt=prompt), skill_texts)

    async def perform(self, scope: Scope, plan: Plan) -> Outcome:
        team, task, skill_texts = plan
        await _record_prompt(scope, task, team)
        climbed_skills.record(scope, skill_texts)
        async with (
            protecting(scope, task.bench.protect, scope.try_number),
            agent_setup.commands_of(scope, task.bench),
        ):
            ending = await self.work(scope, plan)
        return self._outcome(scope, ending)

    def chat_setup(self, scope: Scope) -> ChatSetup | None:
        return None

    async def work(self, scope: Scope, plan: Plan) -> Ending:
        return await plan.team.do_step(plan.task)

    def prompt(self, scope: Scope, system: str, program: str | None) -> Prompt:
        step = self.step
        if step.prompt is not None:
            task = scope.render(step.prompt)
        else:
            skill = scope.flow.skills[step.skill or ""]
            task = agent_setup.skill_text(scope, step, skill, skill.description) or step.description
        task = task if task.strip() else "Follow your instructions."
        return prompt_for(scope, step, system, [task, *self.notes(scope, system + task)], program)

    def notes(self, scope: Scope, instructions: str) -> list[str]:
        """The paragraphs that follow the task."""
        step, parts = self.step, list(scope.prompt_notes)
        if step.schema is not None:
            parts.append(
                f"Give your final answer as JSON under this schema:\n{json.dumps(step.schema)}"
            )
        if scope.role and not _names_a_verdict(instructions):
            parts.append(f"End your final answer with {verdicts.choices(scope.role)}.")
        return parts

    def _read(self, answers: list[str]) -> _Reading:
        # An agent that is asked again may give only what was missing.
        search = captures.searching("\n".join(answers))
        values, unmatched = captures.capture(self.step.set, search)
        result, schema_errors = answers[-1] if answers else "", ""
        if self.step.schema is not None:
            result, schema_errors = captures.fitting_json(answers, self.step.schema)
        verdict = verdicts.in_answers(answers)
        return _Reading(result, values, verdict, unmatched, schema_errors)

    def _review(self, scope: Scope, answers: list[str]) -> str:
        reading, problems = self._read(answers), []
        if reading.schema_errors:
            problems.append(f"Your answer does not match the JSON schema: {reading.schema_errors}.")
        if reading.unmatched:
            problems.append(f"Your answer must contain text that matches {reading.unmatched}.")
        role = scope.role or ("check" if _is_in_doubt(scope, reading) else None)
        if role and reading.verdict not in verdicts.FITTING[role]:
            choices = verdicts.choices(role)
            problems.append(
                f"Your answer must end with {choices}, on its own line, and give no other verdict."
            )
        return "\n".join([*problems, "Give your final answer again."]) if problems else ""

    def _outcome(self, scope: Scope, ending: Ending) -> Outcome:
        reading = self._read(ending.answers)
        scope.store.names.update(reading.values)
        outcome = Outcome(result=reading.result)
        verdict = "fail" if _is_in_doubt(scope, reading) else reading.verdict
        # An agent that did not finish has no verdict, whatever it said earlier.
        outcome.verdict = None if ending.failure or verdict == verdicts.UNCLEAR else verdict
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
    if reading.schema_errors:
        return "schema", f"its answer does not match the schema: {reading.schema_errors}\n{said}"
    if reading.unmatched:
        return "no_match", f"nothing in its answer matches {reading.unmatched}\n{said}"
    return None


def _is_in_doubt(scope: Scope, reading: _Reading) -> bool:
    """Any agent inside a check can fail it, so none may give an unclear verdict."""
    return scope.judged and scope.role != "status" and reading.verdict == verdicts.UNCLEAR


def _names_a_verdict(instructions: str) -> bool:
    return any(map(verdicts.is_in_capitals, verdicts.MENTION.finditer(instructions)))


async def _record_prompt(scope: Scope, task: Task, team: Team) -> None:
    """Restart an unfinished conversation if its program changed, or its prompt under --force."""
    effects, uses = scope.effects.at("opening"), scope.effects.at("uses")
    prompt, mask, program = task.prompt, scope.run.masker.text, team.program_of(team.first)

    def outdated(begun: Prompt) -> list[str] | None:
        asked = mask(prompt.system), mask(prompt.text)
        is_edited = scope.run.forced and (begun.system, begun.text) != asked
        is_another = uses.recorded(USES) != program or team.has_changed()
        return [scope.path] if is_edited or is_another else None

    begun = effects.recorded(effect_kinds.PROMPT)
    if begun is not None and outdated(begun):
        await undo_earlier_changes(scope, task.bench.protect, scope.try_number)
    if program is not None and begun is None:
        uses.record(USES, program)  # first, or a crash would leave a prompt with no program
    await scope.while_unchanged(effects, effect_kinds.PROMPT, prompt, outdated)
    if program is not None:
        uses.remember(USES, program)  # again, if the step has started over
