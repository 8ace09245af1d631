"""The members of an agent step's team: those under its `agents`, and those that a knob gives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from saage.documents.nodes import node_of
from saage.documents.parse_context import ParseContext
from saage.documents.shapes import shape_of
from saage.errors import InvalidFile, StepError
from saage.spec import templates
from saage.spec.flow import Flow, Skill
from saage.spec.steps import Agent, Member, Members


def of_step(flow: Flow, step: Agent, names: Mapping[str, Any]) -> dict[str, Member]:
    """The members by name. `team` is evaluated with `names`, and raises `StepError` if invalid."""
    members = step.agents
    if step.team is not None:
        try:
            members += _read(templates.evaluate(step.team, names), flow)
            if problem := next(problems(members, flow.skills), None):
                raise StepError("expression", problem)
        except StepError as error:
            raise StepError("expression", f"`team: {step.team}`: {error}") from None
    return {name_of(member, flow.skills): member for member in members}


def name_of(member: Member, skills: Mapping[str, Skill]) -> str:
    skill = skills.get(member.skill or "")
    return member.name or (skill.name if skill else "")


def problems(members: Iterable[Member], skills: Mapping[str, Skill]) -> Iterator[str]:
    seen: dict[str, Member] = {}
    for member in members:
        name, own = name_of(member, skills), replace(member, skill=None)
        if not (member.name or member.skill):
            yield "a member needs a skill or a name"
        elif name and seen.setdefault(name, own) != own:
            yield f"two members are called {name!r}; give them different names"
        if member.uses and member.provider and member.provider.type not in (None, member.uses):
            yield f"`uses` and the type of `provider` both choose who runs {name!r}; remove one"


def step_for(flow: Flow, step: Agent, member: Member) -> Agent:
    """The step as that member sees it: with its program, its MCP servers and no team."""
    tools = flow.skills[member.skill].tools if member.skill else None
    # A skill lists no servers of its own, so its list of tools must name the server.
    servers = tuple(
        server
        for server in step.mcp
        if tools is None or any(f"{tool}__".startswith(f"mcp__{server}__") for tool in tools)
    )
    return replace(step, uses=member.uses or step.uses, mcp=servers, agents=(), team=None)


def _read(value: object, flow: Flow) -> tuple[Member, ...]:
    context = ParseContext("", key="team")
    try:
        members: tuple[Member, ...] = shape_of(Members).convert(node_of(value, ""), context)
    except InvalidFile as error:
        raise StepError("expression", error.problems[0].message) from None
    if context.problems:
        raise StepError("expression", "; ".join(problem.message for problem in context.problems))
    for skill in (member.skill for member in members):
        if skill and skill not in flow.skills:
            raise StepError(
                "expression",
                f"this flow uses no skill {skill!r}. "
                "A member that is just another model is written {name: .., model: ..}",
            )
    return members
