"""`saage remote`: the commands for targets, for handing a run off, and for watching it."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO, get_args

import click
import msgspec

from saage.cli.options import (
    json_option,
    mode_option,
    model_options,
    optional_run_argument,
    resume_options,
    run_argument,
    start_knobs,
)
from saage.cli.output import coloured, print_json, say, table, until_pipe_closes
from saage.config import credentials_path
from saage.errors import UsageError
from saage.remote import control, ssh
from saage.remote.auto_terminate import say_billing
from saage.remote.fetch import fetch_results
from saage.remote.git_bundle import Dirty
from saage.remote.protocol import Unreachable
from saage.remote.remote_run import RemoteRun, refresh
from saage.remote.s3 import Bucket, storage_settings
from saage.remote.status import status_facts, status_rows
from saage.remote.targets import Target, all_targets, find_target, key_file
from saage.runs.narration import label
from saage.runs.run_list import read_info
from saage.values import counted, listed, seconds

_FOREVER_SECONDS = 1e9  # JSON has no infinity
_NO_STORAGE = """\
storage: none, so a run can move to another machine only from its last `saage remote fetch`.
To mirror runs as they go, add this to {file} (mode 600):

  [storage]
  endpoint = "https://..."   # leave it out for Amazon S3
  bucket = "..."
  access_key = "..."
  secret_key = "..."
