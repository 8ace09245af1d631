"""Tools that reach other skills: reading one that is on offer, and handing a task to one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import islice

from saage.errors import did_you_mean
from saage.harness.loop import ModelTask, converse
from saage.harness.tools.base import Tool, ToolContext, ToolError
from saage.harness.tools.signature import builtin
from saage.runs.messages import Prompt
from saage.spec.flow import Skill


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


def delegate_tool(helpers: Mapping[str, Callable[[], ModelTask]]) -> Tool:
    async def delegate(ctx: ToolContext, agent: str, task: str) -> str:
        """Hand a task to one of the agents on offer, and get its final answer.
        It sees nothing of this conversation, so put all that it needs in `task`."""
        helper = helpers[_known(agent, helpers)]()
        if not task.strip():
            raise ToolError("the task is empty")
        prompt = Prompt(helper.prompt.system, task)
        ending = await converse(ctx.effects, replace(helper, prompt=prompt))
        if ending.failure is not None:
            raise ToolError(f"{agent} failed: {ending.failure[1]}")
        return ending.answers[-1]

    return builtin(delegate, "read")


def _known(name: str, offered: Mapping[str, object]) -> str:
    if name not in offered:
        hint = did_you_mean(name[:100], offered) or f"; there are: {', '.join(offered)}"
        raise ToolError(f"'{name}' is not on offer{hint}")
    return name
