"""A cache of the runs being viewed. Each ledger is read once, then followed as it grows."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from heapq import nlargest
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import asdict

from saage.engine.open_run import load_again
from saage.engine.options import Resume
from saage.engine.run_context import Hooks
from saage.errors import UsageError
from saage.runs import paths
from saage.runs.inbox import answer_to
from saage.runs.records import Failure, RunStatus
from saage.runs.run_list import RunInfo
from saage.server.knob_fields import KnobField, fields_of
from saage.server.replies import NotFound
from saage.server.run_list import RunList
from saage.server.streams import LogFeed
from saage.views.gates import GateCard, gate_card
from saage.views.graph import RunGraph
from saage.views.report import Report, StepDetail
from saage.views.steering import LoopControls, Message, loop_controls, messages
from saage.views.transcript import excerpted

_MOST_RUNS, _MOST_LINES = 64, 300_000  # kept beyond those that have a stream open
_MOST_TOLERATED = _MOST_MESSAGES = 100
_READ_AHEAD_RUNS, _READ_AHEAD_BYTES = 20, 30_000_000  # well within what is kept

QUICK_BYTES = 1_000_000  # a ledger that folds in a tenth of a second


class RunSummary(Struct):
    """What the API calls a job."""

    job_id: str
    flow: str
    status: RunStatus
    cancelling: bool  # it has been cancelled, and has yet to stop
    position: str
    started_at: float
    updated_at: float
    seconds: float
    usage: dict[str, Any]
    rent_usd: float
    gates: list[GateCard]
    messages: list[Message]  # the last hundred
    commands_running: list[str]  # those that outlived their engine
    outage: str | None
    error: dict[str, str] | None
    tolerated: list[dict[str, str]]  # the first hundred
    tolerated_count: int
    outputs: dict[str, Any]
    knobs: dict[str, Any]
    warnings: list[str]
    files: tuple[str, ...]
    deleted: tuple[str, ...]
    models: tuple[str, ...]
    workspace: str
    target: str | None
    forked_from: str | None
    forked_at: str | None
    lines: int  # in its ledger


class RunView:
    """One run's report and graph. Only the thread that has locked its `CachedRun` may use it."""

    def __init__(self, listing: RunList, run_id: str) -> None:
        self.folder = listing.folder(run_id)
        self.report = Report(self.folder)
        self.graph = RunGraph(self.folder, self.report.history, self.report.tree)
        self.target: str | None = None
        self.is_asked_to_cancel = False
        self._controls: tuple[object, LoopControls] = (None, LoopControls())
        self._slow_parts: tuple[int, list[Failure], dict[str, Any]] = (0, [], {})

    def summary(self) -> RunSummary:
        report, history = self.report, self.report.history
        ended, opened, fork = history.ended, history.opened, history.created.fork
        if self._slow_parts[0] != history.lines:
            outputs = history.finished(paths.ROOT).result if report.status == "completed" else {}
            self._slow_parts = history.lines, history.tolerated(), excerpted(outputs)
        _, tolerated, outputs = self._slow_parts
        error = ended.error if ended else None
        return RunSummary(
            job_id=self.folder.id,
            flow=history.created.flow,
            status=report.status,
            cancelling=self._is_cancelling(),
            position=ended.position if ended else history.position,
            started_at=history.created.at,
            updated_at=history.at,
            seconds=report.seconds,
            usage=asdict(history.usage),
            rent_usd=report.rent_usd,
            gates=self._gates(),
            messages=messages(report, self.folder)[-_MOST_MESSAGES:],
            commands_running=[p for p, s in report.left_behind.items() if s.status == "running"],
            outage=next(history.outages(), None) if report.status == "running" else None,
            error=error.as_json() | {"message": error.web or error.message} if error else None,
            tolerated=[failure.as_json() for failure in tolerated[:_MOST_TOLERATED]],
            tolerated_count=len(tolerated),
            outputs=outputs,
            knobs=excerpted(opened.knobs),
            warnings=history.warnings[:100],
            files=ended.files if ended else (),
            deleted=(ended.deleted or ()) if ended else (),
            models=opened.models,
            workspace=opened.settings.workspace,
            target=self.target,
            forked_from=fork.runs[0] if fork else None,
            forked_at=fork.place if fork else None,
            lines=history.lines,
        )

    def loop_controls(self) -> LoopControls:
        history, status = self.report.history, self.report.status
        if self._controls[0] != (history.lines, status):
            self._controls = (history.lines, status), loop_controls(history, status)
        return self._controls[1]

    def knob_fields(self) -> list[KnobField]:
        """For a fork: the knobs of the flow as it is now, with this run's values."""
        history, flow = self.report.history, None
        with suppress(UsageError):  # a fork will say why
            flow = load_again(self.folder, history, Resume(), Hooks())
        return fields_of(flow, history.opened.knobs)

    def _is_cancelling(self) -> bool:
        status = self.report.status
        if status == "running" and self.report.is_cancelling:
            return True
        return self.is_asked_to_cancel and status in ("running", "waiting", "interrupted")

    def step(self, name: str) -> StepDetail:
        """By path or, failing that, by id for its latest run."""
        try:
            return self.report.step(f"/{name}" if name in self.report.history.steps else name)
        except UsageError as error:
            raise NotFound(str(error)) from None

    def _gates(self) -> list[GateCard]:
        """The gates that can be answered. Leaves out those whose answer is already in the inbox."""
        report = self.report
        return [
            gate_card(report.history, gate)
            for gate in report.gates
            if report.status != "running"
            or answer_to(report.history.intents[gate.path]) not in self.folder.inbox
        ]


