"""Checks and sets up steps that run in an external agent program, such as Claude Code."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Protocol

from msgspec.structs import asdict

from saage import extras
from saage.config import Config, McpServer, ProviderSpec
from saage.engine.models import Use
from saage.errors import Halt, UsageError
from saage.harness.external.driver_protocol import Limits, missing_program, program
from saage.harness.tools.mcp import filled
from saage.runs.records import Settings
from saage.shell.environment import Environments
from saage.spec import members, steps
from saage.spec.flow import Flow
from saage.spec.tool_allow_lists import Grant

_INHERITED = ("type", "retry", "timeout")  # inherited from any provider type


class Run(Protocol):
    """The part of `RunContext` used here. Importing that class would make a cycle."""

    config: Config
    settings: Settings
    environments: Environments
    python_tool_names: list[str]

    def venv_variables(self) -> dict[str, str]: ...

    def mcp_server(self, flow: Flow, name: str) -> McpServer: ...

    def grant(self, flow: Flow, step: steps.Agent, *, member: steps.Member | None) -> Grant: ...


def check(run: Run, uses: list[tuple[Use, ProviderSpec]]) -> None:
    """Raise one error that lists every reason why these steps cannot run in their programs."""
    problems = [
        f"{use.label} uses {spec.type}, which {problem}"
        for use, spec in uses
        for problem in _problems(run, use, spec)
    ]
    if problems:
        raise UsageError("\n".join(dict.fromkeys(problems)))


def command(run: Run, step: steps.Agent, spec: ProviderSpec) -> tuple[str, ...]:
    """The program's command line, with the full path of the executable if it is found."""
    name, path = str(spec.type), os.environ.get("PATH")
    arguments: list[str] = []
    if isinstance(step.uses, steps.Acp) and spec.type not in ("claude", "codex"):
        name, *arguments = step.uses.acp
        path = run.venv_variables().get("PATH", path)
    if os.path.dirname(name):
        name = str(Path(run.settings.workspace, os.path.expanduser(name)))
    found = shutil.which(name, path=path)
    return (os.path.abspath(found) if found else name, *arguments)


def limits(
    run: Run, flow: Flow, step: steps.Agent, grant: Grant, variables: Mapping[str, str]
) -> Limits:
    servers = {name: filled(name, run.mcp_server(flow, name), variables)[0] for name in step.mcp}
    mode = run.settings.mode_of(flow)
    return Limits(grant, mode, run.config.command_policy, servers, step.instructions)


def _problems(run: Run, use: Use, spec: ProviderSpec) -> Iterator[str]:
    step = members.step_for(use.flow, use.step, use.member) if use.member else use.step
    module, grant = program(spec.type), run.grant(use.flow, step, member=use.member)
    if advice := missing_program(spec.type, command(run, step, spec)[0]):
        yield f"cannot start: {advice}"
    if str(spec.type) == "acp" and (needed := extras.missing("acp")):
        yield f"needs {needed}"
    for key, value in asdict(spec).items():
        if value not in (None, (), {}) and key not in (*module.SETTINGS, *_INHERITED):
            yield f"does not support `{key}`; set it in the program's own settings"
    for kind, why in module.BUDGETS.items():
        if kind in use.budgets and not spec.price:
            yield f"cannot enforce a budget in {kind}: {why}"
    try:
        allowed = limits(run, use.flow, step, grant, run.environments.for_agent)
    except Halt as halt:
        yield f"cannot start: {halt}"
    else:
        yield from (f"cannot enforce {what}" for what in module.unenforceable(allowed))
        if step.skills and not allowed.grant.tools & {"read_file", "run_command"}:
            yield "needs read_file to use `skills`"
    yield from _unsupported_by_all(run, step, run.settings.mode_of(use.flow))


def _unsupported_by_all(run: Run, step: steps.Agent, mode: str) -> Iterator[str]:
    if run.config.sandbox.mode == "workspace":
        yield "cannot run in your `sandbox` of mode workspace: it needs its login and the network"
    if step.agents and not step.member:
        yield "cannot delegate to `agents`; run the step with a model, and list the program there"
    if step.mcp and mode != "full":
        yield f"cannot enforce --mode {mode} on MCP tools"
    if own := [name for name in step.tools or () if name in run.python_tool_names]:
        yield f"cannot call the Python tool {own[0]}"
