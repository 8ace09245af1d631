"""Builds an agent step's instructions, tools and limits."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from dataclasses import replace

from msgspec import structs

from saage.engine import climbed_skills
from saage.engine.answers import asker
from saage.engine.branches import Paused
from saage.engine.scope import Scope
from saage.errors import Halt
from saage.harness import skill_tools
from saage.harness.loop import ModelTask, places_of_conversation
from saage.harness.tools.base import Workbench
from saage.spec import steps
from saage.spec.flow import Skill

_ACCESS = {"plan": ("read",), "edit": ("read", "edit"), "full": ("read", "edit", "full")}


def system_prompt(scope: Scope, step: steps.Agent) -> str:
    skill = scope.flow.skills[step.skill] if step.skill else None
    parts = (
        instructions(scope, step, skill) if skill else "",
        skill_tools.offer("Skills that you can read with load_skill:", _named(scope, step.skills)),
    )
    return "\n\n".join(filter(None, parts))


def program_system_prompt(scope: Scope, step: steps.Agent) -> str:
    """An agent program has no load_skill tool, so it is given the skills' folders instead."""
    skills = [scope.flow.skills[name] for name in step.skills]
    title = "Skills that you can use. To use one, read the skill.md or SKILL.md in its folder:"
    offer = skill_tools.offer(title, {str(skill.folder): skill for skill in skills})
    own = system_prompt(scope, structs.replace(step, skills=()))
    return "\n\n".join(filter(None, (own, offer, scope.isolation.access.description())))


def skill_text(scope: Scope, step: steps.Agent, skill: Skill, text: str) -> str:
    is_template = skill.is_template if step.template is None else step.template
    return scope.render(text) if is_template else text


def workbench(scope: Scope, step: steps.Agent) -> Workbench:
    run, skills = scope.run, scope.flow.skills
    copies = scope.isolation.definition_copies - climbed_skills.editable(scope)
    return Workbench(
        workspace=scope.workspace,
        readable=tuple(skills[n].folder for n in (step.skill, *step.skills) if n)
        + scope.isolation.linked,
        definition=run.definition.union(copies, run.config_files),
        protect=tuple(scope.texts(step.protect)),
        grant=run.grant(scope.flow, step, run.own_tools),
        policy=run.config.command_policy,
        sandbox=run.config.sandbox,
        environment=scope.environments.for_agent,
        variables=lambda: {**run.venv_variables(), **scope.isolation.variables},
        ask=asker(scope),
        read_only=run.config_files,
        writable=(*scope.isolation.linked, *run.writable_venv()),
        tracker=scope.tracker,
        instructions=step.instructions,
        is_worktree=bool(scope.isolation.worktrees or run.settings.origin),
        copy_of=next((each.repository.top for each in scope.isolation.worktrees), None),
        linked=scope.isolation.linked,
        access=scope.isolation.access,
    )


def commands_of(scope: Scope, bench: Workbench) -> AbstractAsyncContextManager[None]:
    """Restore the conversation's truncated outputs, and supervise its background commands."""
    from saage.harness.tools import background, execution

    steps = places_of_conversation(scope.effects)
    bench.outputs.update(execution.named_outputs(steps))
    return background.supervised(steps, bench, _is_pause)


def _is_pause(stop: BaseException) -> bool:
    """Background commands survive an outage or a question, but not a used-up budget."""
    return isinstance(stop, Paused) or (isinstance(stop, Halt) and stop.kind == "provider")


async def with_tools(
    scope: Scope, step: steps.Agent, bare: ModelTask, *, is_sub_agent: bool = False
) -> ModelTask:
    """Add the tools. This may start MCP servers, so it is not part of rendering."""
    run, grant = scope.run, bare.bench.grant
    tools = {name: tool for name, tool in run.tools.items() if grant.allows(name)}
    for server in step.mcp:
        spec = run.mcp_server(scope.flow, server)
        for tool in await scope.effects.in_time(run.mcp.tools(server, spec, scope.workspace)):
            if grant.allows_mcp(server, tool.mcp_name or ""):
                tools[tool.schema.name] = tool
    access = _ACCESS[run.settings.mode_of(scope.flow)]
    tools = {name: tool for name, tool in tools.items() if tool.access in access}
    may_give_up = not (scope.judged or is_sub_agent or bare.bench.chat)
    if may_give_up and any(tool.access != "read" for tool in tools.values()):
        tools["give_up"] = run.tools["give_up"]
    if tools:
        tools |= {tool.schema.name: tool for tool in scope.tools}
    if step.skills:
        tools["load_skill"] = skill_tools.load_skill_tool(_named(scope, step.skills))
    return replace(bare, tools=tools)


def instructions(scope: Scope, step: steps.Agent, skill: Skill) -> str:
    body = skill_text(scope, step, skill, skill.body)
    return body if skill.folder == scope.flow.folder else skill_tools.instructions(skill, body)


def _named(scope: Scope, names: tuple[str, ...]) -> dict[str, Skill]:
    return {scope.flow.skills[name].name: scope.flow.skills[name] for name in names}
