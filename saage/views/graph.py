"""Graphs of steps: of a flow for `saage graph`, and of a run for the server."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from saage.errors import UsageError
from saage.runs import paths
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.narration import loop_outcome
from saage.spec.flow import Flow
from saage.spec.loader import load_flow
from saage.spec.steps import Parallel, Step
from saage.values import one_line, plain
from saage.views.tree import FlowStep, Outline, StepRun, StepTree, outline, pass_number

_WIDTH = 60  # of an option's value
_WINDOW = 100  # how many passes are listed at a time
_MOST_FAILED = 12
_OVER = ("ok", "partial", "failed")
_REPEAT = re.compile(r"/repeat[\[:](\d+)\]?/[^/]+$")
_NOUNS = {
    "for_each": "item",
    "retry_loop": "attempt",
    "polling_loop": "poll",
    "hill_climb": "round",
}


class _Edge(NamedTuple):
    source: str
    target: str
    kind: Literal["next", "needs", "loop"]


def render_graph(flow: Flow, format: Literal["text", "mermaid", "json"]) -> str:
    parts = outline(flow)
    if format == "json":
        return json.dumps(_json(flow, parts), indent=2)
    return "\n".join(_mermaid(parts) if format == "mermaid" else _text(flow, parts))


def _edges(parts: Outline, owner: Step | None = None) -> Iterator[_Edge]:
    in_order: list[FlowStep] = []
    for part, steps in parts.items():
        if isinstance(owner, Parallel) and part == "body":
            nodes = {written.step.id: written.key for written in steps}
            yield from (
                _Edge(nodes[n], written.key, "needs")
                for written in steps
                for n in written.step.needs
            )
        else:
            in_order += steps
        for written in steps:
            yield from _edges(written.parts, written.step)
    yield from (_Edge(a.key, b.key, "next") for a, b in pairwise(in_order))
    if owner and owner.looped:
        repeated = [written for part in owner.looped for written in parts.get(part, ())]
        yield _Edge(repeated[-1].key, repeated[0].key, "loop")


def _brief(value: object) -> str:
    if not isinstance(value, str):
        value = ", ".join(value) if isinstance(value, tuple) else json.dumps(plain(value))
    return one_line("".join(c if c.isprintable() else " " for c in value[:1000]), _WIDTH)


def _label(written: FlowStep) -> list[str]:
    details = (f"{name}: {_brief(value)}" for name, value in written.details.items())
    return [f"{written.step.id} ({written.step.type})", *details]


def _text(flow: Flow, parts: Outline) -> Iterator[str]:
    about = f": {_brief(flow.spec.description)}" if flow.spec.description else ""
    yield _brief(flow.name) + about
    yield from _text_parts(parts, "", ())


def _text_parts(parts: Outline, indent: str, loop: tuple[str, ...]) -> Iterator[str]:
    repeated = [part for part in loop if part in parts]
    for part, steps in parts.items():
        yield f"{indent}{part}:"
        for written in steps:
            yield f"{indent}  - {'  '.join(_label(written))}"
            yield from _text_parts(written.parts, indent + "    ", written.step.looped)
        if repeated and part == repeated[-1]:
            yield f"{indent}(loops back to {parts[repeated[0]][0].step.id})"


def _mermaid(parts: Outline) -> Iterator[str]:
    yield "flowchart TD"
    yield from _mermaid_nodes(parts, "  ")
    arrows = {"next": "-->", "needs": "-->|needs|", "loop": "-.->|again|"}
    yield from (f"  {edge.source} {arrows[edge.kind]} {edge.target}" for edge in _edges(parts))


def _mermaid_nodes(parts: Outline, indent: str) -> Iterator[str]:
    for part, steps in parts.items():
        role = "" if part in ("workflow", "body") else f"{part}: "
        for written in steps:
            label = role + "<br/>".join(map(_escape, _label(written)))
            if written.parts:
                yield f'{indent}subgraph {written.key}["{label}"]'
                yield from _mermaid_nodes(written.parts, indent + "  ")
                yield f"{indent}end"
            else:
                yield f'{indent}{written.key}["{label}"]'


def _escape(text: str) -> str:
    """Mermaid's entity codes for all that could end a label or be read as markup."""
    return re.sub(r"[^\w .,:()=/+?!'-]", lambda match: f"#{ord(match[0])};", text)


def _json(flow: Flow, parts: Outline) -> dict[str, Any]:
    return {
        "flow": flow.name,
        "description": flow.spec.description,
        "nodes": list(_json_nodes(parts, None)),
        "edges": [{"from": a, "to": b, "kind": kind} for a, b, kind in _edges(parts)],
    }


