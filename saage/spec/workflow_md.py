"""WORKFLOW.md: a flow of one agent step, converted to the equivalent flow.yaml."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from saage.documents.nodes import Node, node_of
from saage.documents.parse_context import ParseContext
from saage.documents.shapes import shape_of
from saage.spec.catalog import WORKFLOW_FILE, list_folder
from saage.spec.skills import SkillFile, read_frontmatter, skill_file

_KEYS = (
    *("name", "description", "model", "max_steps"),
    *("tools", "mcpServers", "skills", "allowedAgents", "secrets"),
    *("version", "author", "license", "tags", "metadata"),  # for people; they do nothing
)
# Other programs' limits on a sub-agent. Ignoring one would grant more than its author meant.
_UNENFORCED = re.compile(r"disallowed.?tools|permission.?mode|max.?turns|mcp.?servers|hooks", re.I)
_TRANSPORTS = ("stdio", "http", "streamable-http")  # `command` or `url` tells which


class FlowBuilder(Protocol):
    folder: Path
    context: ParseContext

    def read(self, file: Path) -> str: ...

    def skill(self, name: str, node: Node) -> SkillFile | None: ...


def expand(text: str, builder: FlowBuilder) -> Node:
    """The keys keep their lines, so that every check of a flow points into WORKFLOW.md."""
    context = builder.context
    front, body = read_frontmatter(text, context)
    if not body.value:
        context.refuse(body.line, "there are no instructions; write them below the frontmatter")
    for key, node in front.value.items():
        if key not in _KEYS:  # it may be a restriction, misspelled or another program's
            hint = context.suggest(key, _KEYS) or f"; the keys are {', '.join(_KEYS)}"
            context.report(node.line, f"unknown key {key!r}{hint}")
    servers, server_names = _servers(front, context)
    _check_named_servers(front, server_names, builder)
    step = node_of(
        {
            "id": "agent",
            "type": "agent",
            "skill": WORKFLOW_FILE,
            "prompt": "{{ prompt }}",
            "template": False,
            "mcp": server_names,
            "skills": _skills(front, builder),
            "agents": _agents(front, builder),
        },
        context.file,
    )
    step.value |= _taken(front, "model", "max_steps")
    task = {"type": "string", "required": True, "description": "The task."}
    root = node_of({"inputs": {"prompt": task}, "outputs": {"answer": "results.agent"}}, "")
    root.value |= {
        "workflow": step,
        "mcp_servers": Node(servers, 1),
        **_taken(front, "description"),
    }
    if secrets := front.get("secrets"):
        root.value["secrets"] = node_of(_names(secrets, "secrets", context), "", secrets.line)
    return root


def _taken(front: Node, *keys: str) -> dict[str, Node]:
    return {key: front.value[key] for key in keys if key in front.value}


def _names(node: Node, key: str, context: ParseContext) -> list[str]:
    """A list, or names with commas between. A key with no value names nothing."""
    if not isinstance(node.value, (list, dict)):
        return list(filter(None, map(str.strip, (node.text or "").split(","))))
    return list(shape_of(list[str]).convert(node, replace(context, key=key)) or ())


def _servers(front: Node, context: ParseContext) -> tuple[dict[str, Node], list[str]]:
    """The servers that it defines, and the names of all that it uses, the user's included."""
    written = front.get("mcpServers") or Node(None, 1)
    if not isinstance(written.value, dict):
        return {}, _names(written, "mcpServers", context)
    for server in written.value.values():
        if (transport := server.get("type")) and transport.text in _TRANSPORTS:
            del server.value["type"]
    return written.value, list(written.value)


def _check_named_servers(front: Node, servers: Collection[str], builder: FlowBuilder) -> None:
    """An entry with a misspelled server would leave the real one with all its tools."""
    own = builder.skill(WORKFLOW_FILE, front)
    for tool in (own and own.skill.tools) or ():
        if tool.startswith("mcp__") and not any(
            f"{tool}__".startswith(f"mcp__{server}__") for server in servers
        ):
            message = f"{tool!r} does not belong to a server under mcpServers"
            builder.context.report(front.at("tools").line, message)


def _skills(front: Node, builder: FlowBuilder) -> list[str]:
    folder = builder.folder / "skills"
    files = {name: skill_file(folder / name) for name in sorted(list_folder(folder))}
    paths = {name: f"skills/{name}/{file.name}" for name, file in files.items() if file}
    return _chosen(front, "skills", paths, builder, lambda name: f"skills/{name}/SKILL.md")


def _agents(front: Node, builder: FlowBuilder) -> list[str]:
    files = sorted(list_folder(builder.folder / "subagents"))
    paths = {
        file[:-3]: f"subagents/{file}"
        for file in files
        if file.endswith(".md") and not file.startswith(".")
    }
    chosen = _chosen(front, "allowedAgents", paths, builder, lambda name: f"subagents/{name}.md")
    for path in chosen:
        if agent := builder.skill(path, front):
            _refuse_unenforced(builder.read(builder.folder / path), agent.context)
    return chosen


def _chosen(
    front: Node,
    key: str,
    paths: dict[str, str],
    builder: FlowBuilder,
    expected: Callable[[str], str],
) -> list[str]:
    """The paths that `key` names, or all if it is left out. Nothing is searched for elsewhere."""
    node, context = front.at(key), builder.context
    by_name: dict[str, str] = {}
    for name in _names(node, key, context) if front.get(key) else paths:
        if name not in paths:
            hint = context.suggest(name, paths)
            context.report(
                node.line, f"{key!r} names {name!r}, but there is no {expected(name)}{hint}"
            )
        elif found := builder.skill(paths[name], node):
            first = by_name.setdefault(found.skill.name, paths[name])
            if first != paths[name]:
                message = f"{first} and {paths[name]} are both named {found.skill.name!r}"
                context.report(node.line, message)
    return list(by_name.values())


def _refuse_unenforced(text: str, context: ParseContext) -> None:
    for key, node in read_frontmatter(text, context)[0].value.items():
        if _UNENFORCED.fullmatch(key):
            message = f"cannot enforce {key!r} on a sub-agent; list what it may use under tools"
            context.report(node.line, message)
