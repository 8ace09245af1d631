"""What an agent step is given to work with: its instructions, its tools and their limits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

from msgspec import structs

from saage.engine.scope import Scope
from saage.harness import skill_tools
from saage.harness.loop import ModelTask, places_of_conversation
from saage.harness.tools.base import Tool, Workbench
from saage.runs.messages import Prompt
from saage.spec import steps
from saage.spec.flow import Skill
from saage.spec.tool_allow_lists import Grant

_ACCESS = {"plan": ("read",), "edit": ("read", "edit"), "full": ("read", "edit", "full")}


def system_prompt(scope: Scope, step: steps.Agent) -> str:
    skill = scope.flow.skills[step.skill] if step.skill else None
    parts = (
        _instructions(scope, step, skill) if skill else "",
        skill_tools.offer("Skills that you can read with load_skill:", _named(scope, step.skills)),
        skill_tools.offer("Agents that you can delegate to:", _named(scope, step.agents)),
    )
    return "\n\n".join(filter(None, parts))


def program_system_prompt(scope: Scope, step: steps.Agent) -> str:
    """A program has no load_skill, so it is told where the skills on offer lie."""
    skills = [scope.flow.skills[name] for name in step.skills]
    title = "Skills that you can use. To use one, read the skill.md or SKILL.md in its folder:"
    offer = skill_tools.offer(title, {str(skill.folder): skill for skill in skills})
    own = system_prompt(scope, structs.replace(step, skills=()))
    return "\n\n".join(filter(None, (own, offer)))


def skill_text(scope: Scope, step: steps.Agent, text: str) -> str:
    return scope.render(text) if step.template else text


def workbench(scope: Scope, step: steps.Agent) -> Workbench:
    run, skills = scope.run, scope.flow.skills
    # A resume reads it again, so an agent that could change it could lift its own limits.
    config = (Path(run.settings.config).resolve(),) if run.settings.config else ()
    venv = Path(run.settings.venv)
    is_apart = not venv.is_relative_to(run.settings.workspace)  # else a missing one is not made
    return Workbench(
        workspace=scope.workspace,
        readable=tuple(skills[n].folder for n in (step.skill, *step.skills, *step.agents) if n)
        + scope.isolation.linked,
        definition=run.definition.union(scope.isolation.definition_copies, config),
        protect=tuple(scope.texts(step.protect)),
        grant=run.grant(scope.flow, step, run.own_tools),
        policy=run.config.command_policy,
        sandbox=run.config.sandbox,
        environment=scope.environments.for_agent,
        variables=lambda: {**run.venv_variables(), **scope.isolation.variables},
        ask=run.hooks.person.ask if run.hooks.person else None,
        read_only=config,
        writable=(*scope.isolation.linked, *([venv] if venv.exists() or is_apart else [])),
        tracker=scope.tracker,
    )


def commands_of(scope: Scope, task: ModelTask) -> AbstractAsyncContextManager[None]:
    """Take up the conversation's cut output and background commands, and leave none running."""
    from saage.harness.tools import background, execution

    steps = places_of_conversation(scope.effects)
    task.bench.outputs.update(execution.named_outputs(steps))
    return background.supervised(steps, task.bench)


async def with_tools(scope: Scope, step: steps.Agent, bare: ModelTask) -> ModelTask:
    """Add the tools. This may start MCP servers, so it is not part of rendering."""
    run, grant = scope.run, bare.bench.grant
    tools = {name: tool for name, tool in run.tools.items() if grant.allows(name)}
    servers: dict[str, str] = {}  # of each MCP tool
    for server in step.mcp:
        spec = run.mcp_server(scope.flow, server)
        for tool in await scope.effects.in_time(run.mcp.tools(server, spec, scope.workspace)):
            if grant.allows_mcp(server, tool.mcp_name or ""):
                tools[tool.schema.name], servers[tool.schema.name] = tool, server
    access = _ACCESS[run.settings.mode_of(scope.flow)]
    tools = {name: tool for name, tool in tools.items() if tool.access in access}
    if not scope.judged and any(tool.access != "read" for tool in tools.values()):
        tools["give_up"] = run.tools["give_up"]
    own = replace(bare, tools=tools)
    extras: list[Tool] = []
    if step.skills:
        extras.append(skill_tools.load_skill_tool(_named(scope, step.skills)))
    if step.agents:
        helpers: dict[str, Callable[[], ModelTask]] = {
            name: partial(_helper, scope, step, own, skill, servers)
            for name, skill in _named(scope, step.agents).items()
        }
        extras.append(skill_tools.delegate_tool(helpers))
    return replace(own, tools=tools | {tool.schema.name: tool for tool in extras})


def _helper(
    scope: Scope, step: steps.Agent, parent: ModelTask, skill: Skill, servers: Mapping[str, str]
) -> ModelTask:
    """A sub-agent has no more tools than the agent that it works for."""
    grant = parent.bench.grant.narrow(Grant.of(skill.tools, scope.run.own_tools))

    def allowed(name: str, tool: Tool) -> bool:
        if name not in servers:
            return grant.allows(name)
        # It lists no servers of its own, so a list of tools must name the server.
        whole = f"mcp__{servers[name]}__"
        named = skill.tools is None or any(f"{t}__".startswith(whole) for t in skill.tools)
        return named and grant.allows_mcp(servers[name], tool.mcp_name or "")

    return ModelTask(
        prompt=Prompt(_instructions(scope, step, skill), ""),
        model=parent.model,
        tools={name: tool for name, tool in parent.tools.items() if allowed(name, tool)},
        bench=replace(parent.bench, grant=grant),
        max_steps=parent.max_steps,
    )


def _instructions(scope: Scope, step: steps.Agent, skill: Skill) -> str:
    body = skill_text(scope, step, skill.body)
    return body if skill.folder == scope.flow.folder else skill_tools.instructions(skill, body)


def _named(scope: Scope, names: tuple[str, ...]) -> dict[str, Skill]:
    return {scope.flow.skills[name].name: scope.flow.skills[name] for name in names}