"""

_env = click.option(
    "--env",
    metavar="NAME[=VALUE]",
    multiple=True,
    help="Set an environment variable for the run. NAME alone sends your value.",
)
_setup = click.option("--ws-setup", metavar="CMD", help="Run this in the workspace first.")
_gpu = click.option("--need-gpu", is_flag=True, help="Fail if the machine has no GPU.")
_terminate = click.option(
    "--terminate", is_flag=True, help="Terminate a rented machine once the results are saved."
)
_idle = click.option(
    "--idle",
    callback=lambda _, __, text: None if text is None else _seconds_of("--idle", text),
    metavar="TIME",
    help="With --terminate, how long to keep the machine after the run stops. Default: 30m.",
)

_json = json_option("Print the result as JSON.")


@click.group()
def remote() -> None:
    """Run flows on a remote machine over ssh.

    \b
    Example:
      saage remote add-target gpu --host gpu.example.org
      saage remote handoff flows/story_writer --target gpu --provider scripted
    """


@remote.command()
def init() -> None:
    """Create saage's ssh key, and check ssh and [storage].

    \b
    Example:
      saage remote init
    """
    click.echo(f"ssh: {ssh.program('ssh')}")
    click.echo(f"key for rented machines: {ssh.own_key()}")
    if settings := storage_settings():
        Bucket(settings).check()
        click.echo(f"storage: bucket {settings['bucket']} works")
    else:
        click.echo(_NO_STORAGE.format(file=credentials_path()))
    click.echo("Next: saage remote add-target NAME --host HOST, or saage remote spawn")


@remote.command("add-target")
@click.argument("name")
@click.option("--host", required=True, help="A name, an address, or an alias from ~/.ssh/config.")
@click.option("--user", help="The user to log in as.")
@click.option("--port", type=click.IntRange(1, 65535), help="The port of its sshd.")
@click.option("--key", metavar="FILE", help="A private key; by default, ssh chooses.")
@click.option("--hourly-usd", type=float, default=0.0, help="Its price, for usd budgets.")
def add_target(
    name: str, host: str, user: str | None, port: int | None, key: str | None, hourly_usd: float
) -> None:
    """Add or update the remote machine NAME, and test it.

    \b
    Example:
      saage remote add-target gpu --host gpu.example.org --user me --hourly-usd 1.29
    """
    if user is None and "@" in host:
        user, _, host = host.rpartition("@")
    if (earlier := all_targets().get(name)) and earlier.instance:
        raise UsageError(f"{name} is a rented machine; `saage remote terminate {name}` ends it")
    target = Target(name, host, user, port, key and key_file(key), hourly_usd)
    target.save()
    try:
        box = ssh.probe(target)
        say(f"added {name}: {box.python}, {', '.join(box.gpus) or 'no GPU'}")
    except UsageError as error:
        say(f"added {name}, but it cannot take a run yet: {error}")


@remote.command("list")
@json_option("Print a JSON list.")
def list_(as_json: bool) -> None:
    """List the targets.

    \b
    Example:
      saage remote list
    """
    targets = all_targets().values()
    if as_json:
        print_json([msgspec.structs.asdict(target) for target in targets])
    elif not targets:
        say("There are no targets yet; add one with `saage remote add-target`.")
    else:
        rows = (
            (t.name, t.address, f"${t.hourly_usd:.2f}" if t.hourly_usd else "-", t.instance or "")
            for t in targets
        )
        click.echo(table([("TARGET", "ADDRESS", "PER HOUR", "LAMBDA INSTANCE"), *rows]))


@remote.command()
@click.argument("names", metavar="[TARGET]...", nargs=-1)
@click.option("--forget", is_flag=True, help="Only remove these targets from the list.")
@click.option("--dry-run", is_flag=True, help="Only list what would be removed.")
def cleanup(names: tuple[str, ...], forget: bool, dry_run: bool) -> None:
    """Delete fetched runs and unused installs from the targets. Terminated ones are forgotten.

    \b
    Example:
      saage remote cleanup --dry-run
    """
    from saage.remote.cleanup import clean_up

    targets = list(map(find_target, names) if names else all_targets().values())
    if forget:
        if not names or any(target.instance for target in targets):
            raise UsageError("--forget takes names of targets; a rented one needs `terminate`")
        for target in () if dry_run else targets:
            target.forget()
    gone = [f"target {name}" for name in names] if forget else list(clean_up(targets, dry_run, say))
    for what in gone:
        click.echo(f"{'would remove' if dry_run else 'removed'} {what}")
    if not gone:
        say("There is no run or target to remove.")


@remote.command()
@click.option("--gpu", metavar="TYPE", help="Such as a100 or gpu_8x_h100_sxm5; else the cheapest.")
@click.option("--name", metavar="NAME", help="The target's name.")
@click.option("--region", metavar="NAME", help="Such as us-east-1; by default, any.")
@click.option(
    "--wait", default="20m", show_default=True, metavar="TIME", help="Time allowed to boot."
)
def spawn(gpu: str | None, name: str | None, region: str | None, wait: str) -> None:
    """Rent a Lambda Cloud machine, and print its target name.

    \b
    Example:
      saage remote spawn --gpu a100 --name gpu
    """
    from saage.remote import instances

    target = instances.spawn(name, gpu, region, _seconds_of("--wait", wait), say)
    price = f"${target.hourly_usd:.2f} an hour"
    say(f"{target.name} is ready. It bills {price} until: saage remote terminate {target.name}")
    click.echo(target.name)


@remote.command()
@click.argument("name", metavar="TARGET")
@click.option("--force", is_flag=True, help="Even if a run is active. No runs are copied.")
def terminate(name: str, force: bool) -> None:
    """Terminate a rented machine to stop its billing. Unsaved runs are copied here first.

    \b
    Example:
      saage remote terminate gpu
    """
    _terminate_target(name, force)


def _seconds_of(flag: str, text: str) -> float:
    try:
        return min(seconds(text), _FOREVER_SECONDS)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def _terminate_target(name: str, force: bool, if_due: bool = False) -> None:
    from saage.remote import instances

    price = f" its ${box.hourly_usd:.2f} an hour" if (box := all_targets().get(name)) else ""
    instance = instances.terminate(name, force, say, if_due=if_due)
    say(f"{name} (instance {instance}) is terminated, and no longer bills{price}")


@remote.command()
@click.argument("flow")
@click.argument("prompt", required=False)
@click.option("--target", required=True, metavar="NAME", help="Where to run it.")
@start_knobs
@_env
@_setup
@_gpu
@click.option(
    "--dirty",
    type=click.Choice(get_args(Dirty)),
    default="abort",
    help="What to do about uncommitted changes.",
)
@click.option("--include", metavar="PATH", multiple=True, help="Send this, even if git ignores it.")
@_terminate
@_idle
@click.option("--workspace", metavar="DIR", help="The local folder to send as the workspace.")
@click.option("--venv", metavar="DIR", help="The virtualenv to use on the remote machine.")
@model_options
@mode_option
@click.option("--run-id", metavar="ID", help="Name the run.")
@_json
def handoff(flow: str, prompt: str | None, as_json: bool, **options: Any) -> None:
    """Start FLOW on a target, and print the run's id. You can then disconnect.

    \b
    Example:
      saage remote handoff flows/tune --target gpu --ws-setup 'python3 -m venv .venv'
    """
    from saage.remote.handoff import HandoffFlags, hand_off

    own = {name: options.pop(name) for name in HandoffFlags.__annotations__ if name != "options"}
    options["knobs"] = {} if prompt is None else {"prompt": prompt}
    try:
        run = hand_off(flow, HandoffFlags(options=options, **own), say)  # type: ignore[arg-type]
    except UsageError as error:
        say_billing(own["target"], say, may_be_gone=isinstance(error, Unreachable))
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
@run_argument
@click.option("--target", metavar="NAME", help="The target of an orphaned run that `ps` lists.")
def kill(run_id: str, target: str | None) -> None:
    """Stop RUN and all its commands. The machine stays up, unless --terminate ends it later.

    \b
    Example:
      saage remote kill 3fa9
    """
    from saage.remote.cleanup import stop_orphan

    is_ours = any((r.id, r.handoff.target) == (run_id, target) for r in RemoteRun.all())
    if target is None or is_ours:
        run = RemoteRun.find(run_id)
        state, target = control.cancel(run, say), run.handoff.target
    else:
        state = stop_orphan(find_target(target), run_id, say)
    has_ended = state.status in ("completed", "failed")
    say(f"run {state.run_id} {'had already' if has_ended else 'is'} {state.status}")
    say_billing(target, say, state)


@remote.command()
@optional_run_argument
@click.option("--dest", metavar="DIR", help="Where to put them; by default results/<run id>.")
@click.option("--all", "whole", is_flag=True, help="Also fetch large files that git ignores.")
def fetch(run_id: str | None, dest: str | None, whole: bool) -> None:
    """Download RUN's files, outputs, ledger and commits.

    \b
    Example:
      saage remote fetch 3fa9
    """
    run = RemoteRun.find(run_id)
    got = fetch_results(run, dest, say, whole=whole)
    for names, what in (
        (got.artifacts, counted(len(got.artifacts), "artifact")),
        (got.changed, f"{counted(len(got.changed), 'other changed file')}, in changed/"),
        (got.kept, "the best experiment's kept files"),
        (got.refs, f"commits, in {run.handoff.repository}"),
        (["commits.bundle"] if got.refs == [] else [], "commits"),
        (got.unsaved, "warning: large and ignored by git, so only --all fetches"),
        (got.spared, "warning: not written, since your own files have their names"),
    ):
        if names:
            say(f"{what}: {listed(tuple(names), 5)}")
    if got.experiments:
        show = shlex.join(["git", "--git-dir", str(got.experiments), "show", "COMMIT"])
        say(f"every experiment's commit, dropped ones too: {show}")
    info = read_info(run.folder)
    say(f"run {run.id}: {label(info.status, info.tolerated) if info else 'not started'}")
    click.echo(got.dest)
    if got.state and got.state.shutdown and got.state.shutdown.is_due:
        _terminate_target(run.handoff.target, force=False, if_due=True)
    elif got.state is None or not run.folder.is_live():
        say_billing(run.handoff.target, say, got.state, may_be_gone=got.state is None)


@remote.command()
@run_argument
@click.option("--target", metavar="NAME", help="Move the run there, from its last checkpoint.")
@resume_options
@_env
@_setup
@_gpu
@_terminate
@_idle
@model_options
def resume(run_id: str, **options: Any) -> None:
    """Resume RUN in the background. With --target, move it to another machine.

    \b
    Example:
      saage remote resume 3fa9 --target spare
    """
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
        say(f"following run {run.id} on {run.handoff.target} until it stops; Ctrl-C only detaches")
        _print_log(RemoteRun(run.folder), None, True, sys.stderr, Bookmark(seen + 1))
    else:
        _say_outcome(run)


def refresh_for_report(run_id: str) -> None:
    outcome = refresh(RemoteRun.find(run_id), say, with_logs=True)
    if isinstance(outcome, Unreachable):
        say(f"warning: showing the last known state of the run: {outcome}")


@remote.command()
@optional_run_argument
@_json
def status(run_id: str | None, as_json: bool) -> None:
    """Show RUN's status. RUN defaults to the latest remote run.

    \b
    Example:
      saage remote status 3fa9
    """
    run = RemoteRun.find(run_id)
    facts = status_facts(run, refresh(run, say))
    if as_json:
        print_json(facts)
    else:
        click.echo(table(list(status_rows(facts))))


@remote.command()
@optional_run_argument
@click.argument("step", required=False)
@click.option("-f", "--live", is_flag=True, help="Follow the log. Ctrl-C does not stop the run.")
def logs(run_id: str | None, step: str | None, live: bool) -> None:
    """Print RUN's log. RUN defaults to the latest remote run.

    \b
    Example:
      saage remote logs 3fa9 --live
    """
    with until_pipe_closes():
        _print_log(RemoteRun.find(run_id), step, live, sys.stdout)


def _print_log(
    run: RemoteRun, step: str | None, live: bool, out: TextIO, after: Any = None
) -> None:
    from saage.remote.logs import log_entries
    from saage.views.log import LogText

    text, is_terminal = LogText(), out.isatty()
    try:
        for line in text.lines(log_entries(run, step, live, say, after)):
            out.write(coloured(line.text, line.tone) if is_terminal else line.text)
            out.flush()
    finally:
        out.write(text.end())


@remote.command()
@_json
def ps(as_json: bool) -> None:
    """List the runs on each target. Also shows orphaned runs, and idle machines that bill.

    \b
    Example:
      saage remote ps
    """
    from saage.remote.cleanup import ps_rows

    found = list(ps_rows(say))
    if as_json:
        print_json([row._asdict() for row in found])
    elif found:
        click.echo(table([("TARGET", "RUN", "STATUS", "NOTE"), *(row[:4] for row in found)]))
    else:
        say("There are no targets yet; add one with `saage remote add-target`.")
