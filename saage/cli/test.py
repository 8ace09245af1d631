"""`saage test`."""

from __future__ import annotations

import sys
import time

import click

from saage import testing
from saage.cli import completion
from saage.errors import InvalidFile, UsageError


@click.command()
@click.argument(
    "flows", metavar="FLOW...", nargs=-1, required=True, shell_complete=completion.flows
)
@click.option("--record", metavar="RUN", help="First write the script that replays this run.")
@click.option("--script", metavar="FILE", help="A script other than the flow's script.yaml.")
def test(flows: tuple[str, ...], record: str | None, script: str | None) -> None:
    """Run each FLOW offline, in a scratch copy, and check what its script.yaml expects.

    \b
    Example:
      saage test flows/*
      saage test my_flow --record 3fa9
    """
    if record is not None:
        if len(flows) > 1:
            raise UsageError("--record takes one FLOW: the one that the run was of")
        _record(flows[0], record, script)
    sys.exit(max([_test(flow, script) for flow in flows]))


def _record(flow: str, run: str, script: str | None) -> None:
    recording = testing.record_script(flow, run, script=script)
    click.echo(f"Wrote {recording.script}", err=True)
    if recording.backup is not None:
        click.echo(f"The script that was there is now {recording.backup}", err=True)
    if recording.left_out:
        names = ", ".join(recording.left_out)
        click.echo(f"Left out of `expect`, since a replay gives other values: {names}", err=True)


def _test(flow: str, script: str | None) -> int:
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
