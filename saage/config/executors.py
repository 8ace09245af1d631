"""The `executors` that a command names with `runs_on`."""

# ruff: noqa: RUF012  (msgspec copies an empty default for each instance)

from __future__ import annotations

import re
from typing import Annotated, Any

from msgspec.structs import force_setattr

from saage import plugins
from saage.config.field_types import Frozen, wait_problem
from saage.documents.nodes import Node
from saage.documents.parse_context import Mark
from saage.values import plain


def _time_problem(value: object) -> str | None:
    return None if re.fullmatch(SLURM_TIME, str(value)) else wait_problem(value)


def _option_problem(option: str) -> str | None:
    if not re.match(r"--[a-z][\w-]*(=|$)", option):
        return f"must be written as --name or --name=value, not {option!r}"
    if re.match(r"--(array|clusters?|test-only|wait|wrap)(=|$)", option):
        return f"cannot contain {option}: saage follows one job a command, on the default cluster"
    return None


def _address_problem(address: str) -> str | None:
    if re.fullmatch(r"https?://(\[[\w:]+\]|[\w.-]+)(:\d+)?(/[\w./:~%-]*)?", address, re.ASCII):
        return None
    return "must be the URL of Ray's dashboard, such as http://127.0.0.1:8265, with no password"


SLURM_TIME = r"\d+-\d+(:\d+){0,2}|\d+(:\d+){1,2}"
_Duration = Annotated[float | str, Mark(check=wait_problem)]
_Count = Annotated[int, Mark(check=lambda count: None if count >= 0 else "must be 0 or more")]


class _Executor(Frozen, frozen=True, kw_only=True, tag_field="type"):
    poll: _Duration = 5  # between two queries of the scheduler
    lag: _Duration = 90  # how long the output of a job that has ended may take to arrive
    reruns: _Count = 5  # of a job that was pre-empted, or lost with its node
    cpus: _Count = 1


class SlurmSpec(_Executor, frozen=True, kw_only=True, tag="slurm"):
    partition: str | None = None
    account: str | None = None
    time: Annotated[float | str, Mark(check=_time_problem)] | None = None
    mem: str | None = None
    gpu_type: str | None = None
    options: tuple[Annotated[str, Mark(check=_option_problem)], ...] = ()


class RaySpec(_Executor, frozen=True, kw_only=True, tag="ray"):
    address: Annotated[str, Mark(check=_address_problem)]
    shared: bool = False  # whether the nodes see the workspace at the same path
    keep: tuple[str, ...] = ()
    resources: dict[str, float] = {}


class PluginSpec(_Executor, frozen=True, kw_only=True, tag="plugin"):
    """`{type: NAME, ...}` for a plug-in. In this form, a ledger can be read without the plug-in."""

    name: str
    settings: dict[str, Any] = {}  # the keys that saage does not know

    def __post_init__(self) -> None:
        # The same values as a resume reads from the ledger, which holds only JSON.
        force_setattr(self, "settings", plain(self.settings))


BUILT_IN_EXECUTORS = {
    "slurm": "saage.shell.clusters.slurm:Slurm",
    "ray": "saage.shell.clusters.ray:Ray",
}


def _as_plugin(node: Node) -> Node:
    """Rewrite an executor whose type is not built in as a `PluginSpec`."""
    type_ = node.get("type")
    if type_ is None or type_.text in (None, "plugin", *BUILT_IN_EXECUTORS):
        return node
    own = {key: value for key, value in node.value.items() if key != "type"}
    common = {key: own.pop(key) for key in _Executor.__struct_fields__ if key in own}
    tag = Node("plugin", type_.line, "plugin")
    return Node({"type": tag, "name": type_, "settings": Node(own, node.line), **common}, node.line)


def _type_problem(spec: _Executor) -> str | None:
    if not isinstance(spec, PluginSpec):
        return None
    known = dict.fromkeys((*BUILT_IN_EXECUTORS, *plugins.installed("executor")))
    problem = plugins.name_problem(spec.name, known)
    return problem and f"has an unknown type: it {problem}"


ExecutorSpec = Annotated[
    SlurmSpec | RaySpec | PluginSpec, Mark(expand=_as_plugin, check=_type_problem)
]
