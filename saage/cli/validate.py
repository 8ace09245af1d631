"""The commands that look at a flow without running it: validate, graph and schema."""

from __future__ import annotations

import json
import sys
from typing import Literal

import click

from saage.cli import completion
from saage.errors import InvalidFile, UsageError
from saage.spec import knobs
from saage.spec.flow import Flow
from saage.spec.loader import load_flow

_sets = click.option(
    "--set", "sets", metavar="KEY=VALUE", multiple=True, help="A knob that the run will be given."
)


@click.command()
@click.argument(
    "flows", metavar="FLOW...", nargs=-1, required=True, shell_complete=completion.flows
)
@_sets
def validate(flows: tuple[str, ...], sets: tuple[str, ...]) -> None:
    """Check each FLOW, and report every problem with its file and line.

    \b
    Example:
      saage validate flows/*
    """
    valid = True
    for source in flows:
        try:
            for warning in _load(source, sets).warnings:
                click.echo(str(warning), err=True)
            click.echo(f"{source}: ok")
        except UsageError as error:
            click.echo(error if isinstance(error, InvalidFile) else f"error: {error}", err=True)
            valid = False
    sys.exit(0 if valid else 2)


@click.command()
@click.argument("flow", shell_complete=completion.flows)
@click.option(
    "--format",
    "format_",
    type=click.Choice(["text", "mermaid", "json"]),
    default="text",
    help="By default, text.",
)
@_sets
def graph(flow: str, format_: Literal["text", "mermaid", "json"], sets: tuple[str, ...]) -> None:
    """Draw FLOW's steps without running it.

    \b
    Example:
      saage graph fix_failing_test --format mermaid
    """
    from saage.views.graph import render_graph

    click.echo(render_graph(_load(flow, sets), format_).rstrip("\n"))


@click.command()
def schema() -> None:
    """Print the JSON Schema of flow.yaml, for editors.

    \b
    Example:
      saage schema > flow.schema.json
    """
    from saage.spec.schema import flow_schema

    click.echo(json.dumps(flow_schema(), indent=2))


def _load(source: str, sets: tuple[str, ...]) -> Flow:
    flow = load_flow(source, given=knobs.names_in(sets))
    knobs.parse_sets(flow, sets)
    return flow
