"""`saage remote`: the commands that hand a run off, watch it and bring it back."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

import click

from saage.cli import remote_status, remote_targets
from saage.cli.options import mode_option, model_options
from saage.cli.output import print_json, say
from saage.cli.remote_targets import seconds_of
from saage.errors import UsageError
from saage.remote import status
from saage.remote.bundle import Dirty
from saage.remote.connection import Unreachable
from saage.remote.remote_run import RemoteRun
from saage.remote.targets import find_target
from saage.runs.narration import counted, label, listed
from saage.runs.run_info import read_info

_env = click.option(
    "--env",
    metavar="NAME[=VALUE]",
    multiple=True,
    help="A variable for the run; by default, yours.",
)
_setup = click.option("--ws-setup", metavar="CMD", help="Run this in the workspace first.")
_gpu = click.option("--need-gpu", is_flag=True, help="Refuse a box that has no GPU.")
_terminate = click.option(
    "--terminate", is_flag=True, help="End a spawned box once the results are safe elsewhere."
)
_idle = click.option(
    "--idle",
    callback=lambda _, __, text: None if text is None else seconds_of("--idle", text),
    metavar="TIME",
    help="How long --terminate keeps the box of a run that has stopped; by default, 30m.",
)


@click.group()
def remote() -> None:
    """Hand a run to another machine over ssh.

    \b
    Example:
      saage remote add-target gpu --host gpu.example.org
      saage remote handoff flows/story_writer --target gpu --provider scripted
    """


for _command in (*remote_targets.COMMANDS, *remote_status.COMMANDS):
    remote.add_command(_command)


@remote.command()
@click.argument("flow")
@click.argument("prompt", required=False)
@click.option("--target", required=True, metavar="NAME", help="Where to run it.")
@click.option(
    "--set", "sets", metavar="KEY=VALUE", multiple=True, help="Set a knob; @FILE reads one."
)
@_env
@_setup
@_gpu
@click.option(
    "--dirty",
    type=click.Choice(get_args(Dirty)),
    default="abort",
    help="What to do about uncommitted changes.",
)
@click.option("--include", metavar="PATH", multiple=True, help="Also send this, ignored or not.")
@_terminate
@_idle
@click.option("--workspace", metavar="DIR", help="The folder here that tools and commands work on.")
@click.option("--venv", metavar="DIR", help="The environment to put on PATH, on the box.")
@model_options
@mode_option
@click.option("--run-id", metavar="ID", help="Name the run.")
@remote_status.json_option
def handoff(flow: str, prompt: str | None, as_json: bool, **options: Any) -> None:
    """Start FLOW on a target, and print the run's id. The run needs no connection after that.

    \b
    Example:
      saage remote handoff flows/tune --target gpu --ws-setup 'python3 -m venv .venv'
    """
    from saage.remote import control
    from saage.remote.handoff import Departure, hand_off

    own = {name: options.pop(name) for name in Departure.__annotations__ if name != "options"}
    options["knobs"] = {} if prompt is None else {"prompt": prompt}
    try:
        run = hand_off(flow, Departure(options=options, **own), say)  # type: ignore[arg-type]
    except UsageError as error:
        control.say_billing(own["target"], say, may_be_gone=isinstance(error, Unreachable))
        raise
    _say_outcome(run)
    if as_json:
        print_json({"run_id": run.id, "target": run.handoff.target})
    else:
        click.echo(run.id)


def _say_outcome(run: RemoteRun) -> None:
    info, name = read_info(run.folder), f"run {run.id} on {run.handoff.target}"
    if info is None or info.status == "running":
        say(f"{name} has not ended yet; follow it: saage remote logs --live {run.id}")
    else:
        say(f"{name}: {label(info.status, info.tolerated)}; see: saage remote status {run.id}")


@remote.command()
@click.argument("run_id", metavar="RUN")
@click.option("--target", metavar="NAME", help="For an orphan that `ps` shows: where it is.")
def kill(run_id: str, target: str | None) -> None:
    """Stop RUN and all its commands. The box stays, with --terminate for its idle time.

    \b
    Example:
      saage remote kill 3fa9
    """
    from saage.remote import cleanup, control

    is_ours = any((r.id, r.handoff.target) == (run_id, target) for r in RemoteRun.all())
    if target is None or is_ours:
        run = RemoteRun.find(run_id)
        standing, target = control.cancel(run, say), run.handoff.target
    else:
        standing = cleanup.stop_orphan(find_target(target), run_id, say)
    has_ended = standing.status in ("completed", "failed")
    say(f"run {standing.run_id} {'had already' if has_ended else 'is'} {standing.status}")
    control.say_billing(target, say, standing)


@remote.command()
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--dest", metavar="DIR", help="Where to put them; by default results/<run id>.")
@click.option("--all", "whole", is_flag=True, help="Also large ignored files that it made.")
def fetch(run_id: str | None, dest: str | None, whole: bool) -> None:
    """Bring RUN's artifacts, outputs, changed files, ledger and commits here.

    \b
    Example:
      saage remote fetch 3fa9
    """
    from saage.remote import control
    from saage.remote import fetch as fetching

    run = RemoteRun.find(run_id)
    got = fetching.fetch(run, dest, say, whole=whole)
    for names, what in (
        (got.artifacts, counted(len(got.artifacts), "artifact")),
        (got.changed, f"{counted(len(got.changed), 'other changed file')}, in changed/"),
        (got.refs, f"commits, in {run.handoff.repository}"),
        (["commits.bundle"] * (got.refs == []), "commits"),
        (got.unsaved, "warning: large and ignored by git, so only --all fetches"),
        (got.spared, "warning: not written, since your own files have their names"),
    ):
        if names:
            say(f"{what}: {listed(tuple(names), 5)}")
    info = read_info(run.folder)
    say(f"run {run.id}: {label(info.status, info.tolerated) if info else 'not started'}")
    click.echo(got.dest)
    if got.standing and got.standing.shutdown and got.standing.shutdown.is_due:
        remote_targets.end(run.handoff.target, force=False, if_due=True)
    elif got.standing is None or not run.folder.is_live():
        control.say_billing(run.handoff.target, say, got.standing, may_be_gone=got.standing is None)


@remote.command()
@click.argument("run_id", metavar="RUN")
@click.option("--target", metavar="NAME", help="Go on there, from the last checkpoint.")
@click.option("--force", is_flag=True, help="Go on though the flow has changed on the box.")
@click.option("--from", "from_step", metavar="STEP", help="Redo this step and all after it.")
@_env
@_setup
@_gpu
@_terminate
@_idle
@model_options
def resume(run_id: str, **options: Any) -> None:
    """Start RUN again on its box, or with --target on another one. It does not wait for the end.

    \b
    Example:
      saage remote resume 3fa9 --target spare
    """
    from saage.remote import control

    control.resume(run := RemoteRun.find(run_id), say, **options)
    _say_outcome(run)


@contextmanager
def showing_progress(run_id: str, *, follow: bool) -> Iterator[None]:
    """For `saage resume`, `approve` and `reject`: prints what the run does after this block."""
    from saage.views.log import Bookmark

    run = RemoteRun.find(run_id)
    seen = run.folder.ledger.read_bytes().count(b"\n") if run.folder.ledger.exists() else 0
    yield
    if follow:
        say(f"following run {run.id} on {run.handoff.target} until it stops; Ctrl-C leaves it be")
        remote_status.print_log(RemoteRun(run.folder), None, True, sys.stderr, Bookmark(seen + 1))
    else:
        _say_outcome(run)


def bring_up_to_date(run_id: str) -> None:
    """For `saage report`."""
    outcome = status.refresh(RemoteRun.find(run_id), say, with_logs=True)
    if isinstance(outcome, Unreachable):
        say(f"warning: this is the run as it was last seen or mirrored: {outcome}")
