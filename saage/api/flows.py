"""The flows that can be found, each with its knobs or its errors."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from saage.api.arguments import checked
from saage.engine import open_run
from saage.engine.options import RunOptions, Source, start_of
from saage.engine.run_context import Hooks
from saage.errors import UsageError
from saage.spec import catalog, knobs
from saage.spec.flow import Flow
from saage.spec.knob_types import read_as, type_of
from saage.spec.loader import load_flow
from saage.values import plain


class Knob(Struct):
    name: str
    type: str | None
    default: Any = None
    required: bool = False
    description: str = ""
    choices: list[Any] = []


class FlowInfo(Struct):
    name: str
    path: str
    description: str = ""
    knobs: list[Knob] = []
    errors: list[str] = []
    warnings: list[str] = []


@checked
def list_flows(places: Sequence[Path] | None = None) -> list[FlowInfo]:
    """Sorted by name. If two flows share a name, the one in the earlier place is listed.

    By default, `places` are all the folders in which `saage run NAME` looks.
    """
    return [describe_flow(file, name) for name, file in catalog.flows_in(places).items()]


@checked
def describe_flow(source: Source, name: str | None = None) -> FlowInfo:
    try:
        flow = load_flow(source if isinstance(source, Mapping) else os.fspath(source))
    except UsageError as error:
        return FlowInfo(name or str(source), str(source), errors=str(error).splitlines())
    return flow_info(flow, name)


def flow_info(flow: Flow, name: str | None = None) -> FlowInfo:
    return FlowInfo(
        name=name or flow.name,
        path=str(flow.path),
        description=flow.spec.description,
        knobs=_knobs(flow),
        warnings=list(map(str, flow.warnings)),
    )


def check_start(flow: Flow, options: RunOptions) -> None:
    """Raise any error that starting the flow would raise, without starting it."""

    async def check() -> None:
        run, _, _ = open_run.checked(start_of(flow.folder, options), flow, Hooks())
        await run.aclose()

    asyncio.run(check())


def typed_values(flow: FlowInfo, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Convert each value to its knob's type. Unlike with `--set`, `@FILE` is never read."""
    values, problems = dict(overrides), []
    for knob in flow.knobs:
        if values.get(knob.name) is not None:
            # A default of `1` does not rule out `0.5`. A declared type is checked later.
            wanted: Any = "number" if knob.type == "integer" else knob.type
            try:
                values[knob.name] = read_as(wanted, values[knob.name])
            except ValueError as error:
                field = f"overrides.{knob.name}"
                problems.append(UsageError(f"knob {knob.name!r} {error}", field=field))
    if problems:
        raise UsageError.of(*problems)
    return values


def _knobs(flow: Flow) -> list[Knob]:
    defaults, required = knobs.defaults(flow), knobs.required_inputs(flow)
    found = []
    for name in flow.spec.inputs | flow.spec.shared:
        default = defaults.get(name)
        knob = Knob(name, type_of(default), plain(default), name in required)
        if declared := flow.spec.inputs.get(name):
            knob.type = declared.type or knob.type
            knob.description, knob.choices = declared.description, plain(declared.choices)
        found.append(knob)
    return found
