"""What the tools answer. All of it lands in a model's context, so all of it is bounded."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from itertools import islice
from typing import Any

from msgspec import to_builtins

from saage import api, values
from saage.runs.folder import RunFolder
from saage.runs.run_info import read_info
from saage.values import head_and_tail, plain
from saage.views.log import LogText, RunLog

Result = dict[str, Any]

LOG_CHARACTERS = 12_000
_MOST_FLOWS = 100
_CUTS = ((6000, 200), (2000, 50), (500, 20), (150, 10), (80, 5))  # characters of a text, entries
_NOT_THE_FLOWS_OWN = ("flow_dir", "venv", "python", "run", "step_metrics", "workspace")
_NEXT = {
    "running": "Call wait_for_job once, if your user wants to wait. Do not poll.",
    "failed": "Read `error`, and job_logs for its step. Once the cause is mended, resume_job.",
    "interrupted": "Its engine has stopped. resume_job goes on from the same place.",
    "waiting": "It was answered or stopped at a gate. resume_job goes on.",
}
_AT_A_GATE = (
    "A person must answer this gate. Show your user its prompt and its two commands, to run in "
    "their own terminal. Never run those yourself. Once they have answered, call wait_for_job."
)
_BUDGET = "The budget is spent. Only your user may raise it: saage resume {} --budget KEY=LIMIT"


def short(value: Any, room: int) -> Any:
    """`value` in about `room` characters of JSON, with a mark wherever something was cut."""
    for characters, entries in _CUTS:
        cut = _cut(value, characters, entries, depth=8)
        if len(text := json.dumps(cut, ensure_ascii=False)) <= room:
            return cut
    return head_and_tail(text, room)


def _cut(value: Any, characters: int, entries: int, depth: int) -> Any:
    if isinstance(value, str):
        return head_and_tail(value, characters)
    if not isinstance(value, (Mapping, list, tuple)) or not value:
        return plain(value)
    entries *= bool(depth)
    more = f"[... cut: {len(value) - entries:,} more ...]" if len(value) > entries else None
    if isinstance(value, Mapping):
        pairs = islice(values.entries(value), entries)
        kept = {str(key): _cut(item, characters, entries, depth - 1) for key, item in pairs}
        return kept | ({"...": more} if more else {})
    items = [_cut(item, characters, entries, depth - 1) for item in value[:entries]]
    return [*items, more] if more else items


def flows(found: list[api.FlowInfo]) -> Result:
    listed = [
        _filled(
            name=flow.name,
            description=head_and_tail(flow.description, 200),
            required=[knob.name for knob in flow.knobs if knob.required][:20],
            knobs=[knob.name for knob in flow.knobs if not knob.required][:20],
            error=head_and_tail(flow.errors[0], 200) if flow.errors else None,
        )
        for flow in found[:_MOST_FLOWS]
    ]
    return _filled(flows=listed, more=short([flow.name for flow in found[_MOST_FLOWS:]], 3000))


def validity(flow: api.FlowInfo) -> Result:
    knobs = [_filled(**to_builtins(knob)) for knob in flow.knobs]
    return _filled(
        valid=not flow.errors,
        path=flow.path,
        errors=short(flow.errors, 6000),
        warnings=short(flow.warnings, 2000),
        knobs=short(knobs, 6000),
    )


def job(run: api.RunResult) -> Result:
    usage, is_over = run.usage, run.status in ("completed", "failed", "cancelled")
    gates = [] if is_over else [_gate(run.run_id, g.path, g.prompt) for g in run.gates[:5]]
    stored = run.as_json()  # so that only the output that is shown is read
    shared, outputs = stored["shared"], stored["outputs"]
    store = {name: v for name, v in shared.items() if name not in _NOT_THE_FLOWS_OWN}
    results = store.pop("results", None)
    advice = _AT_A_GATE if gates else _NEXT.get(run.status)
    if run.error and run.error.kind == "budget":
        advice = _BUDGET.format(run.run_id)
    return _filled(
        job_id=run.run_id,
        status=run.status,
        position=None if run.status == "completed" else position(api.find_run(run.run_id)),
        error=run.error and short(run.error.as_json(), 3000),
        gates=gates,
        more_gates=len(run.gates[5:]) if gates and run.gates[5:] else None,
        outputs=short(outputs, 6000),
        store=short(store, 2000),
        # A flow that names its outputs has said what matters.
        results=None if outputs else short(results, 3000),
        tolerated=short([failure.as_json() for failure in run.tolerated], 1500),
        warnings=short(run.warnings, 1000),
        usage={"tokens": usage.tokens, "cost_usd": usage.cost_usd},
        workspace=short(shared.get("workspace"), 500),
        next=advice,
    )


def position(folder: RunFolder) -> str:
    info = read_info(folder)
    return info.position if info else ""


def _gate(run_id: str, path: str, prompt: str) -> Result:
    return {
        "gate": path,
        "prompt": head_and_tail(prompt, 3000),
        "approve": shlex.join(["saage", "approve", run_id, path]),
        "reject": shlex.join(["saage", "reject", run_id, path, "--note", "WHY"]),
    }


def log_end(folder: RunFolder, step: str | None, lines: int) -> Result:
    log, tail, size = RunLog(folder, step), "", 0
    for piece in LogText().lines(log.read()):
        tail, size = (tail + piece.text)[-LOG_CHARACTERS:], size + len(piece.text)
    log.require_step()
    tail = "".join(tail.splitlines(keepends=True)[-lines:])
    whole = shlex.join(["saage", "logs", folder.id, *filter(None, [step])])
    cut = f"{size - len(tail):,} earlier characters; `{whole}` prints all" * (size > len(tail))
    return {"job_id": folder.id, "log": tail} | _filled(cut=cut)


def _filled(**fields: Any) -> Result:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}
