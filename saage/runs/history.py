"""A run's state, built from its ledger's records. Resume and every view of a run read it."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from saage.errors import UsageError
from saage.runs import effect_kinds, paths
from saage.runs.folder import RunFolder
from saage.runs.inbox import question_id
from saage.runs.large_values import Versions
from saage.runs.ledger import LedgerReader
from saage.runs.messages import Usage
from saage.runs.records import (
    Abandoned,
    Effect,
    Failure,
    Intent,
    Notice,
    Progress,
    Record,
    Retired,
    RunCreated,
    RunEnded,
    RunOpened,
    StepFinished,
    StepStarted,
)
from saage.runs.said import SaidLog


@dataclass(slots=True)
class StepState:
    started: StepStarted
    line: int  # where in the ledger it started
    clock_from: float  # when its time limit started
    finished: StepFinished | None = None
    effects: dict[str, tuple[int, Effect]] = field(default_factory=dict)  # by part, with its line
    effect_lines: tuple[int, ...] = ()  # of a finished agent, whose effects have left memory
    has_children: bool = False
    has_acted: bool = False  # it had an intent, even if that was abandoned
    open_children: int = 0
    waiting_children: int = 0
    waits: tuple[float, ...] = ()  # start and end times, alternating, of its waits at gates
    progress: Progress | None = None
    reopenings: int = 0  # how often a resume has reopened it
    reopened_on: int = 0  # the line of the ledger at which its latest try began, if not its first
    spent_iterations: int = 0  # the iterations used when it last failed and was resumed
    reopened_in: int = 0  # the iteration that it was in when last reopened
    usage: Usage | None = None  # including all steps inside it, even retired ones
    priced_usd: float = 0.0  # the part of its cost that is known
    unpriced_at: float = -1.0  # when it last made a call of unknown cost

    @property
    def can_continue(self) -> bool:
        """Whether it is an agent that stopped in a conversation which a resume continues."""
        failure = self.finished.failure if self.finished else None
        return failure is not None and failure.kind in ("max_steps", "gave_up")


class History:
    created: RunCreated
    opened: RunOpened

    def __init__(self) -> None:
        self.lines = 0
        self.is_started = False
        self.steps: dict[str, StepState] = {}  # by path, in the order that they started
        self.intents: dict[str, Intent] = {}  # by path; those that have no result yet
        self.last_action_on = 0  # the latest line with an intent, or with its result
        self.texts: dict[str, str] = {}  # by digest; they outlast the steps that recorded them
        self.versions = Versions()
        self.said = SaidLog()
        self.orders: list[Effect] = []  # the orders to loops that still apply, oldest first
        self.ended: RunEnded | None = None
        self.warnings: list[str] = []  # since it was last opened
        self.has_new_knobs = False  # a resume has changed one
        self.position = ""
        self.at = 0.0
        self.clock = 0.0
        self._rent = (0.0, 0.0, 0.0)  # dollars up to a time on the clock, and hourly since then
        self._outlived: list[RunOpened] = []

    @classmethod
    def read(cls, folder: RunFolder) -> History:
        history = cls()
        history.catch_up(LedgerReader(folder))
        return history.require_started(folder)

    def require_started(self, folder: RunFolder) -> History:
        if not self.is_started:
            raise UsageError(f"run {folder.id} never started; start it again with `saage run`")
        return self

    def catch_up(self, reader: LedgerReader) -> None:
        deque(self.follow(reader), maxlen=0)

    def follow(self, reader: LedgerReader) -> Iterator[Record]:
        """Apply the reader's new records, and yield each one."""
        for record in reader:
            try:
                folded = self.apply(record)
            except KeyError as error:
                raise reader.damaged(
                    f"it refers to {error}, which is unknown", reader.line
                ) from None
            yield folded

    def apply(self, record: Record) -> Record:
        """Apply one record. Returns it with values that it shares with earlier ones filled in."""
        self.lines += 1
        self.at, self.clock = record.at, record.clock
        match record:
            case StepStarted():
                self._start(record)
            case StepFinished():
                return self._finish(record)
            case Intent():
                self.intents[record.path], self.last_action_on = record, self.lines
                self.steps[record.step].has_acted = True
                if record.kind in effect_kinds.WAITS:
                    self._set_waiting(record.step, True)
            case Effect():
                self._effect(record)
            case Abandoned():
                self._settle(record.path)
            case Progress():
                self.steps[record.path].progress = record
            case Retired():
                self._retire(record)
            case RunCreated():
                self.created = record
            case RunOpened():
                self.has_new_knobs |= self.is_started and record.given != self.opened.given
                self.opened, self.ended, self.is_started = record, None, True
                self.warnings = []
                for path in [p for p, i in self.intents.items() if i.kind == effect_kinds.PAUSE]:
                    self._settle(path)  # it ended with its engine
                self.versions.open(record, self.lines)
                self._rent = (self.rent(record.clock), record.clock, record.hourly_usd)
                if record.outlived:
                    self._outlived.append(record)
            case Notice(warning=True):
                self.warnings.append(record.text)
            case RunEnded():
                self.ended = record
        return record

    def _start(self, record: StepStarted) -> None:
        if record.path:
            self._count_child(record.path, opened=1)
        self.steps[record.path] = StepState(record, self.lines, record.clock)
        if paths.FINALLY not in record.path:
            self.position = record.path

    def _finish(self, record: StepFinished) -> StepFinished:
        state = self.steps[record.path]
        shared = None if record.result_of is None else self.finished(record.result_of)
        for path in (*record.inner.values(), *record.causes):
            self.finished(path)  # so that damage shows here, with its line
        state.finished = record = self.versions.finish(record, self.lines, shared)
        self.said.finish(record.path)
        if record.path:
            self._set_waiting(record.path, False)
            self._count_child(record.path, opened=-1)
            self.versions.pass_on(record.path, self.parent)
        if not (state.has_children or state.can_continue):
            if state.started.type == "agent":
                state.effect_lines = tuple(line for line, _ in state.effects.values())
            state.effects.clear()  # it replays from this record, so its turns can leave memory
        return record

    def _effect(self, record: Effect) -> None:
        state = self.steps[record.step]
        state.effects[record.part] = (self.lines, record)
        self._settle(record.path)
        self.said.apply(record)
        if record.kind == effect_kinds.ORDER:
            self.orders.append(record)
        if record.kind == effect_kinds.SHARED_TEXTS:
            self.texts |= effect_kinds.SHARED_TEXTS.read(record).new
        if record.usage is not None:
            for path in (*paths.enclosing(record.step), record.step):
                if outer := self.steps.get(path):
                    outer.usage = (outer.usage or Usage()) + record.usage
                    outer.priced_usd += record.usage.cost_usd or 0
                    if record.usage.cost_usd is None:
                        outer.unpriced_at = record.clock

    def _settle(self, path: str) -> None:
        intent = self.intents.pop(path, None)
        if intent is not None:
            self.last_action_on = self.lines
            if intent.kind in effect_kinds.WAITS:
                self._set_waiting(intent.step, False)

    def _set_waiting(self, path: str, is_waiting: bool) -> None:
        state = self.steps[path]
        if len(state.waits) % 2 != is_waiting:
            state.waits += (self.clock,)
            if path:
                self._count_child(path, waiting=1 if is_waiting else -1)

    def _count_child(self, path: str, opened: int = 0, waiting: int = 0) -> None:
        """Update the parent's counts. A step is waiting when all of its open children are."""
        parent = self.steps[outer := self.parent(path)]
        parent.has_children = True
        parent.open_children += opened
        parent.waiting_children += waiting
        if parent.waits or waiting:
            all_wait = 0 < parent.open_children == parent.waiting_children
            self._set_waiting(outer, all_wait and parent.finished is None)

    def _retire(self, record: Retired) -> None:
        self.ended = None
        gone = set(record.steps)
        for path in gone.intersection(self.steps):
            if self.steps[path].finished is None:
                self._set_waiting(path, False)
                self._count_child(path, opened=-1)
        for path in [p for p in self.steps if gone and paths.within_any(p, gone)]:
            del self.steps[path]
        self.said.keep_only(self.steps)
        self.intents = {
            p: intent for p, intent in self.intents.items() if intent.step in self.steps
        }
        for path in record.reopened:
            state = self.steps[path]
            earlier, state.finished = state.finished, None
            state.reopenings += 1
            state.reopened_on = self.lines
            if path and earlier is not None:
                self._count_child(path, opened=1)
            if record.since is not None:
                state.effects = {k: v for k, v in state.effects.items() if v[0] < record.since}
                state.clock_from, state.spent_iterations = record.clock, 0
                if state.progress and state.progress.iteration:
                    state.progress = None
            elif earlier is not None and earlier.failure and earlier.failure.step == path:
                state.clock_from = record.clock
                state.spent_iterations = earlier.metrics.get("iterations", 0)
            state.reopened_in = (state.progress and state.progress.iteration) or 0
        self.orders = [
            order
            for order in self.orders
            if order.step in self.steps and order.part in self.steps[order.step].effects
        ]
        if record.then is not None:
            self._effect(replace(record.then, at=record.at, clock=record.clock))

    @property
    def usage(self) -> Usage:
        root = self.steps.get(paths.ROOT)
        return (root and root.usage) or Usage()

    @property
    def is_cancelled(self) -> bool:
        return self.ended is not None and self.ended.status == "cancelled"

    def paths_of(self, step_type: str) -> list[str]:
        return [path for path, state in self.steps.items() if state.started.type == step_type]

    def rent(self, now: float) -> float:
        """What the machines cost while an engine was alive on them."""
        dollars, since, hourly = self._rent
        return dollars + hourly * (now - since) / 3600

    def finished(self, path: str) -> StepFinished:
        record = self.steps[path].finished
        if record is None:
            raise KeyError(path)
        return record

    def is_open(self, path: str, reopened: Container[str] = ()) -> bool:
        """Whether the step has started, and neither it nor an enclosing step has finished."""
        outer = (each for each in (path, *paths.enclosing(path)) if each not in reopened)
        states = map(self.steps.get, outer)
        return path in self.steps and not any(state and state.finished for state in states)

    def latest_runs(self, record: StepFinished) -> dict[str, StepFinished]:
        """By id, the latest run of each step that `record` covers, itself included."""
        runs = {id_: self.finished(path) for id_, path in record.inner.items()}
        if record.id:
            runs[record.id] = record
        return runs

    def parent(self, path: str) -> str:
        """The step that directly encloses `path`."""
        while path:
            path = path[: max(path.rfind("/"), path.rfind("["), 0)]
            if path in self.steps:
                break
        return path

    def step_at(self, path: str) -> str:
        """The step at `path`, or the one that a turn or a call there belongs to."""
        return path if path in self.steps else self.parent(path)

    def last_seen(self, folder: RunFolder) -> float:
        """When the last engine is last known to have been alive."""
        if self.ended is None:
            with suppress(OSError):
                return max(self.at, folder.heartbeat.stat().st_mtime)
        return self.at

    def time_used(self, path: str, since: float, now: float) -> float:
        """How long `path` has been running, not counting downtime or waits at gates."""
        used = now - since
        for opened in self._outlived:
            if opened.clock > since:
                inside = (s for p, s in opened.outlived.items() if paths.within(p, path))
                used += max(inside, default=0.0)
        if path in self.steps and (waits := self.steps[path].waits):
            edges = [max(edge, since) for edge in waits]
            used -= sum(
                end - start for start, end in zip(edges[::2], (*edges[1::2], now), strict=False)
            )
        return used

    def tolerated(self) -> list[Failure]:
        """Every failure that was tolerated, in an order that does not depend on timing."""
        records = (state.finished for state in self.steps.values() if state.finished)
        failures = [failure for record in records for failure in record.tolerated_failures]
        return sorted(failures, key=lambda failure: paths.natural_order(failure.step))

    def outages(self) -> Iterator[str]:
        """The descriptions of the provider outages that steps are waiting for."""
        pauses = (intent for intent in self.intents.values() if intent.kind == effect_kinds.PAUSE)
        return filter(None, map(effect_kinds.PAUSE.read, pauses))

    def question_with_id(self, id_: str | None) -> Intent | None:
        """None if `id_` is not a question's id, such as a path. Raises if it is no longer open."""
        if not (found := re.fullmatch(r"(.+)@[\d.e-]+", id_ or "")):
            return None
        question = self.intents.get(found[1])
        if question is None or question_id(question) != id_ or self.is_cancelled:
            raise UsageError(f"run {self.created.run_id} no longer waits for this answer")
        return question

    def questions(self) -> list[Intent]:
        """The gates and agents' questions that are waiting for an answer."""
        return [intent for intent in self.intents.values() if intent.kind == effect_kinds.QUESTION]

    def gate_prompts(self) -> dict[str, str]:
        return {gate.path: effect_kinds.QUESTION.read(gate) for gate in self.questions()}
