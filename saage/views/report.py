"""A run's report, from its ledger. Every format and the server's pages render these types."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from msgspec import UNSET, Struct

from saage.runs import effect_kinds, paths
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.large_values import LargeRecord, abridged, whole
from saage.runs.ledger import LedgerReader
from saage.runs.messages import Usage
from saage.runs.narration import label, loop_outcome, spending
from saage.runs.records import (
    Effect,
    EffectRecord,
    Failure,
    Notice,
    RunOpened,
    RunStatus,
    StepFinished,
)
from saage.runs.result import OpenGate, RunResult, open_gates, status_of
from saage.runs.rewind import find_step
from saage.shell import commands
from saage.values import cost, counted, duration
from saage.views.climb import Climb, climbs
from saage.views.transcript import TranscriptEntry, excerpted, transcript
from saage.views.tree import Status, StepRun, StepTotal, StepTree, pass_number
from saage.workspace.snapshots import (
    Snapshots,
    changed_files,
    edits_in,
    overall,
    written_and_deleted,
)

TOTALS_HEADER = ("step", "type", "runs", "time", "tokens in", "tokens out", "cost")

_UNFINISHED = {
    "running": "It is still running, so this report is partial.",
    "waiting": "It is waiting for an answer, so this report is partial.",
    "failed": "It stopped before its end, so this report is partial.",
    "interrupted": "It was interrupted before its end, so this report is partial.",
    "cancelled": "It was cancelled before its end, so this report is partial.",
}


class _Answered(Struct):
    model: str = ""


_ANSWERED = effect_kinds.Kind("model", _Answered)  # reads no more of a reply than its model


class _Delivered(Struct):
    ids: tuple[str, ...] = ()


_DELIVERED = effect_kinds.Kind("heard", _Delivered)  # the messages that an agent or a chat took


class Overview(Struct, tag="run", tag_field="record"):
    run_id: str
    flow: str
    status: RunStatus
    partial: bool  # false only if it completed with no failure tolerated
    position: str
    error: Failure | None
    gates: list[OpenGate]
    tolerated: list[Failure]
    outputs: dict[str, Any]
    climbs: list[Climb]
    warnings: list[str]
    started_at: float
    updated_at: float
    seconds: float
    usage: Usage
    rent_usd: float  # of its machines; no part of `usage`
    totals: list[StepTotal]
    flow_path: str | None
    workspace: str
    models: tuple[str, ...]
    billed: dict[str, Usage]  # by the model that answered
    knobs: dict[str, Any]
    files: tuple[str, ...]
    more_files: bool
    deleted: tuple[str, ...]

    @property
    def label(self) -> str:
        return label(self.status, len(self.tolerated))

    @property
    def caveat(self) -> str:
        """Why the result is partial; empty if it is not."""
        if self.status == "completed" and self.tolerated:
            failures = counted(len(self.tolerated), "failure")
            return f"It continued after {failures}, so its result is partial."
        return _UNFINISHED.get(self.status, "")

    @property
    def facts(self) -> dict[str, str]:
        facts = {
            "started": time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(self.started_at)),
            "time": duration(self.seconds),
            "usage": spending(self.usage) if self.models or self.usage.tokens else "",
            "rent": cost(self.rent_usd) if self.rent_usd else "",
            "provider": ", ".join(self.models),
            "billed": "; ".join(f"{name}: {spending(used)}" for name, used in self.billed.items()),
            "position": self.position,
            "workspace": self.workspace,
        }
        return {name: fact for name, fact in facts.items() if fact}


class StepDetail(Struct, tag="step", tag_field="record"):
    """One run of one step."""

    path: str
    id: str
    type: str
    depth: int
    status: Status
    retired: bool  # a resume ran it again, or dropped it; it is no part of the result
    started_at: float
    seconds: float | None
    usage: Usage
    entries: list[TranscriptEntry]
    verdict: str | None = None
    failure: Failure | None = None
    tolerated: bool = False
    metrics: dict[str, Any] = {}
    writes: dict[str, Any] = {}  # its own, not those of steps inside it
    result: Any = None  # unless its entries, or a step inside it, hold it

    @property
    def label(self) -> str:
        status = f"failed as {self.failure.kind}" if self.failure else self.status
        if self.tolerated:
            status += ", tolerated"
        return f"{status}, retired" if self.retired else status

    @property
    def facts(self) -> list[str]:
        facts = (
            self.type,
            "" if self.seconds is None or self.status == "skipped" else duration(self.seconds),
            loop_outcome(self.metrics),
            f"verdict {self.verdict}" if self.verdict else "",
            spending(self.usage) if self.usage.tokens else "",
        )
        return [fact for fact in facts if fact]

    @property
    def own_failure(self) -> Failure | None:
        return self.failure if self.failure and self.failure.step == self.path else None


def total_cells(total: StepTotal) -> tuple[str, ...]:
    usage = total.usage
    spent = (f"{usage.input_tokens:,}", f"{usage.output_tokens:,}", cost(usage.cost_usd))
    return total.type, total.tally, duration(total.seconds), *(spent if usage.tokens else ("",) * 3)


class Report:
    """Keeps only the offsets of each step's records, and reads them when the step is shown."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._reader = folder, LedgerReader(folder)
        self.history = History()
        self.tree = StepTree(self.history)
        self._offsets: defaultdict[StepRun, list[int]] = defaultdict(list)  # of its own records
        self._warnings: dict[str, None] = {}
        self._billed: dict[str, Usage] = {}
        self._answering: dict[str, str] = {}  # by step: the model or program that last spoke
        self.programs: set[str] = set()  # the steps that an agent program did
        self.heard: defaultdict[str, dict[str, float]] = defaultdict(dict)  # by message and step
        self.is_cancelling = False
        self.refresh(folder.is_live())

    def refresh(self, is_live: bool) -> None:
        """Read the new records. Check `is_live` before calling, or the last ones may be missed."""
        self._index()
        history = self.history.require_started(self._folder)
        self.status = status_of(history, live=is_live)
        now = history.clock + (time.time() - history.at if self.status == "running" else 0.0)
        self.rent_usd = round(history.rent(now), 4)
        self.left_behind = self._left_behind()
        if self.status == "interrupted":
            alive = (state.last_alive for state in self.left_behind.values())
            now += max((history.last_seen(self._folder), *alive)) - history.at
        self.seconds = round(history.time_used(paths.ROOT, history.created.own_from, now), 3)
        self.tree.set_status(self.status, now)
        vars(self).pop("overview", None)

    def _left_behind(self) -> dict[str, commands.State]:
        """By path, the commands that an engine left, and that still run or have ended since."""
        folder = self._folder
        if self.status == "running" or folder.is_remote:
            return {}
        launches = commands.launches(self.history, folder).items()
        states = {path: commands.inspect(launch, folder) for path, launch in launches}
        return {p: state for p, state in states.items() if state.status in ("running", "finished")}

    def items_around(self, path: str) -> dict[str, Any]:
        """By path, the value of each fan-out item that is or contains `path`."""
        found: dict[str, Any] = {}
        for outer in filter(None, map(self.history.steps.get, paths.enclosing(path))):
            loop, pinned = outer.started.path, outer.effects.get("items")
            index = pass_number(path, loop)
            if outer.started.type == "for_each" and pinned and index is not None:
                items = self._reader.codec.decode_value(pinned[1].value, list)
                found |= {f"{loop}[{index}]": excerpted(item) for item in items[index : index + 1]}
        return found

    @property
    def gates(self) -> list[OpenGate]:
        """The gates that can still be answered."""
        return [] if self.status in ("completed", "cancelled") else open_gates(self.history)

    def climbs(self) -> list[Climb]:
        return climbs(self.history, self._folder, self.status)

    def trace(self) -> Iterator[StepDetail]:
        """Every run of every step, each before those inside it. A large value is shown once."""
        pending = [(root, 0)] if (root := self.tree.latest.get(paths.ROOT)) else []
        with self._folder.ledger.open("rb") as ledger:
            while pending:
                run, depth = pending.pop()
                if self._is_shown(run):
                    yield self._detail(run, depth, ledger, abridged)
                    depth += 1
                pending += ((inner, depth) for inner in reversed(run.inside))

    def step(self, name: str) -> StepDetail:
        """By path, or by id for its latest run. Raises `UsageError` if there is no such step."""
        path = find_step(self.history, name)
        outers = map(self.tree.latest.get, paths.enclosing(path))
        depth = sum(self._is_shown(outer) for outer in outers if outer)
        with self._folder.ledger.open("rb") as ledger:
            return self._detail(self.tree.latest[path], depth, ledger, whole)

    def _index(self) -> None:
        latest, offset = self.tree.latest, self._reader.offset
        for record in self.history.follow(self._reader):
            self.tree.apply(record)
            if isinstance(record, Effect):
                self._bill(record)
                if record.kind in (effect_kinds.HEARD, effect_kinds.MESSAGE):
                    for id_ in _DELIVERED.read(record).ids:
                        self.heard[id_][record.step] = record.at
            elif isinstance(record, RunOpened):
                self.is_cancelling = False
            if isinstance(record, EffectRecord) and record.step in latest:
                self._offsets[latest[record.step]].append(offset)
            elif isinstance(record, Notice):
                self.is_cancelling |= record.cancels
                if record.warning:
                    self._warnings[record.text] = None
                if record.path in latest:
                    self._offsets[latest[record.path]].append(offset)
            offset = self._reader.offset

    def _bill(self, record: Effect) -> None:
        """A program need not name its model, and may report its cost only when it ends."""
        if record.kind == effect_kinds.USES:
            self._answering[record.step] = effect_kinds.USES.read(record)
            self.programs.add(record.step)
        elif record.kind in effect_kinds.REPLIES and (model := _ANSWERED.read(record).model):
            self._answering[record.step] = model
        if record.usage is not None:
            name = self._answering.get(record.step) or ", ".join(self.history.opened.models)
            self._billed[name] = self._billed.get(name, Usage()) + record.usage

    def _is_shown(self, run: StepRun) -> bool:
        """A fan-out's item only wraps its steps, unless it has records or a failure of its own."""
        finished = run.state.finished
        failed = finished and finished.failure and finished.failure.step == run.path
        return bool(run.state.started.id or (run.path and (run in self._offsets or failed)))

    @cached_property
    def overview(self) -> Overview:
        history = self.history
        result = RunResult.of(history, live=self.status == "running")
        created, opened, ended = history.created, history.opened, history.ended
        written, deleted = self._files()
        return Overview(
            run_id=created.run_id,
            flow=created.flow,
            status=result.status,
            partial=result.status != "completed" or bool(result.tolerated),
            position=ended.position if ended else history.position,
            error=result.error,
            gates=self.gates,
            tolerated=result.tolerated,
            outputs=excerpted(result.outputs),
            climbs=self.climbs(),
            warnings=list(self._warnings),
            started_at=created.at,
            updated_at=history.at,
            seconds=self.seconds,
            usage=result.usage,
            rent_usd=self.rent_usd,
            totals=self.tree.totals(),
            flow_path=created.flow_path,
            workspace=opened.settings.workspace,
            models=opened.models,
            billed={name: used for name, used in self._billed.items() if used != Usage()},
            knobs=excerpted(opened.knobs),
            files=written,
            deleted=deleted,
            more_files=bool(ended and ended.more_files),
        )

    def _files(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Those that the run has written so far, and those that it has deleted."""
        if ended := self.history.ended:
            return ended.files, ended.deleted or ()
        folder = self._folder  # of a remote run's snapshots, only the log is copied here
        made = Snapshots(folder.remote if folder.is_remote else folder.snapshots, Path()).made_by()
        return written_and_deleted(changed_files(overall(edits_in(made))))

    def _detail(
        self,
        run: StepRun,
        depth: int,
        ledger: BinaryIO,
        show: Callable[[LargeRecord], StepFinished],
    ) -> StepDetail:
        state, tree, decode = run.state, self.tree, self._reader.codec.decode
        started, finished = state.started, state.finished
        if isinstance(finished, LargeRecord):
            finished = show(finished)
        records = (decode(_line_at(ledger, offset)) for offset in self._offsets.get(run, ()))
        detail = StepDetail(
            path=started.path,
            id=started.id,
            type=started.type,
            depth=depth,
            status=tree.status(run),
            retired=tree.is_retired(run),
            started_at=started.at,
            seconds=tree.seconds(run),
            usage=state.usage or Usage(),
            entries=transcript(
                records,
                self._folder,
                self.history.said,
                self.history.texts if show is whole else {},
            ),
        )
        if finished is not None:
            detail.verdict, detail.failure = finished.verdict, finished.failure
            detail.tolerated, detail.metrics = finished.tolerated, excerpted(finished.metrics)
            if not run.inside:
                detail.writes = excerpted(finished.writes)
            is_elsewhere = isinstance(finished.result, str) or finished.result_of is not None
            has_result = started.type in ("agent", "flow") and finished.result is not UNSET
            if has_result and not is_elsewhere:
                detail.result = excerpted(finished.result)
        return detail


def _line_at(ledger: BinaryIO, offset: int) -> bytes:
    ledger.seek(offset)
    return ledger.readline()
