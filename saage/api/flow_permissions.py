"""What a flow and its sub-flows ask for, as lines for a person to read before trusting it."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator, Mapping

from saage.config import PROGRAMS, McpServer, ProviderSpec
from saage.spec import knobs, members, steps
from saage.spec.flow import Flow
from saage.spec.tool_allow_lists import DEFAULT_TOOLS
from saage.values import plain

_ALWAYS_SHOWN = ("Commands", "Tools", "MCP servers", "Outside programs", "Secrets")


def visible(text: str) -> str:
    """Escape control characters, line breaks and invisible characters, so that they can be seen."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def asks(flow: Flow) -> dict[str, list[str]]:
    """Lines that are safe to print, by heading."""
    sections: dict[str, list[str]] = {heading: [] for heading in _ALWAYS_SHOWN}
    for each in flow.with_subflows():
        owner = "" if each is flow else f"{each.name}/"
        for heading, line in _of_flow(each, owner):
            sections.setdefault(heading, []).append(visible(line))
    return sections


def _of_flow(flow: Flow, owner: str) -> Iterator[tuple[str, str]]:
    yield from (("Secrets", name) for name in flow.spec.secrets)
    yield from _provider(flow.spec.provider, f"{owner}every agent")
    # A default can be a command, as `{{ test_command | raw }}` makes it.
    defaults = knobs.defaults(flow)
    for name in flow.spec.inputs | flow.spec.shared:
        declared = flow.spec.inputs.get(name)
        value = f" = {_json(defaults[name])}" if name in defaults else ""
        needed = " (required)" if declared and declared.required and not value else ""
        about = f"  # {declared.description.strip()}" if declared and declared.description else ""
        yield "Knobs", f"{owner}{name}{value}{needed}{about}"
    for step in flow.steps():
        label = owner + step.id
        if isinstance(step, steps.Command):
            yield from (("Commands", line) for line in _command(step, label))
        elif isinstance(step, steps.Agent):
            yield from _agent(flow, step, label)
        elif isinstance(step, steps.SubFlow):
            yield "Sub-flows", f"{label}: {step.flow}{_also('with', step.knobs)}"
        elif isinstance(step, steps.Commit):
            yield "Commands", f"{label}: commits the run's changes, and runs your git hooks"
        elif isinstance(step, steps.Assign):
            yield "Values set", f"{label}: {_json(step.values)}"
        elif isinstance(step, steps.ForEach):
            yield "Values set", f"{label}: {step.name}, for each of {_json(step.over)}"


def _command(step: steps.Command, label: str) -> Iterator[str]:
    where = f" on {step.runs_on}" if step.runs_on else ""
    yield f"{label}{where}{_also('with env', step.env)}:"
    yield from (f"  | {line}" for line in step.run.rstrip("\n").split("\n"))


def _agent(flow: Flow, step: steps.Agent, label: str) -> Iterator[tuple[str, str]]:
    tools = flow.skills[step.skill].tools if step.skill and step.tools is None else step.tools
    listed = ", ".join(DEFAULT_TOOLS if tools is None else tools) or "none"
    yield "Tools", f"{label}: {listed}"
    if flow.default_mode == "plan":
        yield "Tools", "  only those that read, unless it is run with --mode edit or full"
    team = {members.name_of(member, flow.skills): member for member in step.agents}
    for key, names in (
        ("skills", [flow.skills[n].name for n in step.skills]),
        ("sub-agents", team),
    ):
        if names:
            yield "Tools", f"  {key}: {', '.join(names)}"
    if step.team:
        yield "Outside programs", f"{label}: any that the knobs name in {step.team}"
    for name in step.mcp:
        yield "MCP servers", f"{label}: {name}: {_server(flow.spec.mcp_servers.get(name))}"
    yield from _who(step, label)
    for name, member in team.items():
        yield from _who(member, f"{label}, as {name}")


def _who(step: steps.Agent | steps.Member, label: str) -> Iterator[tuple[str, str]]:
    if step.uses:
        program = shlex.join(step.uses.acp) if isinstance(step.uses, steps.Acp) else step.uses
        yield "Outside programs", f"{label}: {program}"
    yield from _provider(step.provider, label)
    if step.model:
        yield "Providers", f"{label}: the model {step.model}"


def _server(server: McpServer | None) -> str:
    if server is None:
        return "the one of that name in your config"
    start = server.url or shlex.join([server.command or "", *server.args])
    return start + _also("with env", server.env) + _also("with headers", server.headers)


def _provider(spec: ProviderSpec | None, label: str) -> Iterator[tuple[str, str]]:
    if spec is None:
        return
    keys = ("model", "base_url", "region", "project", "resource", "headers", "options")
    written = {key: getattr(spec, key) for key in keys}
    details = _also("with", {key: value for key, value in written.items() if value})
    heading = "Outside programs" if spec.type in PROGRAMS else "Providers"
    yield heading, f"{label}: {spec.type or 'yours'}{details}"
    if spec.api_key_env:
        yield "Secrets", f"{spec.api_key_env}, as a provider's key"
    for fallback in spec.fallback:
        yield from _provider(fallback, f"{label}, as a fallback")


def _also(words: str, values: Mapping[str, object]) -> str:
    return f" {words} {_json(values)}" if values else ""


def _json(value: object) -> str:
    return json.dumps(plain(value), ensure_ascii=False)
