"""`saage remote`: the commands that hand a run off, watch it and bring it back."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from typing import Any, get_args

import click

from saage.cli import remote_targets
from saage.cli.options import model_options
from saage.cli.output import coloured, print_json, say, table, until_pipe_closes
from saage.errors import UsageError
from saage.remote import watching
from saage.remote.bundling import Dirty
from saage.remote.handed import HandedRun
from saage.remote.messages import Standing
from saage.remote.targets import all_targets, find_target
from saage.remote.wire import Unreachable
from saage.runs.history import History
from saage.runs.listing import read_info
from saage.runs.narration import cost, counted, duration, listed, spending
from saage.runs.records import Mode
from saage.runs.result import RunResult

_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
_env = click.option("--env", metavar="NAME=VALUE", multiple=True, help="A variable for the run.")
_setup = click.option("--ws-setup", metavar="CMD", help="Run this in the workspace first.")
_gpu = click.option("--need-gpu", is_flag=True, help="Refuse a box that has no GPU.")
_terminate = click.option(
    "--terminate", is_flag=True, help="End a spawned box once the results are safe elsewhere."
)


@click.group()
def remote() -> None:
    """Hand a run to another machine over ssh.

    \b
    Example:
      saage remote add-target gpu --host gpu.example.org
      saage remote handoff flows/story_writer --target gpu --provider scripted
    """


for _command in remote_targets.COMMANDS:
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
@click.option("--workspace", metavar="DIR", help="The folder here that tools and commands work on.")
@click.option("--venv", metavar="DIR", help="The environment to put on PATH, on the box.")
@model_options
@click.option(
    "--mode", type=click.Choice(get_args(Mode)), default="full", help="Limit agents' tools."
)
@click.option("--run-id", metavar="ID", help="Name the run.")
@_json
def handoff(flow: str, prompt: str | None, as_json: bool, **options: Any) -> None:
    """Start FLOW on a target, and print the run's id. The run needs no connection after that.

    \b
    Example:
      saage remote handoff flows/tune --target gpu --ws-setup 'python3 -m venv .venv'
    """
    from saage.remote.handing import Departure, hand_off

    own = {name: options.pop(name) for name in Departure.__annotations__ if name != "options"}
    options["knobs"] = {} if prompt is None else {"prompt": prompt}
    run = hand_off(flow, Departure(options=options, **own), say)  # type: ignore[arg-type]
    _say_going(run)
    if as_json:
        print_json({"run_id": run.id, "target": run.handoff.target})
    else:
        click.echo(run.id)


def _say_going(run: HandedRun) -> None:
    info = read_info(run.folder)
    if info is None or info.status == "running":
        say(
            f"run {run.id} is on {run.handoff.target}; follow it: saage remote logs --live {run.id}"
        )
    else:
        say(f"run {run.id} on {run.handoff.target}: {info.status}")


@remote.command()
@click.argument("run_id", metavar="[RUN]", required=False)
@_json
def status(run_id: str | None, as_json: bool) -> None:
    """Show how RUN stands. By default, the latest that was handed off.

    \b
    Example:
      saage remote status 3fa9
    """
    run = HandedRun.find(run_id)
    facts = _facts(run, watching.refresh(run, say))
    if as_json:
        print_json(facts)
    else:
        click.echo(table(list(_rows(facts))))


def _facts(run: HandedRun, standing: Standing | Unreachable) -> dict[str, Any]:
    seen = standing if isinstance(standing, Standing) else None
    info = seen.info if seen else read_info(run.folder)
    status = seen.status if seen else info.status if info else "unknown"
    facts: dict[str, Any] = {
        "run_id": run.id,
        "status": "unknown" if not seen and status == "running" else status,
        "target": run.handoff.target,
        "reachable": seen is not None,
        "problem": (seen.problem if seen else str(standing)) or None,
        "flow": info and info.flow,
        "position": info and info.position,
        "commands_running": info.commands_running if info else [],
        "checkpoint_at": seen and seen.checkpoint_at,
        "mirrored_at": seen and seen.mirrored_at,
    }
    if info and info.status != "damaged":
        history = History.read(run.folder)
        result = RunResult.of(history).as_json()
        facts |= {key: result[key] for key in ("usage", "error", "gates")}
        # The ledger's clock stands still during a long command.
        clock = history.clock + (max(time.time() - history.at, 0) if status == "running" else 0)
        facts |= {"seconds": round(clock, 3), "rent_usd": round(history.rent(clock), 4)}
    return facts


def _rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from saage.runs.messages import Usage

    run, state = facts["run_id"], facts["status"]
    yield "run", f"{run} ({facts['flow']})" if facts["flow"] else run
    yield "target", facts["target"] + ("" if facts["reachable"] else ", out of reach")
    yield "status", state + (f" at {facts['position']}" if facts["position"] else "")
    if "usage" in facts:
        yield "time", duration(facts["seconds"])
        if (usage := Usage(**facts["usage"])).tokens:
            yield "usage", spending(usage)
        if facts["rent_usd"]:
            yield "rent", cost(facts["rent_usd"])
        if error := facts["error"]:
            yield "error", f"{error['kind']}: {error['message'].splitlines()[0]}"
        for gate in facts["gates"] if state != "cancelled" else ():
            yield "gate", f"{gate['path']} asks: {gate['prompt'].strip()[:500]}"
    for name, key in (("checkpoint", "checkpoint_at"), ("in storage", "mirrored_at")):
        if facts[key]:
            yield name, f"as of {duration(max(time.time() - facts[key], 0))} ago"
    if facts["commands_running"]:
        yield "no engine", f"still running: {listed(facts['commands_running'])}"
    if facts["problem"]:
        yield "problem", facts["problem"]
    moved = "" if facts["reachable"] else " --target OTHER"
    steps = {
        "running": f"saage remote logs --live {run}",
        "preparing": f"saage remote logs --live {run}",
        "completed": f"saage remote fetch {run}",
        "not started": "hand the flow off again",
        "unknown": f"if the box is gone for good: saage remote resume {run}{moved}",
        **({} if moved else {"waiting": f"saage approve {run}"}),
    }
    yield "next", steps.get(state, f"saage remote resume {run}{moved}")


@remote.command()
@click.argument("run_id", metavar="[RUN]", required=False)
@click.argument("step", required=False)
@click.option("-f", "--live", is_flag=True, help="Go on until the run stops. Ctrl-C leaves it be.")
def logs(run_id: str | None, step: str | None, live: bool) -> None:
    """Print what RUN did. By default, the latest that was handed off.

    \b
    Example:
      saage remote logs 3fa9 --live
    """
    from saage.views.log import LogText

    run = HandedRun.find(run_id)
    text, is_terminal = LogText(), sys.stdout.isatty()
    with until_pipe_closes():
        try:
            for line in text.lines(watching.log_entries(run, step, live, say)):
                sys.stdout.write(coloured(line.text, line.tone) if is_terminal else line.text)
                sys.stdout.flush()
        finally:
            sys.stdout.write(text.end())


@remote.command()
@_json
def ps(as_json: bool) -> None:
    """List what the targets really hold, with orphans and machines that bill for nothing.

    \b
    Example:
      saage remote ps
    """
    from saage.remote.tidying import sightings

    found = list(sightings(say))
    if as_json:
        print_json([sighting._asdict() for sighting in found])
    elif found:
        click.echo(table([("TARGET", "RUN", "STATUS", "NOTE"), *(row[:4] for row in found)]))
    else:
        say("There are no targets yet; add one with `saage remote add-target`.")


@remote.command()
@click.argument("run_id", metavar="RUN")
@click.option("--target", metavar="NAME", help="For an orphan that `ps` shows: where it is.")
def kill(run_id: str, target: str | None) -> None:
    """Stop RUN and all its commands. The box stays as it is.

    \b
    Example:
      saage remote kill 3fa9
    """
    from saage.remote import steering, tidying

    is_ours = any((r.id, r.handoff.target) == (run_id, target) for r in HandedRun.all())
    if target is None or is_ours:
        run = HandedRun.find(run_id)
        standing, target = steering.cancel(run, say), run.handoff.target
    else:
        standing = tidying.stop_orphan(find_target(target), run_id, say)
    has_ended = standing.status in ("completed", "failed")
    say(f"run {standing.run_id} {'had already' if has_ended else 'is'} {standing.status}")
    if (box := all_targets().get(target)) and box.instance:
        say(f"{target} still bills ${box.hourly_usd:.2f} an hour: saage remote terminate {target}")


@remote.command()
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--dest", metavar="DIR", help="Where to put them; by default results/<run id>.")
def fetch(run_id: str | None, dest: str | None) -> None:
    """Bring RUN's artifacts, changed files, ledger and commits here.

    \b
    Example:
      saage remote fetch 3fa9
    """
    from saage.remote import fetching

    run = HandedRun.find(run_id)
    got = fetching.fetch(run, dest, say)
    for names, what in (
        (got.artifacts, counted(len(got.artifacts), "artifact")),
        (got.changed, f"{counted(len(got.changed), 'other changed file')}, in changed/"),
        (got.refs, f"commits, in {run.handoff.repository}"),
        (["commits.bundle"] * (got.has_bundle and not got.refs), "commits"),
        (got.left_out, "left on the box, as ignored and large or as a venv"),
        (got.spared, "warning: not written, since your own files have their names"),
    ):
        if names:
            say(f"{what}: {listed(tuple(names), 5)}")
    info = read_info(run.folder)
    say(f"run {run.id}: {info.status if info else 'not started'}")
    click.echo(got.dest)
    box = all_targets().get(run.handoff.target)
    is_due = info and info.status in ("completed", "failed") and run.job.ends_instance
    if is_due and box and box.instance == run.job.ends_instance:
        remote_targets.end(box.name, force=False)


@remote.command()
@click.argument("run_id", metavar="RUN")
@click.option("--target", metavar="NAME", help="Go on there, from the last checkpoint.")
@click.option("--force", is_flag=True, help="Go on though the flow has changed on the box.")
@click.option("--from", "from_step", metavar="STEP", help="Redo this step and all after it.")
@_env
@_setup
@_gpu
@_terminate
@model_options
def resume(run_id: str, script: str | None, **options: Any) -> None:
    """Continue RUN on its box, or with --target on another one.

    \b
    Example:
      saage remote resume 3fa9 --target spare
    """
    from saage.remote import steering

    if script is not None:
        raise UsageError("--script: a remote run keeps the script that it was handed off with")
    run = HandedRun.find(run_id)
    steering.resume(run, say, **options)
    _say_going(run)


def go_on(run_id: str, as_json: bool, is_answer: bool, **options: Any) -> None:
    """`saage resume`, `approve` and `reject`, given a remote run. They return once it has begun."""
    from saage.remote import steering

    run = HandedRun.find(run_id)
    if is_answer:
        steering.answer(run, options, say)
        _say_going(run)
    else:
        click.get_current_context().invoke(resume, run_id=run_id, **options)
    if as_json:
        watching.refresh(run := HandedRun.find(run_id), say, with_logs=True)
        print_json(RunResult.of(History.read(run.folder), live=run.folder.is_live()).as_json())


def bring_up_to_date(run_id: str) -> None:
    """For `saage report`."""
    outcome = watching.refresh(HandedRun.find(run_id), say, with_logs=True)
    if isinstance(outcome, Unreachable):
        say(f"warning: this is the run as it was last seen or mirrored: {outcome}")
