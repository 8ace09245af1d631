"""The `saage remote` commands that only look: status, logs and ps."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from typing import Any, TextIO

import click
import msgspec

from saage.cli.output import coloured, print_json, say, table, until_pipe_closes
from saage.remote import status as watching
from saage.remote.connection import Unreachable
from saage.remote.protocol import Shutdown, Standing
from saage.remote.remote_run import RemoteRun
from saage.remote.shutdown import outlook
from saage.runs.history import History
from saage.runs.messages import Usage
from saage.runs.narration import cost, duration, label, listed, spending
from saage.runs.result import RunResult
from saage.runs.run_info import read_info

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


@click.command()
@click.argument("run_id", metavar="[RUN]", required=False)
@json_option
def status(run_id: str | None, as_json: bool) -> None:
    """Show how RUN stands. By default, the latest that was handed off.

    \b
    Example:
      saage remote status 3fa9
    """
    run = RemoteRun.find(run_id)
    facts = _facts(run, watching.refresh(run, say))
    if as_json:
        print_json(facts)
    else:
        click.echo(table(list(_rows(facts))))


def _facts(run: RemoteRun, standing: Standing | Unreachable) -> dict[str, Any]:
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
        "shutdown": msgspec.to_builtins(seen and seen.shutdown),
    }
    if info and info.status != "damaged":
        history = History.read(run.folder)
        result = RunResult.of(history).as_json()
        facts |= {key: result[key] for key in ("usage", "tolerated", "error", "gates")}
        # The ledger's clock stands still during a long command.
        clock = history.clock + (max(time.time() - history.at, 0) if status == "running" else 0)
        facts |= {"seconds": round(clock, 3), "rent_usd": round(history.rent(clock), 4)}
    return facts


def _rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    run, state = facts["run_id"], facts["status"]
    yield "run", f"{run} ({facts['flow']})" if facts["flow"] else run
    yield "target", facts["target"] + ("" if facts["reachable"] else ", out of reach")
    shown = label(state, len(facts.get("tolerated", ())))
    yield "status", shown + (f" at {facts['position']}" if facts["position"] else "")
    if "usage" in facts:
        yield "time", duration(facts["seconds"])
        if (usage := Usage(**facts["usage"])).tokens:
            yield "usage", spending(usage)
        if facts["rent_usd"]:
            yield "rent", cost(facts["rent_usd"])
        if error := facts["error"]:
            yield "error", f"{error['kind']}: {error['message']}".splitlines()[0]
        for gate in facts["gates"] if state != "cancelled" else ():
            yield "gate", f"{gate['path']} asks: {gate['prompt'].strip()[:500]}"
    for name, key in (("checkpoint", "checkpoint_at"), ("in storage", "mirrored_at")):
        if facts[key]:
            yield name, f"as of {duration(max(time.time() - facts[key], 0))} ago"
    if facts["commands_running"]:
        yield "no engine", f"still running: {listed(facts['commands_running'])}"
    if facts["shutdown"]:
        shutdown = Shutdown(**facts["shutdown"])
        yield "box", shutdown.problem or outlook(shutdown, run)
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


@click.command()
@click.argument("run_id", metavar="[RUN]", required=False)
@click.argument("step", required=False)
@click.option("-f", "--live", is_flag=True, help="Go on until the run stops. Ctrl-C leaves it be.")
def logs(run_id: str | None, step: str | None, live: bool) -> None:
    """Print what RUN did. By default, the latest that was handed off.

    \b
    Example:
      saage remote logs 3fa9 --live
    """
    with until_pipe_closes():
        print_log(RemoteRun.find(run_id), step, live, sys.stdout)


def print_log(run: RemoteRun, step: str | None, live: bool, out: TextIO, after: Any = None) -> None:
    from saage.remote.logs import log_entries
    from saage.views.log import LogText

    text, is_terminal = LogText(), out.isatty()
    try:
        for line in text.lines(log_entries(run, step, live, say, after)):
            out.write(coloured(line.text, line.tone) if is_terminal else line.text)
            out.flush()
    finally:
        out.write(text.end())


@click.command()
@json_option
def ps(as_json: bool) -> None:
    """List what the targets really hold, with orphans and machines that bill for nothing.

    \b
    Example:
      saage remote ps
    """
    from saage.remote.cleanup import sightings

    found = list(sightings(say))
    if as_json:
        print_json([sighting._asdict() for sighting in found])
    elif found:
        click.echo(table([("TARGET", "RUN", "STATUS", "NOTE"), *(row[:4] for row in found)]))
    else:
        say("There are no targets yet; add one with `saage remote add-target`.")


COMMANDS = (status, logs, ps)
