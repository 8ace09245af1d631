"""The lines that end a run: what it did, what it cost, and what to do next."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from saage.errors import UsageError
from saage.runs import paths
from saage.runs.folder import RunFolder, runs_root
from saage.runs.history import History
from saage.runs.narration import RUN_TONES, Line, label, spending
from saage.runs.records import Failure
from saage.runs.result import OpenMessage, OpenQuestion, RunResult, status_of
from saage.spec import catalog
from saage.values import counted, duration, head_and_tail, listed
from saage.views.chart import text_chart
from saage.views.climb import Climb, climbs, stop_lines
from saage.views.transcript import excerpted, pretty
from saage.views.tree import StepTree

_MOST_ROWS = 40
_MOST_LISTED = 10
_MOST_CHARTS = 3
_STATUSES = {"running": "is running in another process", "waiting": "is waiting"}
_HINTS = {
    "timeout": "Resuming resets its time limit.",
    "exhausted": "Resuming resets its attempts.",
    "max_steps": "Resuming resets its limit on model calls.",
    "gave_up": "To send it a message first: saage say RUN TEXT",
    "rejected": "Resuming asks again.",
}


def summary(result: RunResult, history: History | None, *, brief: bool) -> Iterator[Line]:
    """`history` is None if this process did not drive the run."""
    folder = RunFolder(runs_root() / result.run_id)
    found = climbs(history, folder, result.status) if history else []
    if history is not None and not brief:
        yield Line("plain", "")
        yield from _steps(result, history)
        yield from _climbs(result, found)
        if history.ended and history.ended.files:
            more = ", and maybe others" if history.ended.more_files else ""
            yield Line("plain", f"files written: {listed(history.ended.files)}{more}")
        yield from _changes(result.run_id, history)
        if history.opened.models:
            yield Line("plain", f"usage: {spending(result.usage)}")
        if (fork := history.created.fork) and fork.usage.tokens:
            yield Line("faint", f"  not paid again: {spending(fork.usage)}")
        for name, value in result.as_json()["outputs"].items():
            shown = head_and_tail(pretty(excerpted(value), indent=None), 1000)
            yield Line("plain", f"output {name}: {shown.rstrip()}")
    for failure in result.tolerated[:_MOST_LISTED]:
        why = failure.message.partition("\n")[0]
        yield Line("warning", f"tolerated: {failure.step} failed as {failure.kind}: {why}")
    yield from _rest(len(result.tolerated) - _MOST_LISTED, "tolerated failure", result)
    if result.status != "completed" or result.tolerated or not brief:
        yield _status(result, history)
    yield from _next_steps(result, history, brief)
    yield from (Line("plain", line) for line in stop_lines(found))


def stopped_climbs(folder: RunFolder) -> Iterator[str]:
    """Where to find the best result of each stopped climb, for a run in another process."""
    with suppress(UsageError):  # a remote run can stop before it has a ledger
        history = History.read(folder)
        yield from stop_lines(climbs(history, folder, status_of(history, live=folder.is_live())))


def _changes(run: str, history: History) -> Iterator[Line]:
    ended, settings = history.ended, history.opened.settings
    if ended and ended.deleted:
        yield Line("plain", f"files deleted: {listed(ended.deleted)}")
    if settings.origin:
        yield Line("plain", f"its files are in a worktree: {settings.workspace}")
    if ended and ended.deleted is not None and (ended.files or ended.deleted):
        then = "Merge them: saage apply" if settings.origin else "Undo them: saage undo"
        yield Line("faint", f"  See the changes: saage diff {run}    {then} {run}")
    if fork := history.created.fork:
        yield Line("faint", f"  Compare with the original: saage compare {fork.runs[0]} {run}")


def _status(result: RunResult, history: History | None) -> Line:
    took = ""
    if history is not None:
        used = history.time_used(paths.ROOT, history.created.own_from, history.clock)
        took = f" after {duration(used)}"
    count = len(result.tolerated)
    despite = f", with {counted(count, 'tolerated failure')}" if count else ""
    status = _STATUSES.get(result.status, result.status)
    tone = RUN_TONES.get(label(result.status, count), "warning")
    return Line(tone, f"run {result.run_id} {status}{took}{despite}")


def _rest(number: int, noun: str, result: RunResult) -> Iterator[Line]:
    if number > 0:
        more = counted(number, f"more {noun}")
        yield Line("plain", f"  and {more}; see them all with: saage report {result.run_id}")


def _steps(result: RunResult, history: History) -> Iterator[Line]:
    totals = StepTree(history, result.status).totals()
    names = ["  " * total.depth + total.id for total in totals[:_MOST_ROWS]]
    width = max(map(len, names), default=0)
    for name, total in zip(names, totals, strict=False):
        is_timed = total.type != "gate" and total.runs.keys() != {"skipped"}
        facts = (
            total.tally,
            duration(total.seconds) if is_timed else "",
            total.outcome,
            spending(total.usage) if total.usage.tokens else "",
        )
        yield Line("plain", f"  {name:<{width}}  {'; '.join(filter(None, facts))}")
    yield from _rest(len(totals) - _MOST_ROWS, "step", result)


def _climbs(result: RunResult, found: list[Climb]) -> Iterator[Line]:
    for climb in found[:_MOST_CHARTS]:
        yield Line("plain", f"{climb.path}: {climb.headline}")
        yield from (Line("plain", f"  {row}") for row in text_chart(climb, rows=6))
        for title, fact in climb.facts.items():
            yield Line("warning" if title == "doubt" else "plain", f"  {title}: {fact}")
    yield from _rest(len(found) - _MOST_CHARTS, "climb", result)
    if found and result.status == "completed":
        yield Line("faint", f"  For N more rounds: saage resume {result.run_id} --more N")


def _next_steps(result: RunResult, history: History | None, brief: bool) -> Iterator[Line]:
    run = result.run_id
    if result.error is not None:
        yield from _failure(result.error, run, history)
    elif result.status == "waiting":
        for gate in result.gates[:_MOST_LISTED]:
            if isinstance(gate, OpenMessage):
                yield Line("plain", f"Reply: {gate.command}    End the chat: saage finish {run}")
                continue
            named = f" {shlex.quote(gate.path)}" if len(result.gates) > 1 else ""
            prompt = (head_and_tail(gate.prompt, 2000) if brief or named else gate.prompt).rstrip()
            gap = "\n" if "\n" in prompt else " "
            if isinstance(gate, OpenQuestion):
                yield Line("plain", f"{gate.step} asks:{gap}{prompt}")
                yield Line("plain", f"  {gate.command}")
                continue
            yield Line("plain", f"{gate.path} asks:{gap}{prompt}")
            if prompt != gate.prompt.rstrip():
                yield Line(
                    "plain", f"Read all of it with: saage logs {run} {shlex.quote(gate.path)}"
                )
            yield Line("plain", f"  saage approve {run}{named}")
            yield Line("plain", f"  saage reject {run}{named} --note WHY")
        yield from _rest(len(result.gates) - _MOST_LISTED, "gate", result)
    elif result.status in ("interrupted", "cancelled"):
        yield Line("plain", f"Continue it with: saage resume {run}")


def _failure(error: Failure, run: str, history: History | None) -> Iterator[Line]:
    reason, *details = error.message.splitlines() or [""]
    if error.kind in ("budget", "provider", "storage", "internal"):
        place = f" at {error.step}" if error.step else ""
        yield Line("bad", f"stopped{place} ({error.kind}): {error.message}")
        yield Line("plain", f"Nothing is lost. Once that is fixed: saage resume {run}")
        return
    yield Line(
        "bad", f"{f'step {error.step}' if error.step else 'it'} failed ({error.kind}): {reason}"
    )
    yield from (Line("faint", f"    | {line[:300]}") for line in details)
    if error.step:
        yield Line("plain", f"See its output with: saage logs {run} {shlex.quote(error.step)}")
    hint = _HINTS.get(error.kind, "Finished steps are not repeated.").replace("RUN", run)
    yield Line("plain", f"Fix the cause, then: saage resume {run}    ({hint})")
    is_editable = history and catalog.origin(Path(history.created.flow_dir)) != "built-in"
    if error.step and is_editable:
        yield Line(
            "plain", "In the flow, `on_failure: continue` lets the run continue after a failure."
        )