def _json_nodes(parts: Outline, parent: str | None) -> Iterator[dict[str, Any]]:
    for part, steps in parts.items():
        for step, node, details, inner in steps:
            place = {"node": node, "id": step.id, "type": step.type, "parent": parent, "part": part}
            yield place | plain(details)
            yield from _json_nodes(inner, node)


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
    """A step in a run's graph, as the API gives it."""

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


class RunGraph:
    """The flow's outline, filled in from the run with one pass of each loop."""

    def __init__(self, folder: RunFolder, history: History, tree: StepTree) -> None:
        self._folder, self._history, self._tree = folder, history, tree
        self._outline: Outline = {}
        self._definition: object = None  # the version of the flow that the outline is of

    def nodes(self, selected: str = "") -> list[Node]:
        """Loops show the pass that `selected` is in, or else the one that matters most now."""
        if self._definition != (definition := self._history.opened.definition):
            self._definition, self._outline = definition, _outline_of(self._folder, self._history)
        root = self._tree.latest.get(paths.ROOT)
        return self._nodes(root.by_pass.get(None, []) if root else [], self._outline, selected)

    def _nodes(self, runs: list[StepRun], parts: Outline, selected: str) -> list[Node]:
        """The written steps in their order, then any that ran and are not written there."""
        by_id: defaultdict[str, list[StepRun | None]] = defaultdict(list)
        for run in runs:
            by_id[run.state.started.id].append(run)
        nodes = [
            self._fill(_pending(part, written), run, written.parts, selected)
            for part, steps in parts.items()
            for written in steps
            for run in by_id.pop(written.step.id, None) or [None]
        ]
        unwritten = (run for run in runs if run.state.started.id in by_id)
        return nodes + [self._fill(Node("", "", ""), run, {}, selected) for run in unwritten]

    def _fill(self, node: Node, run: StepRun | None, parts: Outline, selected: str) -> Node:
        inside: list[StepRun] = []
        if run is not None:
            started, finished, usage = run.state.started, run.state.finished, run.state.usage
            node.id = started.id or started.path.rpartition("/")[2]
            node.type, node.path = started.type, started.path
            node.status, node.seconds = self._tree.status(run), self._tree.seconds(run)
            node.cost_usd = usage.cost_usd if usage else 0.0
            if finished is not None:
                node.outcome, node.verdict = loop_outcome(finished.metrics), finished.verdict
                went_on = bool(finished.tolerated_failures) and not finished.stops
                node.tolerated = finished.tolerated or went_on
            if started.type == "hill_climb":
                node.inside = self._experiment(run, parts, selected, node.passes)
                return node
            inside = list(self._shown_inside(run, selected, node.passes))
        node.inside = self._nodes(inside, parts, selected)
        return node

    def _shown_inside(self, run: StepRun, selected: str, found: list[Passes]) -> Iterator[StepRun]:
        """The steps of the pass that is shown. An item only wraps them."""
        statuses = {n: self._pass_status(runs) for n, runs in run.by_pass.items() if n is not None}
        if statuses:
            found.append(passes := _passes(run, statuses, selected))
            for inner in run.by_pass.get(passes.shown, ()):
                if inner.state.started.id:
                    yield inner
                else:
                    yield from self._shown_inside(inner, selected, found)
        yield from run.by_pass.get(None, ())

    def _experiment(
        self, climb: StepRun, parts: Outline, selected: str, found: list[Passes]
    ) -> list[Node]:
        """One experiment's steps and stages as they ran, then those to come and the holdout."""
        rounds = {n: _candidates(runs) for n, runs in climb.by_pass.items() if n is not None}
        statuses = {
            number: {candidate: self._pass_status(runs) for candidate, runs in candidates.items()}
            for number, candidates in rounds.items()
        }
        runs: list[StepRun] = []
        if rounds:
            overall = {number: _round_status(set(of.values())) for number, of in statuses.items()}
            found.append(_passes(climb, overall, selected))
            number = found[-1].shown
            candidates, candidate = rounds.get(number, {}), 1
            if any(own[0].state.started.type == "candidate" for own in candidates.values()):
                path = f"{climb.path}[{number}]"
                found.append(_candidate_passes(path, statuses[number], selected))
                candidate = found[-1].shown
            if own := candidates.get(candidate):
                runs = [*own[0].by_pass.get(None, ()), *own[1:]]
        nodes = self._nodes([*runs, *climb.by_pass.get(None, ())], parts, selected)
        for node in (*nodes, *(inner for stage in nodes for inner in stage.inside)):
            if repeat := _REPEAT.search(node.path or ""):
                node.part = f"repeat {repeat[1]}"
        staged = {inner.id for node in nodes if not node.part for inner in node.inside}
        order = {run.path: place for place, run in enumerate(runs)}
        # The baseline has only an evaluation.
        idle = ("propose", "verify") if found and not found[0].shown else ()
        nodes = [n for n in nodes if n.path or not (n.id in staged or n.part in idle)]
        return sorted(nodes, key=lambda node: order.get(node.path or "", len(order)))

    def _pass_status(self, runs: list[StepRun]) -> str:
        """That of its last step. A check whose verdict is `fail` fails the pass."""
        last = runs[-1]
        if (finished := last.state.finished) is None:
            return self._tree.status(last)
        if runs[0].has_crashed:
            return "failed"
        if last.is_stage and (inside := last.by_pass.get(None)):
            return self._pass_status(inside)
        return "failed" if finished.failure or finished.verdict == "fail" else "ok"


