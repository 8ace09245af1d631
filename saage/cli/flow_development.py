"""The commands for writing a flow: new, validate, graph, schema and test."""

from __future__ import annotations

import json
import shlex
import sys
import time
from pathlib import Path
from typing import Literal

import click

from saage.cli.options import (
    complete_flow,
    set_option,
)
from saage.errors import InvalidFile, UsageError
from saage.spec import knobs
from saage.spec.catalog import flow_file
from saage.spec.flow import Flow
from saage.spec.loader import load_flow
from saage.spec.script_yaml import SCRIPT_FILE

_sets = set_option("Check the flow with this knob set.")


@click.command()
@click.argument("name")
@click.option("--from", "source", metavar="FLOW", help="Copy this flow: a name, folder or file.")
def new(name: str, source: str | None) -> None:
    """Create a folder NAME with a working flow in it.

    \b
    Example:
      saage new flows/review --from code_review
    """
    from saage.scaffold import new_flow

    if not name.strip():
        raise UsageError("NAME is empty; give the folder to make")
    folder = Path(name).expanduser()
    for problem in new_flow(folder, source):
        click.echo(f"to fix in the copy: {problem}", err=True)
    word = shlex.quote(f"./{folder}" if name.startswith("-") else str(folder))
    commands = {f"saage graph {word}": "see its steps"}
    if (folder / SCRIPT_FILE).exists():
        commands[f"saage test {word}"] = "run it offline, with a scripted model"
    commands[f"saage run {word}"] = "run it with your model"
    click.echo(f"Made {flow_file(folder)}. Next:")
    for command, purpose in commands.items():
        click.echo(f"  {command:<{max(map(len, commands))}}  # {purpose}")


@click.command()
@click.argument("flows", metavar="FLOW...", nargs=-1, required=True, shell_complete=complete_flow)
@_sets
def validate(flows: tuple[str, ...], sets: tuple[str, ...]) -> None:
    """Check each FLOW for errors. Each is reported with its file and line.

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
@click.argument("flow", shell_complete=complete_flow)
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


@click.command()
@click.argument("flows", metavar="FLOW...", nargs=-1, required=True, shell_complete=complete_flow)
@click.option("--record", metavar="RUN", help="First write a script that replays this run.")
@click.option("--script", metavar="FILE", help="Use this script instead of script.yaml.")
def test(flows: tuple[str, ...], record: str | None, script: str | None) -> None:
    """Test each FLOW offline against its script.yaml. It runs in a temporary copy.

    \b
    Example:
      saage test flows/*
      saage test my_flow --record 3fa9
    """
    if record is not None:
        if len(flows) > 1:
            raise UsageError("--record takes one FLOW: the flow of that run")
        _record(flows[0], record, script)
    sys.exit(max([_test(flow, script) for flow in flows]))


def _record(flow: str, run: str, script: str | None) -> None:
    from saage import testing

    recording = testing.record_script(flow, run, script=script)
    click.echo(f"Wrote {recording.script}", err=True)
    if recording.backup is not None:
        click.echo(f"The script that was there is now {recording.backup}", err=True)
    if recording.left_out:
        names = ", ".join(recording.left_out)
        click.echo(f"Left out of `expect`, since a replay gives other values: {names}", err=True)


def _test(flow: str, script: str | None) -> int:
    from saage import testing

    began = time.monotonic()
    try:
        result = testing.check_flow(flow, script=script)
    except testing.FlowTestFailed as failed:
        click.echo(f"{flow}: FAILED: {failed}")
        return 1
    except UsageError as error:
        click.echo(error if isinstance(error, InvalidFile) else f"error: {flow}: {error}", err=True)
        return 2
    for warning in result.warnings:
        click.echo(f"{flow}: {warning}", err=True)
    click.echo(f"{flow}: ok ({time.monotonic() - began:.1f} s)")
    return 0
