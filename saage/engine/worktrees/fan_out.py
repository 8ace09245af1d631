"""`for_each` with `worktree`. Items start from one snapshot and merge in their order, so the
result does not depend on which of them finishes first."""

from __future__ import annotations

from typing import Any

from saage.engine.node import Hydrate, StepNode
from saage.engine.scope import Scope
from saage.engine.worktrees.isolation import Isolated, Queue
from saage.engine.worktrees.site import Site, behind_others
from saage.runs.records import StepFinished


class Line:
    def __init__(
        self, item: StepNode[Any, Any], hydrate: Hydrate, base: str | None, links: dict[str, str]
    ) -> None:
        self._node = Isolated(item, hydrate, Queue(base, links, self._wait))
        self._under_way: dict[str, None] = {}  # paths, in the order that they began
        self._stops: list[BaseException] = []

    @classmethod
    async def of(
        cls, scope: Scope, item: StepNode[Any, Any], hydrate: Hydrate, at_once: int
    ) -> Line:
        site = await Site.of(scope)
        links = site.links(scope, item.step.worktree.link)
        if at_once == 1:  # one at a time, each starts from what the last one left
            return cls(item, hydrate, None, links)
        effects = scope.effects.at(f"base[{scope.state.reopenings}]")
        return cls(item, hydrate, await site.snapshot(effects, links), links)

    async def run_in(self, scope: Scope) -> StepFinished:
        self._under_way[scope.prefix] = None
        try:
            record = await self._node.run_in(scope)
        except BaseException as stop:
            self._stops.append(stop)  # it keeps its place, for when the run is resumed
            raise
        del self._under_way[scope.prefix]
        return record

    async def _wait(self, scope: Scope) -> None:
        def is_behind() -> bool:
            return next(iter(self._under_way)) != scope.prefix

        await behind_others(scope, lambda: is_behind() and not self._stops)
        if is_behind():
            raise self._stops[0]
