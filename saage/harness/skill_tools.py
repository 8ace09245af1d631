"""The tools for skills and teams: load_skill, delegate, consult and hand_off."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Mapping
from itertools import islice

from saage.errors import did_you_mean
from saage.harness.loop import Ending
from saage.harness.tools.base import Tool, ToolContext, ToolError
from saage.harness.tools.signature import builtin
from saage.runs.effects import Effects
from saage.spec.flow import Skill

Ask = Callable[[Effects, str, str], Awaitable[Ending]]  # takes an agent's name and a task


def instructions(skill: Skill, body: str) -> str:
    """The skill's text, with the path of its folder if that has other files."""
    if len(list(islice(skill.folder.glob("[!.]*"), 2))) < 2:
        return body
    return f"{body}\n\nThis skill's folder, whose files you can read: {skill.folder}"


def offer(title: str, skills: Mapping[str, Skill]) -> str:
    lines = (f"- {name}: {' '.join(skill.description.split())}" for name, skill in skills.items())
    return "\n".join((title, *lines)) if skills else ""


def load_skill_tool(skills: Mapping[str, Skill]) -> Tool:
    async def load_skill(ctx: ToolContext, name: str) -> str:
        """Read the instructions of one of the listed skills."""
        skill = skills[_known(name, skills)]
        return instructions(skill, skill.body)

    return builtin(load_skill, "read", concurrent=True)


def delegate_tool(agents: Collection[str], ask: Ask) -> Tool:
    async def delegate(ctx: ToolContext, agent: str, task: str) -> str:
        """Give a task to one of the listed agents, and get its final answer.
        It cannot see this conversation, so put everything it needs in `task`."""
        ending = await ask(ctx.effects, _known(agent, agents), _not_empty("task", task))
        return _answer(agent, ending)

    return builtin(delegate, "read")


def consult_tool(agents: Collection[str], ask: Ask) -> Tool:
    async def consult(ctx: ToolContext, agent: str, question: str) -> str:
        """Ask one of the listed agents for advice, and then continue yourself. It can read files
        but not change them. It cannot see this conversation, only `question`."""
        ending = await ask(ctx.effects, _known(agent, agents), _not_empty("question", question))
        return _answer(agent, ending)

    return builtin(consult, "read")


def hand_off_tool(agents: Collection[str], left: int) -> Tool:
    async def hand_off(ctx: ToolContext, agent: str, note: str) -> str:
        """Have a better suited agent take over your whole task. Your work on it ends, and its
        answer replaces yours. It sees the task, a list of your calls without their results, and
        `note`: say there what is done, what you have learnt, and what remains."""
        if left <= 0:
            raise ToolError(
                "no more hand-offs are allowed (max_hand_offs); finish the task yourself"
            )
        _known(agent, agents)
        _not_empty("note", note)
        return f"You have handed the task to {agent}."

    return builtin(hand_off, "read", ends=True)


def _answer(agent: str, ending: Ending) -> str:
    if ending.failure is not None:
        raise ToolError(f"{agent} failed: {ending.failure[1]}")
    return ending.answers[-1]


def _not_empty(what: str, text: str) -> str:
    if not text.strip():
        raise ToolError(f"the {what} is empty")
    return text


def _known(name: str, offered: Collection[str]) -> str:
    if name not in offered:
        hint = did_you_mean(name[:100], offered) or f"; choose from: {', '.join(offered)}"
        raise ToolError(f"'{name}' is not available{hint}")
    return name
