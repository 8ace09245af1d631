"""A flow as it is written, and as it stands once loaded with everything that it names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from saage.config import Frozen, McpServer, ProviderSpec
from saage.errors import Problem
from saage.spec.steps import Duration, Step


class Input(Frozen, frozen=True):
    type: Literal["string", "integer", "number", "boolean", "array", "object"] = "string"
    required: bool = False
    description: str = ""
    choices: tuple[Any, ...] = ()
    default: Any = ...


class Budget(Frozen, frozen=True):
    usd: float | None = None
    tokens: int | None = None
    seconds: Duration | None = None


class FlowFile(Frozen, frozen=True, rename={"cleanup": "finally"}):
    """The keys of flow.yaml."""

    workflow: tuple[Step, ...]
    description: str = ""
    provider: ProviderSpec | None = None
    workspace: str | None = None
    venv: str = ".venv"
    shared: dict[str, Any] = {}
    inputs: dict[str, Input] = {}
    defaults: dict[str, Any] = {}
    budget: Budget = Budget()
    secrets: tuple[str, ...] = ()
    artifacts: tuple[str, ...] = ()
    mcp_servers: dict[str, McpServer] = {}
    cleanup: tuple[Step, ...] = ()
    outputs: dict[str, Any] = {}


@dataclass(frozen=True)
class Skill:
    name: str
    folder: Path
    description: str
    body: str
    tools: tuple[str, ...] | None  # None: the default tools


@dataclass(frozen=True)
class Flow:
    """A checked flow. It holds all that it needs, so edits to its files cannot reach a live run."""

    name: str
    folder: Path
    path: Path | None  # None for a flow given as a dict
    spec: FlowFile
    skills: Mapping[str, Skill]  # by the text that steps name them with
    subflows: Mapping[str, Flow]  # likewise
    files: Mapping[Path, bytes]  # the whole definition: flow files, skills and schemas
    warnings: tuple[Problem, ...]

    def steps(self) -> Iterator[Step]:
        """Every step of this flow, depth first, `finally` included; not those of sub-flows."""
        raise NotImplementedError
