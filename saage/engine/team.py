"""An agent step's team: who runs the step, whom it can ask, and who can take over.

Each member has its own conversation. For `delegate` and `consult` it is recorded under the tool
call, and after a hand-off under `hand_off[N]`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from msgspec import structs

from saage.engine import agent_setup
from saage.engine.scope import Scope
from saage.errors import StepError, did_you_mean
from saage.harness import skill_tools
from saage.harness.loop import Ending, ModelTask, Task, converse
from saage.harness.tools.base import ChatSetup, Tool, ToolError
from saage.runs import paths
from saage.runs.effect_kinds import MODEL, SPEAKER, USES, Kind, Speaker
from saage.runs.effects import Effects
from saage.runs.messages import Prompt
from saage.runs.narration import call_line
from saage.runs.steering import Audience
from saage.spec import members, steps
from saage.spec.tool_allow_lists import READING_TOOLS, Grant
from saage.values import head_and_tail
from saage.workspace.protection import at_work

if TYPE_CHECKING:
    from saage.harness.external.conversation import ProgramTask

_PROGRAMS: Kind[dict[str, Any]] = Kind("team", dict)  # by member; None for a model
_WORK_CHARS = 8000
_ADVISING = (
    "Another agent is asking for your opinion. You can read files but not change them. Check the "
    "facts first, then answer with your advice, your reasons, and what you are unsure of."
)
_TAKING_OVER = (
    "You are {}, and this task has been handed over to you. The files are as the others left "
    "them. Finish it: your final answer is taken as the answer to the task above."
)


class Team:
    """A step with no `agents` is a team of one. The member None is the step's own agent."""

    def __init__(
        self,
        scope: Scope,
        step: steps.Agent,
        review: Callable[[list[str]], str],
        chat: ChatSetup | None,
    ) -> None:
        self._scope, self._step, self._review, self._chat = scope, step, review, chat
        self._members: dict[str, steps.Member | None] = {
            **scope.run.models.members(scope.flow, scope.pin, step, scope.store)
        }
        self._outputs: set[Path] = set()  # the files of truncated output that members may read
        self._has_members = bool(self._members)
        self._max_hand_offs = scope.count("max_hand_offs", step.max_hand_offs)
        self.first = scope.render(step.member).strip() if step.member and self._members else ""
        if not self.first:
            self.first = f"{step.id}-lead" if step.id in self._members else step.id
            self._members[self.first] = None
        elif self.first not in self._members:
            hint = did_you_mean(self.first[:100], self._members) or "."
            message = f"member: the team has no {self.first[:100]!r}{hint}"
            raise StepError("expression", f"{message} It has {', '.join(self._members)}")

    def program_of(self, name: str) -> str | None:
        spec = self._scope.run.models.program_for(self._scope.pin, self._step, self._member(name))
        return spec.type if spec else None

    def task_of(self, name: str) -> Task:
        """The task for the member that runs the step, still without tools or prompt text."""
        scope, member = self._scope, self._member(name)
        step = members.step_for(scope.flow, self._step, member) if member else self._step
        grant = scope.run.grant(scope.flow, step, scope.run.own_tools, member)
        notes = [self._offer(name)]
        if member and member.skill and member.skill != step.skill:
            notes.insert(0, agent_setup.instructions(scope, step, scope.flow.skills[member.skill]))
        audience: Audience = "proposer" if scope.proposes and not scope.judged else "agent"
        task = replace(
            self._bare(member, step, grant, notes), review=self._review, audience=audience
        )
        # A provider that enforces the schema would leave no room for the verdict.
        is_enforced = isinstance(task, ModelTask) and not scope.role
        return replace(cast("ModelTask", task), schema=step.schema) if is_enforced else task

    def has_changed(self) -> bool:
        """Whether a resume changed a member's program, so that its work cannot be continued."""
        begun = self._scope.effects.at("team").recorded(_PROGRAMS) or {}
        return any(self.program_of(name) != program for name, program in begun.items())

    async def do_step(self, first: Task) -> Ending:
        """Returns the ending of the last member to run. A resume goes straight to that member."""
        effects = self._scope.effects
        if not self._has_members:
            return await self._converse(effects, await self._equipped(self.first, first))
        programs = {name: self.program_of(name) for name in self._members}
        effects.at("team").update(_PROGRAMS, programs)
        if self._members[self.first]:
            effects.at("speaker").update(SPEAKER, Speaker(self.first))
        while True:
            name, place, task = self.first, effects, first
            if handed := hand_offs(effects):
                place, name = handed[-1][0], handed[-1][1].name
                task = self.task_of(name)
                text = f"{first.prompt.text}\n\n{self._story()}\n\n{_TAKING_OVER.format(name)}"
                task = replace(task, prompt=Prompt(task.prompt.system, text))
            ending = await self._converse(place, await self._equipped(name, task))
            if ending.call is None or ending.call.name != "hand_off":
                return ending
            arguments = ending.call.arguments
            taker = Speaker(str(arguments["agent"]), str(arguments["note"]))
            _after_hand_off(effects, len(handed) + 1).at("speaker").record(SPEAKER, taker)

    def _member(self, name: str) -> steps.Member | None:
        """A member that a resume has removed is replaced by the first."""
        return self._members.get(name, self._members[self.first])

    def _others(self, name: str) -> list[str]:
        return [] if self.program_of(name) else [other for other in self._members if other != name]

    def _offer(self, name: str) -> str:
        lines = []
        for other in self._others(name):
            about = "began this task"
            if member := self._members[other]:
                skill = self._scope.flow.skills.get(member.skill or "")
                about = member.description or (skill.description if skill else "")
            lines.append(f"- {other}: {' '.join(about.split())}".removesuffix(": "))
        return "\n".join(("Agents that you can work with:", *lines)) if lines else ""

    def _bare(
        self,
        member: steps.Member | None,
        step: steps.Agent,
        grant: Grant,
        notes: list[str],
        *,
        only_reads: bool = False,
    ) -> Task:
        scope, models = self._scope, self._scope.run.models
        spec = models.program_for(scope.pin, self._step, member)
        build = agent_setup.program_system_prompt if spec else agent_setup.system_prompt
        prompt = Prompt("\n\n".join(filter(None, (build(scope, step), *notes))), "")
        bench = agent_setup.workbench(scope, step)
        skills = (each.skill for each in self._members.values() if each and each.skill)
        readable = (*bench.readable, *(scope.flow.skills[skill].folder for skill in skills))
        readable = tuple(dict.fromkeys((*readable, *(self._chat.readable if self._chat else ()))))
        bench = replace(
            bench, grant=grant, readable=readable, outputs=self._outputs, chat=self._chat
        )
        max_steps = scope.count("max_steps", step.max_steps, least=1)
        if spec is None:
            model = models.for_step(scope.pin, self._step, member)
            return ModelTask(prompt=prompt, bench=bench, max_steps=max_steps, model=model, tools={})
        from saage.engine import agent_program_setup
        from saage.harness.external.conversation import ProgramTask

        limits = agent_program_setup.limits(
            scope.run, scope.flow, step, grant, scope.environments.for_agent
        )
        return ProgramTask(
            prompt=prompt,
            bench=bench,
            max_steps=max_steps,
            spec=spec,
            command=agent_program_setup.command(scope.run, step, spec),
            limits=structs.replace(limits, mode="plan", mcp={}) if only_reads else limits,
        )

    async def _equipped(self, name: str, task: Task) -> Task:
        if not isinstance(task, ModelTask):
            return task
        scope, member = self._scope, self._member(name)
        step = members.step_for(scope.flow, self._step, member) if member else self._step
        task = await agent_setup.with_tools(scope, step, task)
        if not (others := self._others(name)):
            return task
        tools: list[Tool] = [
            skill_tools.delegate_tool(others, partial(self._ask, step, task, False)),
            skill_tools.consult_tool(others, partial(self._ask, step, task, True)),
        ]
        if self._max_hand_offs:
            made = sum(
                not place.at("speaker").is_from_earlier_try for place, _ in hand_offs(scope.effects)
            )
            tools.append(skill_tools.hand_off_tool(others, self._max_hand_offs - made))
        added = {tool.schema.name: tool for tool in tools if tool.schema.name not in task.tools}
        return replace(task, tools={**task.tools, **added})

    async def _ask(
        self,
        step: steps.Agent,
        asker: Task,
        only_reads: bool,
        place: Effects,
        name: str,
        text: str,
    ) -> Ending:
        """A sub-agent has no more tools than the agent that it works for."""
        scope, member = self._scope, self._member(name)
        grant = asker.bench.grant.narrow(
            scope.run.grant(scope.flow, step, scope.run.own_tools, member)
        )
        if only_reads and not self.program_of(name):  # a program may read through its shell
            grant = grant.narrow(Grant.of(READING_TOOLS))
        step = members.step_for(scope.flow, step, member) if member else step
        skill, tools = member.skill if member else None, tuple(sorted(grant.tools))
        step = structs.replace(step, skill=skill, skills=(), tools=tools)
        notes = [_ADVISING] if only_reads else []
        task = self._bare(member, step, grant, notes, only_reads=only_reads)
        if isinstance(task, ModelTask):
            task = await agent_setup.with_tools(scope, step, task, is_sub_agent=True)
            if only_reads:
                reading = {name: tool for name, tool in task.tools.items() if tool.access == "read"}
                task = replace(task, tools=reading)
        else:
            _refuse_if_unenforceable(name, cast("ProgramTask", task), only_reads)
        place.at("speaker").remember(SPEAKER, Speaker(name))
        return await self._converse(place, replace(task, prompt=Prompt(task.prompt.system, text)))

    async def _converse(self, place: Effects, task: Task) -> Ending:
        if isinstance(task, ModelTask):
            return await converse(place, task)
        from saage.harness.external import conversation

        task = cast("ProgramTask", task)
        place.at("uses").remember(USES, str(task.spec.type))
        async with at_work(place, self._scope.tracker):
            return await conversation.converse(place, task)

    def _story(self) -> str:
        """What each agent did while it had the step, and its note."""
        parts, name, place = [], self.first, self._scope.effects
        for following, taker in hand_offs(self._scope.effects):
            parts += [
                f"What {name} said and did:\n{_work_at(place)}",
                f"{name}'s note to {taker.name}:\n{taker.note}",
            ]
            name, place = taker.name, following
        return "\n\n".join(parts)


def hand_offs(step: Effects) -> list[tuple[Effects, Speaker]]:
    """Each agent that took over the step, with the place of its conversation."""
    found: list[tuple[Effects, Speaker]] = []
    while taker := (place := _after_hand_off(step, len(found) + 1)).at("speaker").recorded(SPEAKER):
        found.append((place, taker))
    return found


def _after_hand_off(step: Effects, number: int) -> Effects:
    return step.at(f"{paths.HAND_OFF}{number}]")


def _work_at(place: Effects) -> str:
    replies = (place.at(f"turn[{number}]").recorded(MODEL) for number in count(1))
    lines = (
        line
        for reply in filter(None, takewhile(bool, replies))
        for line in (reply.text.strip(), *map(call_line, reply.calls))
    )
    return head_and_tail("\n".join(filter(None, lines)), _WORK_CHARS)


def _refuse_if_unenforceable(name: str, task: ProgramTask, only_reads: bool) -> None:
    """The step's own limits were checked before the run, but these may be narrower."""
    from saage.harness.external.driver_protocol import program

    if what := next(program(task.spec.type).unenforceable(task.limits), None):
        asked = "consulted" if only_reads else "given a task by you"
        raise ToolError(f"{name} cannot be {asked}, because its program cannot enforce {what}")
