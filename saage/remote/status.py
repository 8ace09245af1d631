"""A remote run's status, as JSON and as the rows of a table."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import msgspec

from saage.remote.auto_terminate import describe_shutdown
from saage.remote.protocol import RunState, Shutdown, Unreachable
from saage.remote.remote_run import RemoteRun
from saage.runs.history import History
from saage.runs.messages import Usage
from saage.runs.narration import label, spending
from saage.runs.result import RunResult, status_of
from saage.runs.run_list import read_info
from saage.values import cost, duration, listed
from saage.views.climb import climbs, stop_lines


def status_facts(run: RemoteRun, state: RunState | Unreachable) -> dict[str, Any]:
    """From the box, or from the copy of the ledger here if the box is out of reach."""
    seen = state if isinstance(state, RunState) else None
    info = seen.info if seen else read_info(run.folder)
    status = seen.status if seen else info.status if info else "unknown"
    facts: dict[str, Any] = {
        "run_id": run.id,
        "status": "unknown" if not seen and status == "running" else status,
        "target": run.handoff.target,
        "reachable": seen is not None,
        "problem": (seen.problem if seen else str(state)) or None,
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
        # The ledger's clock does not advance during a long command.
        clock = history.clock + (max(time.time() - history.at, 0) if status == "running" else 0)
        facts |= {"seconds": round(clock, 3), "rent_usd": round(history.rent(clock), 4)}
        found = climbs(history, run.folder, status_of(history, live=status == "running"))
        facts["stopped_climbs"] = [line.strip() for line in stop_lines(found)]
    return facts


def status_rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    run, state = facts["run_id"], facts["status"]
    yield "run", f"{run} ({facts['flow']})" if facts["flow"] else run
    yield "target", facts["target"] + ("" if facts["reachable"] else ", unreachable")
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
        for number, line in enumerate(facts["stopped_climbs"]):
            yield "" if number else "climb", line
    for name, key in (("checkpoint", "checkpoint_at"), ("in storage", "mirrored_at")):
        if facts[key]:
            yield name, f"as of {duration(max(time.time() - facts[key], 0))} ago"
    if facts["commands_running"]:
        yield "commands", f"still running: {listed(facts['commands_running'])}"
    if facts["shutdown"]:
        shutdown = Shutdown(**facts["shutdown"])
        yield "machine", shutdown.problem or describe_shutdown(shutdown, run)
    if facts["problem"]:
        yield "problem", facts["problem"]
    moved = "" if facts["reachable"] else " --target OTHER"
    answer = (facts.get("gates") or [{}])[0].get("command", f"saage approve {run}")
    steps = {
        "running": f"saage remote logs --live {run}",
        "preparing": f"saage remote logs --live {run}",
        "completed": f"saage remote fetch {run}",
        "not started": "hand the flow off again",
        "unknown": f"if the machine is gone for good: saage remote resume {run}{moved}",
        **({} if moved else {"waiting": answer}),
    }
    yield "next", steps.get(state, f"saage remote resume {run}{moved}")
