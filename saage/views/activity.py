"""What a run is doing now, and how far its loops and fan-outs have come."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from saage.runs import paths
from saage.runs.history import GATE, History
from saage.runs.records import Effect, Intent, Progress, Record, Retired, StepFinished, StepStarted

# Their total is an allowance, which they hope not to use up.
_UNCOUNTED = frozenset({"retry_loop", "polling_loop"})


class Task(NamedTuple):
    type: str
    since: float  # on the run's clock
    waiting: bool = False


class Count(NamedTuple):
    done: int
    total: int
    ends_at: float | None  # a guess, on the run's clock


class Activity:
    """Each record costs constant time. Entries are replaced whole, so a thread may copy them."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.tasks: dict[str, Task] = {}  # the steps that are under way, by path
        self.counts: dict[str, Count] = {}
        self._rebuild()

    def apply(self, record: Record) -> None:
        """The history has `record` folded in already."""
        match record:
            case StepStarted():
                self.tasks[record.path] = Task(record.type, record.clock)
            case StepFinished():
                self._finish(record)
            case Progress():
                self._count(record, done=0)
            case Intent() | Effect() if record.kind == GATE and record.step in self.tasks:
                waiting = isinstance(record, Intent)
                self.tasks[record.step] = self.tasks[record.step]._replace(waiting=waiting)
            case Retired():
                self._rebuild()

    def innermost(self) -> dict[str, Task]:
        """The steps that are at work themselves, oldest first."""
        tasks = self.tasks.copy()
        outer = {outer for path in tasks for outer in paths.enclosing(path)}
        return {path: task for path, task in tasks.items() if path and path not in outer}

    def _finish(self, record: StepFinished) -> None:
        history, path = self._history, record.path
        task = self.tasks.pop(path, None)
        self.counts.pop(path, None)
        if record.failure and record.failure.kind == "timeout":  # what was inside it never ends
            self.tasks = {p: t for p, t in self.tasks.items() if not paths.within(p, path)}
            self.counts = {p: c for p, c in self.counts.items() if p in self.tasks}
        if task and task.type == "item" and (parent := history.parent(path)) in self.counts:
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
        elif not done and progress.path in self.counts:  # said again after --force
            done = self.counts[progress.path].done
        at = progress.clock if progress.iteration else history.clock
        used = history.time_used(progress.path, started.clock, at)
        ends_at = at + used / done * (total - done) if done else None
        self.counts[progress.path] = Count(done, total, ends_at)

    def _rebuild(self) -> None:
        history, now = self._history, self._history.clock
        gates = {intent.step for intent in history.intents.values() if intent.kind == GATE}
        tasks: dict[str, Task] = {}
        items: Counter[str] = Counter()
        for path, state in history.steps.items():
            if state.finished is None:
                if not path or history.parent(path) in tasks:
                    since = now - history.time_used(path, state.started.clock, now)
                    tasks[path] = Task(state.started.type, since, path in gates)
            elif state.started.type == "item":
                items[history.parent(path)] += 1
        self.tasks, self.counts = tasks, {}
        for path in tasks:
            if (progress := history.steps[path].progress) is not None:
                self._count(progress, items[path])
