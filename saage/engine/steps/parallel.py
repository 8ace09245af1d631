"""`parallel`: steps at once, each after the siblings that it `needs`."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from graphlib import TopologicalSorter
from typing import Any

from msgspec.structs import replace

from saage.engine.branches import Branch, run_branches
from saage.engine.node import Hydrate, StepNode
from saage.engine.outcome import Outcome
from saage.engine.scope import Scope
from saage.engine.store import Store
from saage.engine.verdicts import outcome_of
from saage.runs.records import StepFinished
from saage.spec import steps


class Node(StepNode[steps.Parallel, int]):
    def __init__(self, step: steps.Parallel, hydrate: Hydrate) -> None:
        super().__init__(step, hydrate)
        self._nodes = {child.id: hydrate(child) for child in _join_order(step.body)}
        needed = {need for child in step.body for need in child.needs}
        for step_id, node in self._nodes.items():
            node.concurrent = True
            node.gives_verdict = step_id not in needed

    def render(self, scope: Scope) -> int:
        return scope.count("max_concurrency", self.step.max_concurrency, least=1)

    async def perform(self, scope: Scope, limit: int) -> Outcome:
        graph = _Graph(scope, self._nodes)
        try:
            await run_branches(scope.effects.recorder, graph.next_branch, limit, past_gates=True)
        finally:
            for step_id in filter(graph.layers.__contains__, self._nodes):
                scope.store.absorb(graph.layers[step_id])
        records = [graph.records[step_id] for step_id in self._nodes]
        ran = [record for record in records if record.status != "skipped"]
        deciding = [r for r in ran if self._nodes[r.id].gives_verdict or r.stops]
        outcome = outcome_of(scope, records, deciding)
        outcome.causes += tuple(graph.records[step_id].path for step_id in graph.blocked)
        return outcome


class _Graph:
    """One run of a `parallel`. A branch sees the store as it was, plus all that it needs."""

    def __init__(self, scope: Scope, nodes: dict[str, StepNode[Any, Any]]) -> None:
        self._scope, self._nodes = scope, nodes
        self._place = {step_id: place for place, step_id in enumerate(nodes)}
        self._sorter = TopologicalSorter({i: node.step.needs for i, node in nodes.items()})
        self._sorter.prepare()
        self._ready: list[tuple[bool, int, str]] = []
        self._upstream: dict[str, set[str]] = {}
        self.layers: dict[str, Store] = {}
        self.records: dict[str, StepFinished] = {}
        self.blocked: dict[str, None] = {}

    def next_branch(self) -> Branch | None:
        for step_id in self._sorter.get_ready():
            # On resume, branches that were running get their slots back first.
            is_new = self._scope.started(self._nodes[step_id].path_in(self._scope)) is None
            heapq.heappush(self._ready, (is_new, self._place[step_id], step_id))
        return self._run(heapq.heappop(self._ready)[2]) if self._ready else None

    async def _run(self, step_id: str) -> None:
        node, needs = self._nodes[step_id], self._nodes[step_id].step.needs
        self._upstream[step_id] = set(needs).union(*(self._upstream[need] for need in needs))
        seen = Store(self._scope.store)
        for need in sorted(self._upstream[step_id], key=self._place.__getitem__):
            seen.absorb(self.layers[need])
        self.layers[step_id] = Store(seen)
        if any(self.records[need].stops or need in self.blocked for need in needs):
            self.blocked[step_id] = None
        rejection = self._scope.rejection.among(len(self._nodes))
        scope = replace(self._scope, store=self.layers[step_id], rejection=rejection)
        self.records[step_id] = await node.run_in(scope, is_blocked=step_id in self.blocked)
        self._sorter.done(step_id)


def _join_order(body: Sequence[steps.Step]) -> Iterable[steps.Step]:
    """Written order, except that a step comes after those that it needs."""
    place = {step.id: number for number, step in enumerate(body)}
    sorter = TopologicalSorter(
        {place[step.id]: map(place.__getitem__, step.needs) for step in body}
    )
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        number = heapq.heappop(ready)
        sorter.done(number)
        yield body[number]
