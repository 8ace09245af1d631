"""The state that a run's steps share. Creating it does the checks that come before a run."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from saage.config import McpServer, load_config, load_credentials
from saage.config.executors import PluginSpec
from saage.engine.branches import GateWaits
from saage.engine.models import Models
from saage.errors import UsageError, did_you_mean
from saage.providers.base import Provider
from saage.providers.pool import KEY_VARIABLES, Providers
from saage.runs.history import History
from saage.runs.inbox import Answer
from saage.runs.recorder import Listener, Recorder
from saage.runs.records import Settings
from saage.shell.environment import Environments, with_venv
from saage.spec import steps
from saage.spec.flow import Flow
from saage.spec.templates import is_template
from saage.spec.tool_allow_lists import READING_TOOLS, Grant, plugin_tools_in
from saage.workspace.secret_masker import WorkspaceMasker

if TYPE_CHECKING:
    from saage.harness.tools.base import Tool
    from saage.harness.tools.mcp import McpServers
    from saage.notify.notifier import Notifier
    from saage.workspace.tracker import Tracker


class Person(Protocol):
    """Someone who can answer questions during the run."""

    async def ask(self, prompt: str) -> str | None:
        """Answer an agent's `ask_user`, leave it waiting with None, or decline with EOFError."""

    async def decide(self, gate: str, prompt: str) -> Answer | None:
        """Answer a gate, or leave it waiting with None."""


@dataclass(frozen=True)
class Hooks:
    """Objects from a Python caller. They cannot be recorded, so a resume needs them again."""

    on_open: Callable[[History], object] | None = None
    on_event: Listener | None = None
    tools: Sequence[Callable[..., Any]] = ()
    provider: Provider | None = None
    person: Person | None = None
    hourly_usd: float = 0.0  # the machine's price, which counts toward a usd budget
    hold: Callable[[], Awaitable[None]] | None = None  # may delay the start of a command
    is_test: bool = False  # a flow's test sends no notifications, and needs no cluster or GPU

    @property
    def tool_names(self) -> list[str]:
        return [getattr(function, "__name__", "") for function in self.tools]


