"""A run's steps as a tree: the flow's outline, filled in with one pass of each loop."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from msgspec import Struct

from saage.errors import UsageError
from saage.runs import paths
from saage.runs.folder import RunFolder
from saage.runs.history import History, StepState
from saage.runs.narration import loop_outcome
from saage.spec.graph import render_graph
from saage.spec.loader import load_flow
from saage.views.report import Report

_WINDOW = 100  # how many passes are listed at a time
_MOST_FAILED = 12
_PASS = re.compile(r"\[(\d+)\]")
_PLACING = ("node", "id", "type", "parent", "part", "drawn_above")
_NOUNS = {
    "for_each": "item",
    "retry_loop": "attempt",
    "polling_loop": "poll",
    "hill_climb": "round",
}
_Outline = dict[str | None, list[dict[str, Any]]]  # the steps as written, by parent


class Passes(Struct):
    """The iterations of a loop, or the items of a fan-out. Pass 3 has the path `path[3]`."""

    path: str
    noun: str
    total: int | None
    shown: int
    counts: dict[str, int]  # by status
    window: dict[int, str]  # the statuses of the passes near the one that is shown
    first: int
    last: int
    failed: list[int]  # the first few


class Node(Struct, omit_defaults=True):
    id: str
    type: str
    status: str  # as a step's, or `pending`
    path: str | None = None  # None until it starts
    part: str = ""  # the key that it is written under
    details: dict[str, Any] = {}
    seconds: float | None = None
    cost_usd: float | None = 0.0
    outcome: str = ""
    verdict: str | None = None
    tolerated: bool = False  # its own failure, or those of its items
    passes: list[Passes] = []
    inside: list[Node] = []


class Graph:
    def __init__(self, folder: RunFolder, report: Report) -> None:
        self._folder, self._report = folder, report
        self._indexed = self._retired = 0
        self._passes: defaultdict[str, dict[int, list[StepState]]] = defaultdict(dict)
        self._others: defaultdict[str, list[StepState]] = defaultdict(list)
        self._outline: _Outline = {}
        self._outlined: object = None  # the definition that it is of

    def nodes(self, selected: str = "") -> list[Node]:
        """Loops show the pass that `selected` lies in, or else the one that matters most now."""
        self._index()
        if self._outlined != (definition := self._report.history.opened.definition):
            self._outlined, self._outline = definition, _outline(self._folder, self._report.history)
        return self._inside(self._others[paths.ROOT], None, selected)

    def _index(self) -> None:
        history, states = self._report.history, self._report.states
        if (retired := len(states) - len(history.steps)) != self._retired:
            self._indexed, self._retired = 0, retired
            self._passes.clear()
            self._others.clear()
        for state in states[self._indexed :]:
            if (path := state.started.path) and history.steps.get(path) is state:
                parent = history.parent(path)
                if found := _PASS.match(path, len(parent)):
                    self._passes[parent].setdefault(int(found[1]), []).append(state)
                else:
                    self._others[parent].append(state)
        self._indexed = len(states)

    def _inside(self, states: list[StepState], parent: str | None, selected: str) -> list[Node]:
        by_id: defaultdict[str, list[StepState | None]] = defaultdict(list)
        for state in states:
            by_id[state.started.id].append(state)
        nodes = [
            self._node(state, written, selected)
            for written in self._outline.get(parent, ())
            for state in by_id.pop(written["id"], None) or [None]
        ]
        return nodes + [self._node(s, {}, selected) for s in states if s.started.id in by_id]

    def _node(self, state: StepState | None, written: dict[str, Any], selected: str) -> Node:
        node = Node(written.get("id", ""), written.get("type", ""), "pending")
        node.part = written.get("part", "")
        node.details = {key: value for key, value in written.items() if key not in _PLACING}
        states: list[StepState] = []
        if state is not None:
            started, finished, standings = state.started, state.finished, self._report.standings
            node.id = started.id or started.path.rpartition("/")[2]
            node.type, node.path = started.type, started.path
            node.status, node.seconds = standings.of(state), standings.seconds(state)
            node.cost_usd = state.usage.cost_usd if state.usage else 0.0
            if finished is not None:
                node.outcome, node.verdict = loop_outcome(finished.metrics), finished.verdict
                node.tolerated = finished.tolerated or bool(
                    finished.receipts and not finished.stops
                )
            states = list(self._gather(state, selected, node.passes))
        node.inside = self._inside(states, written.get("node", ""), selected)
        return node

    def _gather(self, state: StepState, selected: str, found: list[Passes]) -> Iterator[StepState]:
        """The steps of the pass that is shown. An item, a round or a candidate only wraps them."""
        path = state.started.path
        if self._passes.get(path):
            found.append(passes := self._summary(state, selected))
            for inner in self._passes[path].get(passes.shown, ()):
                yield from [inner] if inner.started.id else self._gather(inner, selected, found)
        yield from self._others.get(path, ())

    def _summary(self, state: StepState, selected: str) -> Passes:
        path, type_ = state.started.path, state.started.type
        statuses = {number: self._status(run) for number, run in self._passes[path].items()}
        total = state.progress.total if state.progress else None
        first, last = min(statuses), max(statuses)
        if type_ == "for_each" and total:
            first, last = 0, total - 1
        asked = _PASS.match(selected, len(path)) if selected.startswith(path) else None
        if asked and len(asked[1]) < 10:
            shown = min(max(int(asked[1]), first), last)
        else:
            shown = _most_telling(state, statuses)
        start = shown - (shown - first) % _WINDOW
        failed = [number for number, status in statuses.items() if status == "failed"]
        return Passes(
            path=path,
            noun=_NOUNS.get(type_, "candidate" if type_ == "round" else "iteration"),
            total=total,
            shown=shown,
            counts=dict(Counter(statuses.values())),
            window={n: statuses.get(n, "pending") for n in range(start, last + 1)[:_WINDOW]},
            first=first,
            last=last,
            failed=sorted(failed)[:_MOST_FAILED],
        )

    def _status(self, run: list[StepState]) -> str:
        """Of a pass, which stands as its last step does. A check that says `fail` fails it."""
        if (finished := run[-1].finished) is None:
            return self._report.standings.of(run[-1])
        if run[-1].started.type == "candidate" and (inner := self._others.get(finished.path)):
            return self._status(inner)  # a candidate itself ends well, whatever befalls its steps
        return "failed" if finished.failure or finished.verdict == "fail" else "ok"


def _outline(folder: RunFolder, history: History) -> _Outline:
    """Empty if the flow cannot be loaded; the ledger still tells what has run."""
    created, opened = history.created, history.opened
    files = [folder.definition / Path(created.flow_path or "flow.yaml").name, created.flow_path]
    # A name means the file that it meant to the run, also in the run's own copy of the flow.
    found = deepcopy(opened.settings.found or {})
    found[str(folder.definition.resolve())] = dict(found.get(created.flow_dir, {}))
    outline: _Outline = {}
    for file in filter(None, files):
        with suppress(UsageError):
            flow = load_flow(file, given=opened.given, found=found)
            for node in json.loads(render_graph(flow, "json"))["nodes"]:
                outline.setdefault(node["parent"], []).append(node)
            break
    return outline


def _most_telling(state: StepState, statuses: dict[int, str]) -> int:
    failure, path = state.finished and state.finished.failure, state.started.path
    if failure and failure.step.startswith(path) and (at := _PASS.match(failure.step, len(path))):
        return int(at[1])
    open_ = (n for n, status in statuses.items() if status not in ("ok", "failed"))
    is_over = state.finished and state.started.type == "for_each"
    failed = (n for n, status in statuses.items() if is_over and status == "failed")
    return next(open_, min(failed, default=max(statuses)))
