"""The tree of a flow's steps: as written (`outline`), as run (`StepTree`), and in progress now.

`saage graph`, the live area, summaries, reports and the server's pages all read it.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct, to_builtins

from saage.runs import effect_kinds, paths
from saage.runs.history import History, StepState
from saage.runs.messages import Usage
from saage.runs.narration import loop_outcome
from saage.runs.records import (
    Effect,
    Intent,
    Progress,
    Record,
    Retired,
    RunStatus,
    StepFinished,
    StepStarted,
    StepStatus,
)
from saage.spec.field_types import SHOWN
from saage.spec.flow import Flow
from saage.spec.steps import Agent, Step, SubFlow

Status = StepStatus | Literal["running", "waiting", "unfinished"]

_PASS = re.compile(r"\[(\d+)\]")
# These get no progress bar: their total is a limit, not an amount of work.
_UNCOUNTED = frozenset({"retry_loop", "polling_loop"})


class _Judged(Struct):
    path: str = ""
    crashed: bool = False


_JUDGED = effect_kinds.Kind(effect_kinds.EXPERIMENT.tag, _Judged)  # reads no diff


class FlowStep(NamedTuple):
    """A step as it is written."""

    step: Step
    key: str  # unique across sub-flows, which an id is not
    details: dict[str, Any]  # the options that are worth showing
    parts: Outline


Outline = dict[str, list[FlowStep]]  # by the key that they are written under, such as `body`


def outline(flow: Flow) -> Outline:
    """A sub-flow's steps appear at its first use only, or shared ones would multiply."""
    numbers = count(1)
    seen: set[Path | None] = set()

    def of_flow(flow: Flow) -> Outline:
        seen.add(flow.path)
        return of_parts({"workflow": flow.spec.workflow, "finally": flow.spec.cleanup}, flow)

    def of_parts(parts: Mapping[str, tuple[Step, ...]], flow: Flow) -> Outline:
        return {part: [of_step(s, flow) for s in steps] for part, steps in parts.items() if steps}

    def of_step(step: Step, flow: Flow) -> FlowStep:
        key, details = f"n{next(numbers)}", _details(step)
        parts = of_parts(step.parts(), flow)
        if isinstance(step, SubFlow):
            inner = flow.subflows[step.flow]
            if inner.path in seen:
                details["drawn_above"] = True
            else:
                parts = of_flow(inner) | parts
        return FlowStep(step, key, details, parts)

    return of_flow(flow)


def _details(step: Step) -> dict[str, Any]:
    details = dict(step.marked(SHOWN)) | {
        "needs": step.needs or None,
        "when": step.when,
        "worktree": True if step.worktree else None,
        "on_failure": step.on_failure,
    }
    if isinstance(step, Agent):
        details["uses"] = to_builtins(step.uses)
    return {name: value for name, value in details.items() if value is not None}


@dataclass(slots=True, eq=False)
class StepRun:
    """One run of one step. The flow itself, an item, a round and a candidate have no id."""

    state: StepState
    name: str  # its id after those of the steps around it; the same for all runs of a step
    number: int | None  # of the pass of its parent that it is in: 3 for `loop[3]/train`
    inside: list[StepRun] = field(default_factory=list)  # as they started, retired ones too
    # Those of `inside` that are not retired, by `number`.
    by_pass: dict[int | None, list[StepRun]] = field(default_factory=dict)
    is_stage: bool = False  # a climb's round or candidate, or a later stage such as `confirm`
    has_crashed: bool = False  # as the record of its experiment says

    @property
    def path(self) -> str:
        return self.state.started.path


class StepTotal(Struct):
    """All the runs of one step of the flow. Time and usage include the steps inside it."""

    name: str  # its id, after those of the steps around it
    id: str
    type: str
    depth: int
    runs: dict[str, int]  # by status, or as `retired`
    seconds: float = 0.0
    usage: Usage = Usage()
    outcome: str = ""  # of a loop's latest run

    @property
    def tally(self) -> str:
        return ", ".join(f"{number:,} {status}" for status, number in self.runs.items())


