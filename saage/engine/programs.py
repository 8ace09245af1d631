"""Steps that an agent program does: what is checked before the run, and what each is given."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import asdict, replace

from saage.config import ProviderSpec
from saage.engine import agent_setup
from saage.engine.scope import Scope
from saage.errors import Halt, UsageError
from saage.harness import delegation
from saage.harness.external.protocol import Limits, missing_program, program
from saage.harness.tools.mcp import filled
from saage.spec import steps
from saage.spec.flow import Flow

if TYPE_CHECKING:
    from saage.engine.models import Use
    from saage.engine.run_context import RunContext

_NOT_ITS_OWN = ("type", "retry", "timeout")  # these carry over from providers of any type


def check(run: RunContext, uses: list[tuple[Use, ProviderSpec]]) -> None:
    """Raise with every reason why these steps cannot be left to their programs."""
    problems = [
        f"step {use.step.id} uses {spec.type}, which {problem}"
        for use, spec in uses
        for problem in _problems(run, use, spec)
    ]
    if problems:
        raise UsageError("\n".join(dict.fromkeys(problems)))


def command(run: RunContext, step: steps.Agent, spec: ProviderSpec) -> tuple[str, ...]:
    """Its first word is a full path, if the program is there."""
    name, path = str(spec.type), os.environ.get("PATH")
    arguments: list[str] = []
    if isinstance(step.uses, steps.Acp) and spec.type not in ("claude", "codex"):
        name, *arguments = step.uses.acp
        path = run.venv_variables().get("PATH", path)
    if os.path.dirname(name):
        name = str(Path(run.settings.workspace, os.path.expanduser(name)))
    found = shutil.which(name, path=path)
    return (os.path.abspath(found) if found else name, *arguments)


def limits(run: RunContext, flow: Flow, step: steps.Agent, variables: Mapping[str, str]) -> Limits:
    grant = agent_setup.grant_of(flow, step)
    servers = {name: filled(name, run.mcp_server(flow, name), variables)[0] for name in step.mcp}
    return Limits(grant, run.settings.mode_of(flow), run.config.command_policy, servers)


def system_prompt(scope: Scope, step: steps.Agent) -> str:
    """A program has no load_skill, so it is told where the skills on offer lie."""
    skills = [scope.flow.skills[name] for name in step.skills]
    title = "Skills that you can use. To use one, read the skill.md or SKILL.md in its folder:"
    offer = delegation.offer(title, {str(skill.folder): skill for skill in skills})
    own = agent_setup.system_prompt(scope, replace(step, skills=()))
    return "\n\n".join(filter(None, (own, offer)))


def _problems(run: RunContext, use: Use, spec: ProviderSpec) -> Iterator[str]:
    step, module = use.step, program(spec.type)
    if advice := missing_program(spec.type, command(run, step, spec)[0]):
        yield f"cannot start: {advice}"
    if str(spec.type) == "acp" and find_spec("acp") is None:
        yield 'needs the `acp` extra. In saage\'s checkout, run: pip install ".[acp]"'
    for key, value in asdict(spec).items():
        if value not in (None, (), {}) and key not in (*module.SETTINGS, *_NOT_ITS_OWN):
            yield f"takes no `{key}`; set that in the program's own settings"
    for kind, why in module.BUDGETS.items():
        if kind in use.budgets and not spec.price:
            yield f"cannot keep a budget in {kind}: {why}"
    try:
        allowed = limits(run, use.flow, step, run.environments.for_agent)
    except Halt as halt:
        yield f"cannot start: {halt}"
    else:
        yield from (f"cannot enforce {what}" for what in module.unenforceable(allowed))
        if step.skills and not allowed.grant.tools & {"read_file", "run_command"}:
            yield "needs read_file to use `skills`"
    yield from _beyond_any_program(run, step, run.settings.mode_of(use.flow))


def _beyond_any_program(run: RunContext, step: steps.Agent, mode: str) -> Iterator[str]:
    if run.config.sandbox.mode != "none":
        yield "cannot run in your `sandbox`: it needs its login and the network"
    if step.agents:
        yield "cannot delegate to `agents`; make each of them a step"
    if step.mcp and mode != "full":
        yield f"cannot enforce --mode {mode} on MCP tools"
    if own := [name for name in step.tools or () if name in run.own_tools | run.plugin_tools]:
        yield f"cannot call the Python tool {own[0]}"
