"""A flow as it is written, and as loaded with its skills, schemas and sub-flows."""

# ruff: noqa: RUF012  (msgspec copies an empty default for each instance)

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Struct

from saage.config import Frozen, McpServer
from saage.config.settings import MCP_SERVER
from saage.errors import Problem
from saage.spec.catalog import WORKFLOW_FILE
from saage.spec.field_types import FILLED, TEMPLATE, at_least
from saage.spec.knob_types import INPUT, Input
from saage.spec.steps import Commit, Duration, Provider, Step, Steps, Value, walk


class Budget(Frozen, frozen=True):
    usd: Annotated[float | None, at_least(0), "The limit on model costs, in US dollars."] = None
    tokens: Annotated[int | None, at_least(0), "The limit on input plus output tokens."] = None
    seconds: Annotated[
        Duration | None, "The limit on running time: seconds, or 90s, 15m or 2h."
    ] = None


class FlowFile(Frozen, frozen=True, rename={"cleanup": "finally"}):
    """The keys of flow.yaml."""

    workflow: Annotated[Steps, FILLED, "The steps, in order."]
    description: Annotated[str, "What the flow does; by default its first comment line."] = ""
    provider: Annotated[Provider, "A provider and model to use instead of the user's default."] = (
        None
    )
    workspace: Annotated[
        str | None, TEMPLATE, "Where tools and commands run, relative to the flow's folder."
    ] = None
    venv: Annotated[str, "A virtual environment, put on PATH if it exists in the workspace."] = (
        ".venv"
    )
    shared: Annotated[dict[str, Any], "The flow's knobs (parameters), with their defaults."] = {}
    inputs: Annotated[dict[str, Annotated[Input, INPUT]], "Knobs with a type."] = {}
    defaults: Annotated[dict[str, Any], "Default values for the keys of this flow's steps."] = {}
    budget: Annotated[Budget, "Limits that stop the run."] = Budget()
    secrets: Annotated[
        tuple[str, ...], "Environment variables passed to commands and masked in output."
    ] = ()
    artifacts: Annotated[tuple[str, ...], "Globs of the files that a remote run sends back."] = ()
    snapshots: Annotated[
        bool | None, "Record file changes for diff and undo. Default: if an agent can write."
    ] = None
    mcp_servers: Annotated[
        dict[str, Annotated[McpServer, MCP_SERVER]],
        "MCP servers that agent steps can list under mcp.",
    ] = {}
    cleanup: Annotated[Steps, "Clean-up steps. They can read run.status."] = ()
    outputs: Annotated[dict[str, Value], "The run's result, as name: expression."] = {}


class Skill(Struct, frozen=True):
    name: str
    file: Path  # as the flow's `files` have it
    folder: Path
    description: str
    body: str
    tools: tuple[str, ...] | None  # None: the default tools
    is_template: bool = True  # unless the step sets `template`


class Flow(Struct, frozen=True):
    """A checked flow. It holds all that it needs, so edits to its files cannot reach a live run."""

    name: str
    folder: Path
    path: Path | None  # None for a flow given as a dict
    spec: FlowFile
    skills: Mapping[str, Skill]  # by the text that steps name them with
    subflows: Mapping[str, Flow]  # likewise
    files: Mapping[Path, bytes]  # the whole definition: flow files, skills and schemas
    warnings: tuple[Problem, ...]
    mentions: frozenset[str] = frozenset()  # the store names that it declares, reads or writes

    @property
    def is_workflow_md(self) -> bool:
        return self.path is not None and self.path.name == WORKFLOW_FILE

    @property
    def default_mode(self) -> Literal["plan", "full"]:
        """The mode for its own agents, even when it runs as a sub-flow."""
        return "plan" if self.is_workflow_md else "full"

    @property
    def commits(self) -> bool:
        """Whether it has a `commit` step, or a sub-flow has."""
        return any(isinstance(s, Commit) for each in self.with_subflows() for s in each.steps())

    def with_subflows(self) -> list[Flow]:
        """This flow and all that it runs, at any depth, each once."""
        flows, seen = [self], {id(self)}
        for each in flows:
            for subflow in each.subflows.values():
                if id(subflow) not in seen:
                    seen.add(id(subflow))
                    flows.append(subflow)
        return flows

    def steps(self) -> Iterator[Step]:
        """Every step of this flow, depth first, `finally` included; not those of sub-flows."""
        return walk((*self.spec.workflow, *self.spec.cleanup))