class StepTree:
    """Every run of every step. It grows with its history, at a constant cost for each step."""

    def __init__(self, history: History, status: RunStatus = "running") -> None:
        self._history = history
        self.runs: list[StepRun] = []  # as they started, retired ones too
        self.latest: dict[str, StepRun] = {}  # by path
        for path in history.steps:
            self._add(path)
        for run in self.runs:
            if run.state.started.type == "hill_climb":
                for _, effect in run.state.effects.values():
                    self.apply(effect)
        self.set_status(status, history.clock)

    def apply(self, record: Record) -> None:
        """The history has `record` folded in already. Call `set_status` after the last one."""
        if isinstance(record, StepStarted):
            self._add(record.path)
        elif isinstance(record, Effect) and record.kind == _JUDGED:
            if (judged := _JUDGED.read(record)).crashed and judged.path in self.latest:
                self.latest[judged.path].has_crashed = True
        elif isinstance(record, Retired) and record.steps:
            self._drop_retired()

    def set_status(self, status: RunStatus, now: float) -> None:
        """The run's status decides that of unfinished steps. `now` is on the run's clock."""
        self._is_live, self._now = status == "running", now
        gates = _open_gates(self._history)
        self._waiting = gates if status in ("running", "waiting", "interrupted") else set()
        if status == "waiting":
            self._waiting |= {outer for gate in gates for outer in paths.enclosing(gate)}

    def is_retired(self, run: StepRun) -> bool:
        """Whether a resume has discarded this run of the step."""
        return self._history.steps.get(run.path) is not run.state

    def status(self, run: StepRun) -> Status:
        if run.state.finished is not None:
            return "failed" if _went_wrong(run) else run.state.finished.status
        if not self._may_go_on(run):
            return "unfinished"
        if run.path in self._waiting:
            return "waiting"
        return "running" if self._is_live else "unfinished"

    def seconds(self, run: StepRun) -> float | None:
        """None for a step that was given up, since no record says when that was."""
        if run.state.finished is not None:
            return run.state.finished.seconds
        if not self._may_go_on(run):
            return None
        return round(self._history.time_used(run.path, run.state.started.clock, self._now), 3)

    def totals(self) -> list[StepTotal]:
        """In the flow's order: each step comes before those inside it."""
        totals: dict[str, StepTotal] = {}
        order: dict[str, tuple[int, ...]] = {paths.ROOT: ()}
        for run in (run for run in self.runs if run.state.started.id):
            if run.name not in totals:
                started, outer = run.state.started, order[run.name.rpartition("/")[0]]
                order[run.name] = (*outer, len(order))
                totals[run.name] = StepTotal(run.name, started.id, started.type, len(outer), {})
            self._count(run, totals[run.name])
        return sorted(totals.values(), key=lambda total: order[total.name])

    def _count(self, run: StepRun, total: StepTotal) -> None:
        state, status = run.state, "retired" if self.is_retired(run) else self.status(run)
        total.runs[status] = total.runs.get(status, 0) + 1
        total.seconds = round(total.seconds + (self.seconds(run) or 0.0), 3)
        if state.usage is not None:
            total.usage += state.usage
        if status != "retired":
            total.outcome = loop_outcome(state.finished.metrics) if state.finished else ""

    def _add(self, path: str) -> None:
        state = self._history.steps[path]
        run = StepRun(state, paths.ROOT, None)
        if path:
            parent, id_ = self.latest[self._history.parent(path)], state.started.id
            run.name = paths.join(parent.name, id_) if id_ else parent.name
            run.number = pass_number(path, parent.path)
            run.is_stage = not id_ and (
                parent.is_stage or parent.state.started.type == "hill_climb"
            )
            parent.inside.append(run)
            parent.by_pass.setdefault(run.number, []).append(run)
        self.latest[path] = run
        self.runs.append(run)

    def _drop_retired(self) -> None:
        for run in self.latest.values():
            run.by_pass.clear()
            for inner in run.inside:
                if not self.is_retired(inner):
                    run.by_pass.setdefault(inner.number, []).append(inner)

    def _may_go_on(self, run: StepRun) -> bool:
        outers = map(self._history.steps.get, paths.enclosing(run.path))
        if self.is_retired(run) or any(outer and outer.finished for outer in outers):
            return False
        around = map(self.latest.get, paths.enclosing(run.path))
        return not any(outer and _is_cut_short(run, outer) for outer in around)


def _went_wrong(run: StepRun) -> bool:
    """To the ledger a climb's stage is `ok` even if its steps failed, since the climb continues."""
    last = run.by_pass.get(None, [run])[-1].state.finished
    return run.has_crashed or bool(run.is_stage and last and last.stops)


def _is_cut_short(run: StepRun, outer: StepRun) -> bool:
    """Whether it is in an experiment of `outer`, which has since moved on to its holdout."""
    if outer.state.started.type != "hill_climb" or pass_number(run.path, outer.path) is None:
        return False
    since = max(run.state.line, outer.state.reopened_on)
    return any(holdout.state.line > since for holdout in outer.by_pass.get(None, ()))


