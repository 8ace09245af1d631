"""The commands that inspect and manage runs: runs, logs, report, cancel and prune."""

from __future__ import annotations

import select
import sys
import time
from contextlib import suppress
from typing import get_args

import click
import msgspec

from saage import api
from saage.api.runs import remote_progress
from saage.cli.options import (
    json_option,
    optional_run_argument,
    run_argument,
)
from saage.cli.output import coloured, say, table, until_pipe_closes
from saage.cli.summary import stopped_climbs
from saage.errors import UsageError
from saage.runs.narration import label
from saage.runs.run_list import RunInfo
from saage.values import cost, counted, listed, seconds
from saage.views.formats import Format, render
from saage.views.report import Report


@click.command()
@json_option("Print a JSON list.")
def runs(as_json: bool) -> None:
    """List runs, newest first.

    \b
    Example:
      saage runs --json
    """
    infos = api.list_runs()
    if away := [info.run_id for info in infos if info.target and info.status == "running"]:
        from saage.remote.remote_run import refresh_quickly

        errors = refresh_quickly(away, say)
        infos = api.list_runs()
        for info in infos:
            if info.status == "running" and (error := errors.get(info.run_id)):
                say(f"warning: run {info.run_id} is shown as it was last seen: {error}")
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
@optional_run_argument
@click.argument("step", required=False)
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run stops.")
def logs(run_id: str | None, step: str | None, follow: bool) -> None:
    """Print RUN's log, with its commands' output. RUN defaults to the latest run.

    STEP is a step's id, which shows every time that it ran, or a path such as 'climb[7]/train'.

    \b
    Example:
      saage logs 3fa9 train -f
    """
    if (folder := api.find_run(run_id)).is_remote:
        from saage.cli.remote import logs as remote_logs

        click.get_current_context().invoke(remote_logs, run_id=folder.id, step=step, live=follow)
        return
    from saage.views.log import LogText, RunLog

    log, text = RunLog(folder, step), LogText()
    is_terminal = sys.stdout.isatty()
    with until_pipe_closes():
        for batch in log.follow() if follow else [log.read()]:
            for line in text.lines(batch):
                sys.stdout.write(coloured(line.text, line.tone) if is_terminal else line.text)
            sys.stdout.flush()
            if follow and _reader_has_left():
                return
        sys.stdout.write(text.end())
        log.require_step()


def _reader_has_left() -> bool:
    """Lets `saage logs -f | head` end even while the run prints nothing."""
    if sys.platform != "win32":
        with suppress(OSError):
            watch = select.poll()
            watch.register(sys.stdout, 0)
            return any(events & (select.POLLERR | select.POLLHUP) for _, events in watch.poll(0))
    return False


@click.command()
@optional_run_argument
@click.option(
    "--format",
    "format_",
    type=click.Choice(get_args(Format)),
    default="text",
    help="By default, text. csv lists a climb's experiments.",
)
def report(run_id: str | None, format_: Format) -> None:
    """Print RUN's result, time, cost and transcript. RUN defaults to the latest run.

    \b
    Example:
      saage report 3fa9 --format html > report.html
    """
    if (folder := api.find_run(run_id)).is_remote:
        from saage.cli.remote import refresh_for_report

        refresh_for_report(folder.id)
    pieces = render(Report(folder), format_)
    with until_pipe_closes():
        if format_ == "text":
            sys.stdout.writelines(pieces)
        else:  # these are files, which are UTF-8 whatever the console is
            sys.stdout.buffer.writelines(piece.encode(errors="replace") for piece in pieces)


@click.command()
@run_argument
def cancel(run_id: str) -> None:
    """Stop RUN and all its commands. This works even if its saage process has died.

    \b
    Example:
      saage cancel 3fa9
    """
    remote_progress.set(say)
    result = api.cancel_run(run_id)
    for warning in result.warnings:
        say(f"warning: {warning}")
    outcome = "is cancelled" if result.status == "cancelled" else f"had already {result.status}"
    click.echo(f"run {result.run_id} {outcome}", err=True)
    for line in stopped_climbs(api.find_run(result.run_id)):
        say(line)


@click.command()
@click.option("--older-than", default="30d", show_default=True, metavar="AGE", help="Such as 12h.")
@click.option("--unfinished", is_flag=True, help="Also delete runs that can be resumed.")
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
@click.option("--force", is_flag=True, help="Also delete runs that have unmerged work.")
def prune(older_than: str, unfinished: bool, dry_run: bool, force: bool) -> None:
    """Delete old completed and cancelled runs, and idle chats. Workspaces are not touched.

    \b
    Example:
      saage prune --older-than 7d --dry-run
    """
    try:
        age = seconds(older_than)
    except ValueError as error:
        raise UsageError(f"--older-than: {error}") from None
    spared: dict[str, str] = {}
    pruned = api.prune_runs(
        age, unfinished=unfinished, dry_run=dry_run, force=force, on_spared=spared.__setitem__
    )
    for run_id in pruned:
        click.echo(run_id)
    done = "Would delete" if dry_run else "Deleted"
    click.echo(f"{done} {counted(len(pruned), 'run')} older than {older_than}.", err=True)
    for run_id, reason in spared.items():
        say(f"Kept {run_id}: {reason}")
    if spared:
        click.echo(f"Add --force to delete {counted(len(spared), 'kept run')} too.", err=True)