class RunContext:
    recorder: Recorder  # once the ledger is open

    def __init__(
        self,
        flow: Flow,
        settings: Settings,
        hooks: Hooks,
        knobs: Mapping[str, Any],  # the given ones, which may define a team
        forced: bool = False,
        elsewhere: bool = False,  # it will run remotely, so programs need not be installed here
    ) -> None:
        self.flow, self.settings, self.hooks = flow, settings, hooks
        self.forced = forced  # the definition may have changed since the ledger was written
        self.gate_waits = GateWaits()
        self.tracker: Tracker | None = None  # set while the run executes, if it has snapshots
        self.definition = frozenset(path.resolve() for path in flow.files)
        self.config = load_config(Path(settings.config) if settings.config else None)
        credentials = cache(load_credentials)
        self._providers = Providers(settings.provider, self.config, credentials, self._warn)
        self.models = Models(flow, settings, self._providers, hooks.provider, knobs)
        keys = self._providers.keys()
        self.notifier: Notifier | None = None  # set while the run executes, with `notify`
        if self.config.notify:
            from saage.notify.addresses import secrets_of

            keys = keys | secrets_of(settings.config, self.config.notify, credentials)
        flows = flow.with_subflows()
        self._agents = [(f, s) for f in flows for s in f.steps() if isinstance(s, steps.Agent)]
        self.environments_with = cache(
            partial(Environments, key_names={*KEY_VARIABLES, *keys}, credentials=credentials)
        )
        self.environments = self.environments_with(
            frozenset(name for each in flows for name in each.spec.secrets)
        )
        self.masker = WorkspaceMasker(
            keys | self.environments.secrets, os.environ, settings.workspace, flow.files.values()
        )
        self.skill_names = tuple(dict.fromkeys(s.name for f in flows for s in f.skills.values()))
        self.own_tools = self._own_tools()
        self.plugin_tools = self._load_plugin_tools(flows)
        self.python_tool_names = [*self.own_tools, *self.plugin_tools]
        if not elsewhere:
            self._check_agents()
            self._providers.sign_in(self.models.specs)
        if not hooks.is_test:
            self._check_executors(flows)

    @property
    def run_id(self) -> str:
        return self.recorder.history.created.run_id

    @property
    def may_have_changed(self) -> bool:
        """Whether a step may render differently than it did for an earlier engine."""
        return self.forced or self.recorder.history.has_new_knobs

    @property
    def takes_snapshots(self) -> bool:
        if self.flow.spec.snapshots is not None:
            return self.flow.spec.snapshots
        is_asked_for = any(flow.spec.snapshots for flow in self.flow.with_subflows())
        return is_asked_for or self.flow.commits or self.has_writing_agent

    @property
    def has_writing_agent(self) -> bool:
        return any(self._can_write(*agent) for agent in self._agents)

    def _can_write(self, flow: Flow, step: steps.Agent) -> bool:
        tools = self.grant(flow, step, self.own_tools).tools.difference(READING_TOOLS)
        return self.settings.mode_of(flow) != "plan" and bool(tools or step.mcp)

    def grant(
        self,
        flow: Flow,
        step: steps.Agent,
        own_tools: Collection[str] = (),
        member: steps.Member | None = None,
    ) -> Grant:
        """The tools that an agent step may use, or a member of its team."""
        grant = Grant.of(flow.skills[step.skill].tools if step.skill else step.tools, own_tools)
        if member and member.skill:
            grant = grant.narrow(Grant.of(flow.skills[member.skill].tools, own_tools))
        return grant if step.tools is None else grant.narrow(Grant.of(step.tools))

    def venv_variables(self) -> dict[str, str]:
        return with_venv(self._venv, os.environ.get("PATH", ""))

    def writable_venv(self) -> list[Path]:
        """The venv, for an agent's sandbox. One in the workspace is not made if it is missing."""
        return [self._venv] if self._is_venv_apart or os.path.exists(self._venv) else []

    @cached_property
    def _venv(self) -> Path:
        return Path(self.settings.venv)

    @cached_property
    def _is_venv_apart(self) -> bool:
        return not self._venv.is_relative_to(self.settings.workspace)

    @cached_property
    def config_files(self) -> tuple[Path, ...]:
        """A resume reads it again, so an agent that could change it could lift its own limits."""
        return (Path(self.settings.config).resolve(),) if self.settings.config else ()

    @cached_property
    def tools(self) -> dict[str, Tool]:
        from saage.harness.tools.catalog import builtin_tools

        return builtin_tools() | self.plugin_tools | self.own_tools

    @cached_property
    def mcp(self) -> McpServers:
        from saage.harness.tools.mcp import McpServers

        recorder = self.recorder
        return McpServers(self.environments.for_agent, self.masker, recorder.logs, recorder.warn)

    def mcp_server(self, flow: Flow, name: str) -> McpServer:
        servers = self.config.mcp_servers | flow.spec.mcp_servers
        if name not in servers:
            hint = did_you_mean(name, servers) or "; add it under `mcp_servers`"
            raise UsageError(f"flow {flow.name} uses an unknown MCP server '{name}'{hint}")
        return servers[name]

    def unknown_executor(self, name: str) -> str | None:
        if name in self.config.executors:
            return None
        advice = "; add it under `executors` in the config"
        hint = did_you_mean(name, self.config.executors) or advice
        return f"runs on an unknown executor '{name}'{hint}"

    async def aclose(self) -> None:
        await self._providers.aclose()
        if "mcp" in vars(self):
            await self.mcp.aclose()

    def _warn(self, text: str) -> None:
        self.recorder.warn(text)

    def _own_tools(self) -> dict[str, Tool]:
        if not self.hooks.tools:
            return {}
        from saage.harness.tools.signature import from_function

        return {tool.schema.name: tool for tool in map(from_function, self.hooks.tools)}

    def _load_plugin_tools(self, flows: list[Flow]) -> dict[str, Tool]:
        lists = [step.tools for _, step in self._agents]
        lists += [skill.tools for f in flows for skill in f.skills.values()]
        entries = (entry for tools in lists for entry in tools or ())
        if not (names := plugin_tools_in(entries, self.own_tools)):
            return {}
        from saage.harness.tools.catalog import plugin_tools

        return plugin_tools(names)

    def _check_executors(self, flows: list[Flow]) -> None:
        for step in (step for flow in flows for step in flow.steps()):
            name = step.runs_on if isinstance(step, steps.Command) else None
            if name and not is_template(name) and (problem := self.unknown_executor(name)):
                raise UsageError(f"step {step.id} {problem}")
            if isinstance(spec := self.config.executors.get(name or ""), PluginSpec):
                from saage.shell.clusters.base import check_plugin

                check_plugin(spec)

    def _check_agents(self) -> None:
        if [self.mcp_server(flow, name) for flow, step in self._agents for name in step.mcp]:
            from saage.harness.tools.mcp import require_mcp

            require_mcp()
        if self.models.programs:
            from saage.engine import agent_program_setup

            agent_program_setup.check(self, self.models.programs)
        if self._agents and self.config.sandbox.mode != "none":
            from saage.harness.sandbox import check_sandbox

            check_sandbox(self.config.sandbox)