class CachedRun:
    def __init__(self, listing: RunList, run_id: str) -> None:
        self._listing, self._run_id = listing, run_id
        self._lock = threading.Lock()
        self._view: RunView | None = None
        self._cancels: list[None] = []  # one for each request in progress
        self.log = LogFeed(listing, run_id)

    @property
    def is_folded(self) -> bool:
        return self._view is not None

    @property
    def lines(self) -> int:
        view = self._view
        return view.report.history.lines if view else self.log.lines

    @contextmanager
    def view(self) -> Iterator[RunView]:
        """The run's view, refreshed and locked for this thread."""
        with self._lock:
            info = self._listing.info(self._run_id)
            view = self._view = self._view or RunView(self._listing, self._run_id)
            try:
                view.report.refresh(is_live=info.status == "running")
                if view.report.status == "interrupted" and info.status != "interrupted":
                    # It was resumed after its status was read.
                    view.report.refresh(self._listing.info(self._run_id).status == "running")
            except UsageError:
                self._view = None  # or the next read would skip the damaged line
                raise
            view.target, view.is_asked_to_cancel = info.target, bool(self._cancels)
            yield view

    @contextmanager
    def cancelling(self) -> Iterator[None]:
        """Show the run as cancelling at once, before its ledger says so."""
        self._cancels.append(None)
        try:
            yield
        finally:
            self._cancels.pop()

    def summary(self) -> RunSummary:
        with self.view() as view:
            return view.summary()


class RunCache:
    def __init__(self, listing: RunList) -> None:
        self._listing = listing
        self._lock = threading.Lock()
        self._in_use: WeakValueDictionary[object, CachedRun] = WeakValueDictionary()
        self._kept: dict[CachedRun, None] = {}  # the least recently used first
        self._read_ahead: dict[str, int] = {}  # by run: the size of its ledger then

    def read_ahead(self) -> None:
        """Read the long ledgers of the latest runs, so that a first visit does not wait."""
        infos = (info for info in self._listing.scanned() if not info.target)
        sizes: dict[str, int] = {}
        for info in nlargest(_READ_AHEAD_RUNS, infos, key=lambda info: info.updated_at):
            size = self._listing.ledger_bytes(info.run_id)
            if QUICK_BYTES < size <= _READ_AHEAD_BYTES - sum(sizes.values()):
                sizes[info.run_id] = size
        grown = [run_id for run_id, size in sizes.items() if self._read_ahead.get(run_id) != size]
        self._read_ahead = sizes
        for run_id in grown:
            with suppress(UsageError), self.get(run_id).view() as view:
                view.graph.nodes()
                view.summary()

    def summaries(self, infos: Iterable[RunInfo]) -> list[RunSummary]:
        summaries = []
        for info in infos:
            with suppress(UsageError):  # damaged or pruned; the history still lists the former
                summaries.append(self.get(info.run_id).summary())
        return summaries

    def get(self, run_id: str) -> CachedRun:
        info = self._listing.info(run_id)
        # A pruned run's id may come again, and a run that changes machine loses its last lines.
        key = run_id, info.started_at, info.target
        with self._lock:
            cached = self._in_use.setdefault(key, CachedRun(self._listing, run_id))
            kept = self._kept
            kept.pop(cached, None)
            while len(kept) >= _MOST_RUNS or sum(other.lines for other in kept) > _MOST_LINES:
                del kept[next(iter(kept))]
            kept[cached] = None
        return cached
