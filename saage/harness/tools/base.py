"""The seam between the tool loop and a tool."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from saage.config import CommandPolicy, Sandbox
from saage.providers.base import ToolSchema
from saage.runs.effects import Effects
from saage.spec.tools import Grant

Access = Literal["read", "edit", "full"]  # the least `--mode` that offers it: plan, edit, full

RESULT_CHARS = 30_000  # the loop cuts a longer result to its head and tail


class ToolError(Exception):
    """Goes back to the model as text that starts with `ERROR:`."""


@dataclass(frozen=True)
class Workbench:
    """Where an agent works, and what it may touch there."""

    workspace: Path  # resolved
    readable: tuple[Path, ...]  # skill folders: outside the workspace, but open to reading
    definition: frozenset[Path]  # the flow's own files, resolved; never written
    protect: tuple[str, ...]
    grant: Grant
    policy: CommandPolicy
    sandbox: Sandbox
    environment: Mapping[str, str]  # the base environment of the agent's commands
    variables: Callable[[], dict[str, str]]  # what to add to it now, such as the venv's PATH
    ask: Callable[[str], Awaitable[str]] | None  # None: there is no terminal
    read_only: tuple[Path, ...] = ()  # files that the sandbox keeps so, even in the workspace


@dataclass(frozen=True)
class ToolContext:
    bench: Workbench
    effects: Effects  # this call's place in the run


@dataclass(frozen=True)
class Tool:
    """The loop records each result, and calls again only if a crash left none.

    A tool that changes the world records an intent first, and looks for one when it is called.
    """

    schema: ToolSchema
    access: Access
    call: Callable[[ToolContext, dict[str, Any]], Awaitable[str]]
    concurrent: bool = False  # it may run beside a turn's other such calls
    mcp_name: str | None = None  # an MCP tool's name on its server, which allow-lists go by