def pass_number(path: str, loop: str) -> int | None:
    """Which iteration or item of the step at `loop` holds `path`, if any does."""
    found = _PASS.match(path, len(loop)) if path.startswith(loop) else None
    return int(found[1]) if found and len(found[1]) < 10 else None


class OpenStep(NamedTuple):
    type: str
    since: float  # on the run's clock
    waiting: bool = False


class Count(NamedTuple):
    done: int
    total: int
    ends_at: float | None  # a guess, on the run's clock


class Activity:
    """The part of the tree that is in progress, for the live area.

    It follows the engine's records in constant time each, and keeps no finished step. Values are
    replaced whole, so that the thread that paints may copy them.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        self.steps: dict[str, OpenStep] = {}  # by path
        self.counts: dict[str, Count] = {}
        self._rebuild()

    def apply(self, record: Record) -> None:
        """The history has `record` folded in already."""
        match record:
            case StepStarted():
                self._end_experiments(record.path)
                self.steps[record.path] = OpenStep(record.type, record.clock)
            case StepFinished():
                self._finish(record)
            case Progress():
                self._count(record, done=0)
            case Intent(kind=effect_kinds.QUESTION) | Effect(kind=effect_kinds.ANSWER) if (
                record.step in self.steps
            ):
                waiting = isinstance(record, Intent)
                self.steps[record.step] = self.steps[record.step]._replace(waiting=waiting)
            case Retired():
                self._rebuild()

    def innermost(self) -> dict[str, OpenStep]:
        """The open steps that have no open step inside them, oldest first."""
        steps = self.steps.copy()
        outer = {outer for path in steps for outer in paths.enclosing(path)}
        return {path: step for path, step in steps.items() if path and path not in outer}

    def _end_experiments(self, started: str) -> None:
        """When a climb's holdout starts, drop its unfinished experiments."""
        outer = started.rpartition("/")[0]
        if outer in self.steps and self.steps[outer].type == "hill_climb":
            self._drop(f"{outer}[")

    def _drop(self, *prefixes: str) -> None:
        """Steps that were cut short get no ending."""
        self.steps = {p: step for p, step in self.steps.items() if not p.startswith(prefixes)}
        self.counts = {p: count for p, count in self.counts.items() if p in self.steps}

    def _finish(self, record: StepFinished) -> None:
        history, path = self._history, record.path
        step = self.steps.pop(path, None)
        self.counts.pop(path, None)
        is_timed_out = record.failure and record.failure.kind == "timeout"
        if is_timed_out or (step and step.type == "hill_climb"):
            self._drop(f"{path}/" if path else "", f"{path}[")
        if step and step.type == "item" and (parent := history.parent(path)) in self.counts:
            progress = history.steps[parent].progress
            if progress is not None:
                self._count(progress, self.counts[parent].done + 1)

    def _count(self, progress: Progress, done: int) -> None:
        history, total = self._history, progress.total
        started = history.steps[progress.path].started
        if not total or started.type in _UNCOUNTED:
            return
        if progress.iteration is not None:
            done = progress.iteration - 1
        elif not done and progress.path in self.counts:  # recorded again after --force
            done = self.counts[progress.path].done
        at = progress.clock if progress.iteration else history.clock
        used = history.time_used(progress.path, started.clock, at)
        ends_at = at + used / done * (total - done) if done else None
        self.counts[progress.path] = Count(done, total, ends_at)

    def _rebuild(self) -> None:
        """Not through a `StepTree`, which would make a node for every finished step."""
        history, now, gates = self._history, self._history.clock, _open_gates(self._history)
        steps: dict[str, OpenStep] = {}
        items: Counter[str] = Counter()
        for path, state in history.steps.items():
            if state.finished is None:
                if not path or history.parent(path) in steps:
                    since = now - history.time_used(path, state.started.clock, now)
                    steps[path] = OpenStep(state.started.type, since, path in gates)
            elif state.started.type == "item":
                items[history.parent(path)] += 1
        self.steps, self.counts = steps, {}
        for path in steps:
            self._end_experiments(path)
        for path in self.steps:
            if (progress := history.steps[path].progress) is not None:
                self._count(progress, items[path])


def _open_gates(history: History) -> set[str]:
    return {
        intent.step for intent in history.intents.values() if intent.kind == effect_kinds.QUESTION
    }
