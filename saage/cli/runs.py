"""The commands that look after runs from outside: runs, cancel and prune."""

from __future__ import annotations

import sys
import time

import click
import msgspec

from saage import api
from saage.api.runs import remote_progress
from saage.cli import completion
from saage.cli.output import say, table
from saage.errors import UsageError
from saage.runs.narration import label
from saage.runs.run_list import RunInfo
from saage.values import cost, counted, listed, printable, seconds


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def runs(as_json: bool) -> None:
    """List runs, newest first.

    \b
    Example:
      saage runs --json
    """
    infos = api.list_runs()
    if away := [info.run_id for info in infos if info.target and info.status == "running"]:
        from saage.remote.remote_run import refresh_running

        refresh_running(away, say)
        infos = api.list_runs()
    if as_json:
        sys.stdout.buffer.write(msgspec.json.encode(infos) + b"\n")
    elif not infos:
        click.echo("There are no runs yet.", err=True)
    else:
        rows = [("RUN", "STATUS", "FLOW", "STARTED", "COST", "POSITION"), *map(_row, infos)]
        click.echo(table(rows))


def _row(info: RunInfo) -> tuple[str, ...]:
    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(info.started_at))
    position = info.position
    if info.commands_running:
        position = f"{listed(tuple(info.commands_running), 3)} (command still running)"
    if info.target:
        position = f"{position} (on {info.target})".lstrip()
    spent = "-" if info.cost_usd is None else cost(info.cost_usd)
    status = label(info.status, info.tolerated)
    return info.run_id, status, info.flow, started if info.started_at else "", spent, position


@click.command()
@click.argument("run_id", metavar="RUN", shell_complete=completion.run_ids)
def cancel(run_id: str) -> None:
    """Stop RUN and all its commands, also if its engine is gone.

    \b
    Example:
      saage cancel 3fa9
    """
    remote_progress.set(say)
    result = api.cancel_run(run_id)
    for warning in result.warnings:
        click.echo(printable(f"warning: {warning}"), err=True)
    outcome = "is cancelled" if result.status == "cancelled" else f"had already {result.status}"
    click.echo(f"run {result.run_id} {outcome}", err=True)


@click.command()
@click.option("--older-than", default="30d", show_default=True, metavar="AGE", help="Such as 12h.")
@click.option("--unfinished", is_flag=True, help="Also runs that could still be resumed.")
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
def prune(older_than: str, unfinished: bool, dry_run: bool) -> None:
    """Delete old completed and cancelled runs. Workspaces are not touched.

    \b
    Example:
      saage prune --older-than 7d --dry-run
    """
    try:
        age = seconds(older_than)
    except ValueError as error:
        raise UsageError(f"--older-than: {error}") from None
    pruned = api.prune_runs(age, unfinished=unfinished, dry_run=dry_run)
    for run_id in pruned:
        click.echo(run_id)
    done = "Would delete" if dry_run else "Deleted"
    click.echo(f"{done} {counted(len(pruned), 'run')} older than {older_than}.", err=True)
