"""Tools that reach other skills: reading one that is on offer, and working with other agents."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Mapping
from itertools import islice

from saage.errors import did_you_mean
from saage.harness.loop import Ending
from saage.harness.tools.base import Tool, ToolContext, ToolError
from saage.harness.tools.signature import builtin
from saage.runs.effects import Effects
from saage.spec.flow import Skill

Ask = Callable[[Effects, str, str], Awaitable[Ending]]  # at a place, that agent, this text


def instructions(skill: Skill, body: str) -> str:
    """A skill that brings files of its own is told where they are."""
    if len(list(islice(skill.folder.glob("[!.]*"), 2))) < 2:
        return body
    return f"{body}\n\nThis skill's folder, whose files you can read: {skill.folder}"


def offer(title: str, skills: Mapping[str, Skill]) -> str:
    lines = (f"- {name}: {' '.join(skill.description.split())}" for name, skill in skills.items())
    return "\n".join((title, *lines)) if skills else ""


def load_skill_tool(skills: Mapping[str, Skill]) -> Tool:
    async def load_skill(ctx: ToolContext, name: str) -> str:
        """Read the instructions of one of the skills on offer."""
        skill = skills[_known(name, skills)]
        return instructions(skill, skill.body)

    return builtin(load_skill, "read", concurrent=True)


def delegate_tool(agents: Collection[str], ask: Ask) -> Tool:
    async def delegate(ctx: ToolContext, agent: str, task: str) -> str:
        """Give a task to one of the agents on offer, and get its final answer.
        It sees nothing of this conversation, so put all that it needs in `task`."""
        ending = await ask(ctx.effects, _known(agent, agents), _filled("task", task))
        return _answer(agent, ending)

    return builtin(delegate, "read")


def consult_tool(agents: Collection[str], ask: Ask) -> Tool:
    async def consult(ctx: ToolContext, agent: str, question: str) -> str:
        """Get the opinion of one of the agents on offer, and then go on yourself. It can read the
        files but not change them, and sees nothing of this conversation but `question`."""
        ending = await ask(ctx.effects, _known(agent, agents), _filled("question", question))
        return _answer(agent, ending)

    return builtin(consult, "read")


def hand_off_tool(agents: Collection[str], left: int) -> Tool:
    async def hand_off(ctx: ToolContext, agent: str, note: str) -> str:
        """Have a better suited agent take over your whole task. Your work on it ends, and its
        answer stands for yours. It sees the task, a list of your calls without their results, and
        `note`: say there what is done, what you have learnt, and what remains."""
        if left <= 0:
            raise ToolError("the task may not change hands again (max_hand_offs), so finish it")
        _known(agent, agents)
        _filled("note", note)
        return f"You have handed the task to {agent}."

    return builtin(hand_off, "read", ends=True)


def _answer(agent: str, ending: Ending) -> str:
    if ending.failure is not None:
        raise ToolError(f"{agent} failed: {ending.failure[1]}")
    return ending.answers[-1]


def _filled(what: str, text: str) -> str:
    if not text.strip():
        raise ToolError(f"the {what} is empty")
    return text


def _known(name: str, offered: Collection[str]) -> str:
    if name not in offered:
        hint = did_you_mean(name[:100], offered) or f"; there are: {', '.join(offered)}"
        raise ToolError(f"'{name}' is not on offer{hint}")
    return name
