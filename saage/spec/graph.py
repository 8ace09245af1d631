"""A flow's steps and edges, drawn before anything runs."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from itertools import count, pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import to_builtins

from saage.spec.flow import Flow
from saage.spec.marks import SHOWN
from saage.spec.steps import Agent, Parallel, Step, SubFlow
from saage.values import plain

_WIDTH = 60


class _Box(NamedTuple):
    step: Step
    node: str  # unique across sub-flows, as an id is not
    details: dict[str, Any]
    parts: dict[str, list[_Box]]


class _Edge(NamedTuple):
    source: str
    target: str
    kind: Literal["next", "needs", "loop"]


def render_graph(flow: Flow, format: Literal["text", "mermaid", "json"]) -> str:
    parts = _Outline().flow(flow)
    if format == "json":
        return json.dumps(_json(flow, parts), indent=2)
    return "\n".join(_mermaid(parts) if format == "mermaid" else _text(flow, parts))


class _Outline:
    def __init__(self) -> None:
        self.numbers = count(1)
        self.drawn: set[Path | None] = set()  # once each, or shared sub-flows would multiply

    def flow(self, flow: Flow) -> dict[str, list[_Box]]:
        self.drawn.add(flow.path)
        return self._parts({"workflow": flow.spec.workflow, "finally": flow.spec.cleanup}, flow)

    def _parts(self, parts: Mapping[str, tuple[Step, ...]], flow: Flow) -> dict[str, list[_Box]]:
        return {key: [self._box(s, flow) for s in steps] for key, steps in parts.items() if steps}

    def _box(self, step: Step, flow: Flow) -> _Box:
        node = f"n{next(self.numbers)}"
        details = dict(step.marked(SHOWN)) | {
            "needs": step.needs or None,
            "when": step.when,
            "worktree": True if step.worktree else None,
            "on_failure": step.on_failure,
        }
        parts = self._parts(step.parts(), flow)
        if isinstance(step, Agent):
            details["uses"] = to_builtins(step.uses)
        if isinstance(step, SubFlow):
            inner = flow.subflows[step.flow]
            if inner.path in self.drawn:
                details["drawn_above"] = True
            else:
                parts = self.flow(inner) | parts
        return _Box(step, node, {k: v for k, v in details.items() if v is not None}, parts)


def _edges(parts: dict[str, list[_Box]], owner: Step | None = None) -> Iterator[_Edge]:
    in_order: list[_Box] = []
    for key, boxes in parts.items():
        if isinstance(owner, Parallel) and key == "body":
            nodes = {box.step.id: box.node for box in boxes}
            yield from (_Edge(nodes[n], box.node, "needs") for box in boxes for n in box.step.needs)
        else:
            in_order += boxes
        for box in boxes:
            yield from _edges(box.parts, box.step)
    yield from (_Edge(a.node, b.node, "next") for a, b in pairwise(in_order))
    if owner and owner.looped:
        repeated = [box for key in owner.looped for box in parts.get(key, ())]
        yield _Edge(repeated[-1].node, repeated[0].node, "loop")


def _one_line(value: object) -> str:
    if not isinstance(value, str):
        value = ", ".join(value) if isinstance(value, tuple) else json.dumps(plain(value))
    text = " ".join("".join(c if c.isprintable() else " " for c in value[:1000]).split())
    return text if len(text) <= _WIDTH else text[: _WIDTH - 3] + "..."


def _label(box: _Box) -> list[str]:
    details = (f"{key}: {_one_line(value)}" for key, value in box.details.items())
    return [f"{box.step.id} ({box.step.type})", *details]


def _text(flow: Flow, parts: dict[str, list[_Box]]) -> Iterator[str]:
    about = f": {_one_line(flow.spec.description)}" if flow.spec.description else ""
    yield _one_line(flow.name) + about
    yield from _text_parts(parts, "", ())


def _text_parts(parts: dict[str, list[_Box]], indent: str, loop: tuple[str, ...]) -> Iterator[str]:
    repeated = [key for key in loop if key in parts]
    for key, boxes in parts.items():
        yield f"{indent}{key}:"
        for box in boxes:
            yield f"{indent}  - {'  '.join(_label(box))}"
            yield from _text_parts(box.parts, indent + "    ", box.step.looped)
        if repeated and key == repeated[-1]:
            yield f"{indent}(loops back to {parts[repeated[0]][0].step.id})"


def _mermaid(parts: dict[str, list[_Box]]) -> Iterator[str]:
    yield "flowchart TD"
    yield from _mermaid_nodes(parts, "  ")
    arrows = {"next": "-->", "needs": "-->|needs|", "loop": "-.->|again|"}
    yield from (f"  {edge.source} {arrows[edge.kind]} {edge.target}" for edge in _edges(parts))


def _mermaid_nodes(parts: dict[str, list[_Box]], indent: str) -> Iterator[str]:
    for key, boxes in parts.items():
        role = "" if key in ("workflow", "body") else f"{key}: "
        for box in boxes:
            label = role + "<br/>".join(map(_escape, _label(box)))
            if box.parts:
                yield f'{indent}subgraph {box.node}["{label}"]'
                yield from _mermaid_nodes(box.parts, indent + "  ")
                yield f"{indent}end"
            else:
                yield f'{indent}{box.node}["{label}"]'


def _escape(text: str) -> str:
    """Mermaid's entity codes for all that could end a label or be read as markup."""
    return re.sub(r"[^\w .,:()=/+?!'-]", lambda match: f"#{ord(match[0])};", text)


def _json(flow: Flow, parts: dict[str, list[_Box]]) -> dict[str, Any]:
    return {
        "flow": flow.name,
        "description": flow.spec.description,
        "nodes": list(_json_nodes(parts, None)),
        "edges": [{"from": a, "to": b, "kind": kind} for a, b, kind in _edges(parts)],
    }


def _json_nodes(parts: dict[str, list[_Box]], parent: str | None) -> Iterator[dict[str, Any]]:
    for key, boxes in parts.items():
        for step, node, details, inner in boxes:
            place = {"node": node, "id": step.id, "type": step.type, "parent": parent, "part": key}
            yield place | plain(details)
            yield from _json_nodes(inner, node)
