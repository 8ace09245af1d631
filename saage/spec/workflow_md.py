"""WORKFLOW.md: a flow of one agent step, rewritten as the flow.yaml that it stands for."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from saage.documents.nodes import Node, node_of
from saage.documents.problems import Reading
from saage.documents.records import shape_of
from saage.spec.catalog import WORKFLOW_FILE, list_folder
from saage.spec.skills import SkillFile, read_frontmatter, skill_file

_KEYS = (
    *("name", "description", "model", "max_steps"),
    *("tools", "mcpServers", "skills", "allowedAgents", "secrets"),
    *("version", "author", "license", "tags", "metadata"),  # for people; they do nothing
)
# What other programs hold a sub-agent to. Ignoring one would grant more than its author meant.
_UNENFORCED = re.compile(r"disallowed.?tools|permission.?mode|max.?turns|mcp.?servers|hooks", re.I)
_TRANSPORTS = ("stdio", "http", "streamable-http")  # `command` or `url` tells which


class Draft(Protocol):
    folder: Path
    reading: Reading

    def read(self, file: Path) -> str: ...

    def skill(self, name: str, node: Node) -> SkillFile | None: ...


def expand(text: str, draft: Draft) -> Node:
    """The keys keep their lines, so that every check of a flow points into WORKFLOW.md."""
    reading = draft.reading
    front, body = read_frontmatter(text, reading)
    if not body.value:
        reading.refuse(body.line, "there are no instructions; write them below the frontmatter")
    for key, node in front.value.items():
        if key not in _KEYS:  # it may be a restriction, misspelled or another program's
            hint = reading.suggest(key, _KEYS) or f"; the keys are {', '.join(_KEYS)}"
            reading.report(node.line, f"unknown key {key!r}{hint}")
    servers, server_names = _servers(front, reading)
    _check_named_servers(front, server_names, draft)
    step = node_of(
        {
            "id": "agent",
            "type": "agent",
            "skill": WORKFLOW_FILE,
            "prompt": "{{ prompt }}",
            "template": False,
            "mcp": server_names,
            "skills": _skills(front, draft),
            "agents": _agents(front, draft),
        },
        reading.file,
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
        root.value["secrets"] = node_of(_names(secrets, "secrets", reading), "", secrets.line)
    return root


def _taken(front: Node, *keys: str) -> dict[str, Node]:
    return {key: front.value[key] for key in keys if key in front.value}


def _names(node: Node, key: str, reading: Reading) -> list[str]:
    """A list, or names with commas between. A key with no value names nothing."""
    if not isinstance(node.value, (list, dict)):
        return list(filter(None, map(str.strip, (node.text or "").split(","))))
    return list(shape_of(list[str]).convert(node, replace(reading, key=key)) or ())


def _servers(front: Node, reading: Reading) -> tuple[dict[str, Node], list[str]]:
    """Those that it defines, and all that it uses. A list names servers of the user's."""
    written = front.get("mcpServers") or Node(None, 1)
    if not isinstance(written.value, dict):
        return {}, _names(written, "mcpServers", reading)
    for server in written.value.values():
        if (transport := server.get("type")) and transport.text in _TRANSPORTS:
            del server.value["type"]
    return written.value, list(written.value)


def _check_named_servers(front: Node, servers: Collection[str], draft: Draft) -> None:
    """An entry with a misspelled server would leave the real one with all its tools."""
    own = draft.skill(WORKFLOW_FILE, front)
    for tool in (own and own.skill.tools) or ():
        if tool.startswith("mcp__") and not any(
            f"{tool}__".startswith(f"mcp__{server}__") for server in servers
        ):
            message = f"{tool!r} is of no server under mcpServers"
            draft.reading.report(front.at("tools").line, message)


def _skills(front: Node, draft: Draft) -> list[str]:
    shelf = draft.folder / "skills"
    files = {name: skill_file(shelf / name) for name in sorted(list_folder(shelf))}
    paths = {name: f"skills/{name}/{file.name}" for name, file in files.items() if file}
    return _chosen(front, "skills", paths, draft, lambda name: f"skills/{name}/SKILL.md")


def _agents(front: Node, draft: Draft) -> list[str]:
    files = sorted(list_folder(draft.folder / "subagents"))
    paths = {
        file[:-3]: f"subagents/{file}"
        for file in files
        if file.endswith(".md") and not file.startswith(".")
    }
    chosen = _chosen(front, "allowedAgents", paths, draft, lambda name: f"subagents/{name}.md")
    for path in chosen:
        if agent := draft.skill(path, front):
            _refuse_unenforced(draft.read(draft.folder / path), agent.reading)
    return chosen


def _chosen(
    front: Node, key: str, paths: dict[str, str], draft: Draft, expected: Callable[[str], str]
) -> list[str]:
    """The paths that `key` names, or all if it is left out. Nothing is searched for elsewhere."""
    node, reading = front.at(key), draft.reading
    by_name: dict[str, str] = {}
    for name in _names(node, key, reading) if front.get(key) else paths:
        if name not in paths:
            hint = reading.suggest(name, paths)
            reading.report(
                node.line, f"{key!r} names {name!r}, but there is no {expected(name)}{hint}"
            )
        elif found := draft.skill(paths[name], node):
            first = by_name.setdefault(found.skill.name, paths[name])
            if first != paths[name]:
                message = f"{first} and {paths[name]} are both named {found.skill.name!r}"
                reading.report(node.line, message)
    return list(by_name.values())


def _refuse_unenforced(text: str, reading: Reading) -> None:
    for key, node in read_frontmatter(text, reading)[0].value.items():
        if _UNENFORCED.fullmatch(key):
            message = f"cannot enforce {key!r} on a sub-agent; list what it may use under tools"
            reading.report(node.line, message)