def _candidates(runs: list[StepRun]) -> dict[int, list[StepRun]]:
    """A round's experiments: the step of each, then its later stages, such as `confirm[2]`."""
    if runs[0].state.started.type == "round":
        if not runs[0].by_pass.keys() - {None}:
            return {1: runs}
        runs = [run for same in runs[0].by_pass.values() for run in same]  # 0.1.0 wrapped them
    found: dict[int, list[StepRun]] = {}
    for run in sorted(runs, key=lambda run: run.state.line):
        found.setdefault(int(re.findall(r"\d+", run.path)[-1]), []).append(run)
    return found


def _round_status(statuses: set[str]) -> str:
    """A round's status, from those of its candidates."""
    if statuses == {"ok", "failed"}:
        return "partial"
    return next(s for s in ("running", "waiting", "unfinished", "failed", "ok") if s in statuses)


def _candidate_passes(path: str, statuses: dict[int, str], selected: str) -> Passes:
    asked = re.match(rf"{re.escape(path)}(?:/[\w-]+)?[\[:](\d{{1,9}})", selected)
    shown = next((n for n, status in statuses.items() if status not in _OVER), max(statuses))
    return Passes(
        path=path,
        noun="candidate",
        total=None,
        shown=int(asked[1]) if asked and int(asked[1]) in statuses else shown,
        counts=dict(Counter(statuses.values())),
        window=dict(sorted(statuses.items())),
        first=min(statuses),
        last=max(statuses),
        failed=sorted(n for n, status in statuses.items() if status == "failed")[:_MOST_FAILED],
    )


def _pending(part: str, written: FlowStep) -> Node:
    details = plain(written.details)
    details.pop("drawn_above", None)
    return Node(written.step.id, written.step.type, "pending", part=part, details=details)


def _passes(run: StepRun, statuses: dict[int, str], selected: str) -> Passes:
    type_, progress = run.state.started.type, run.state.progress
    total = progress.total if progress else None
    first, last = min(statuses), max(statuses)
    if type_ == "for_each" and total:
        first, last = 0, total - 1
    asked = pass_number(selected, run.path)
    shown = _default_pass(run, statuses) if asked is None else min(max(asked, first), last)
    start = shown - (shown - first) % _WINDOW
    failed = [number for number, status in statuses.items() if status == "failed"]
    return Passes(
        path=run.path,
        noun=_NOUNS.get(type_, "iteration"),
        total=total,
        shown=shown,
        counts=dict(Counter(statuses.values())),
        window={n: statuses.get(n, "pending") for n in range(start, last + 1)[:_WINDOW]},
        first=first,
        last=last,
        failed=sorted(failed)[:_MOST_FAILED],
    )


def _default_pass(run: StepRun, statuses: dict[int, str]) -> int:
    """The one that failed the step, else the first open one, the first failed item, or the last."""
    finished = run.state.finished
    failure = finished.failure if finished else None
    if failure and (number := pass_number(failure.step, run.path)) is not None:
        return number
    open_ = (n for n, status in statuses.items() if status not in _OVER)
    is_over = finished and run.state.started.type == "for_each"
    failed = (n for n, status in statuses.items() if is_over and status == "failed")
    return next(open_, min(failed, default=max(statuses)))


def _outline_of(folder: RunFolder, history: History) -> Outline:
    """Empty if the flow cannot be loaded; the ledger still says what has run."""
    created, opened = history.created, history.opened
    files = [folder.definition / Path(created.flow_path or "flow.yaml").name, created.flow_path]
    # Named flows and skills must resolve as they did for the run, in its copy of the flow too.
    found = deepcopy(opened.settings.found or {})
    found[str(folder.definition.resolve())] = dict(found.get(created.flow_dir, {}))
    for file in filter(None, files):
        with suppress(UsageError):
            return outline(load_flow(file, given=opened.given, found=found))
    return {}
