"""The lines that end a run: what it did, what it cost, and what to do next."""

from __future__ import annotations

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator

from saage.runs import paths
from saage.runs.history import History, StepState
from saage.runs.narration import Line, Tone, counted, duration, listed, loop_outcome, spending
from saage.runs.records import Failure
from saage.runs.result import RunResult
from saage.values import head_and_tail, plain

_MOST_ROWS = 40
_TONES: dict[str, Tone] = {"completed": "good", "failed": "bad", "running": "plain"}
_HINTS = {
    "timeout": "A resume gives it a fresh allowance of time.",
    "exhausted": "A resume gives it a fresh allowance of attempts.",
    "max_steps": "Raise its max_steps, then resume with --force.",
    "rejected": "A resume asks again.",
}


def summary(result: RunResult, history: History | None, *, brief: bool) -> Iterator[Line]:
    """`history` is None if this process did not drive the run."""
    if history is not None and not brief:
        yield Line("plain", "")
        yield from _steps(history)
        if history.ended and history.ended.files:
            more = ", and maybe others" if history.ended.more_files else ""
            yield Line("plain", f"files written: {listed(history.ended.files)}{more}")
        if history.opened.models:
            yield Line("plain", f"usage: {spending(result.usage)}")
        for name, value in result.outputs.items():
            shown = (
                value if isinstance(value, str) else json.dumps(plain(value), ensure_ascii=False)
            )
            yield Line("plain", f"output {name}: {head_and_tail(shown, 1000).rstrip()}")
    for failure in result.tolerated[:_MOST_ROWS]:
        why = failure.message.partition("\n")[0]
        yield Line("warning", f"tolerated: {failure.step} failed as {failure.kind}: {why}")
    if result.status != "completed" or result.tolerated or not brief:
        took = (
            f" after {duration(history.time_used(paths.ROOT, 0, history.clock))}" if history else ""
        )
        count = len(result.tolerated)
        despite = f", with {counted(count, 'tolerated failure')}" if count else ""
        status = "is running in another process" if result.status == "running" else result.status
        yield Line(
            _TONES.get(result.status, "warning"), f"run {result.run_id} {status}{took}{despite}"
        )
    yield from _next_steps(result)


def _steps(history: History) -> Iterator[Line]:
    runs: defaultdict[str, list[StepState]] = defaultdict(list)
    for state in history.steps.values():
        if state.started.id:
            runs[state.started.id].append(state)
    shown = list(runs)[:_MOST_ROWS]
    width = max(map(len, shown), default=0)
    for step_id in shown:
        finished = [state.finished for state in runs[step_id] if state.finished]
        counts = Counter(s.finished.status if s.finished else "unfinished" for s in runs[step_id])
        usages = [state.usage for state in runs[step_id] if state.usage and state.usage.tokens]
        facts = (
            ", ".join(f"{number:,} {status}" for status, number in counts.items()),
            duration(sum(record.seconds for record in finished)) if finished else "",
            loop_outcome(finished[-1].metrics) if finished else "",
            spending(sum(usages[1:], usages[0])) if usages else "",
        )
        yield Line("plain", f"  {step_id:<{width}}  {'; '.join(filter(None, facts))}")
    if len(runs) > len(shown):
        yield Line("plain", f"  and {len(runs) - len(shown):,} more steps")


def _next_steps(result: RunResult) -> Iterator[Line]:
    run = result.run_id
    if result.error is not None:
        yield from _failure(result.error, run)
    elif result.status == "waiting":
        for gate in result.gates[:_MOST_ROWS]:
            named = f" {shlex.quote(gate.path)}" if len(result.gates) > 1 else ""
            yield Line("plain", f"{gate.path} asks: {head_and_tail(gate.prompt, 2000).rstrip()}")
            yield Line("plain", f"  saage approve {run}{named}")
            yield Line("plain", f"  saage reject {run}{named} --note WHY")
    elif result.status in ("interrupted", "cancelled"):
        yield Line("plain", f"Continue it with: saage resume {run}")


def _failure(error: Failure, run: str) -> Iterator[Line]:
    reason, *details = error.message.splitlines() or [""]
    if error.kind in ("budget", "provider", "storage"):
        place = f" at {error.step}" if error.step else ""
        yield Line("bad", f"halted{place} ({error.kind}): {error.message}")
        yield Line("plain", f"Nothing is lost. Once that is mended: saage resume {run}")
        return
    yield Line(
        "bad", f"{f'step {error.step}' if error.step else 'it'} failed ({error.kind}): {reason}"
    )
    yield from (Line("faint", f"    | {line[:300]}") for line in details)
    if error.step:
        yield Line("plain", f"See its output with: saage logs {run} {shlex.quote(error.step)}")
    hint = _HINTS.get(error.kind, "Finished steps are not repeated.")
    yield Line("plain", f"Mend the cause, then: saage resume {run}    ({hint})")
    if error.step:
        yield Line("plain", "To go on past such a failure, give the step `on_failure: continue`.")
