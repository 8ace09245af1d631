"""Limits how many of a climb's experiments and evaluations run at once."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec.structs import replace

from saage.engine.gpus import steps_with_gpus
from saage.engine.scope import Scope
from saage.engine.worktrees.merge_target import notice_once, wait_while
from saage.runs import paths
from saage.runs.effect_kinds import Kind
from saage.shell.capacity import Load, Meter, room_for
from saage.shell.leftovers import mark_of
from saage.values import counted


class Slots:
    def __init__(self, size: int) -> None:
        self.size = size
        self._queue: list[object] = []

    @asynccontextmanager
    async def held(self, scope: Scope, *, has_begun: bool = False) -> AsyncIterator[None]:
        """Work from before a resume goes first, since its command may still be running."""
        self._queue.insert(0 if has_begun else len(self._queue), ticket := object())
        try:
            await wait_while(scope, lambda: self._queue.index(ticket) >= self.size)
            yield
        finally:
            self._queue.remove(ticket)


_LOAD = Kind("load", Load)


class EvaluationSlots:
    """Allows `max_concurrency` evaluations at once, or else as many as the machine has room for.

    It measures the load of the baseline's first evaluation or, if that was interrupted, of the
    next.
    """

    def __init__(self, climb: Scope, candidates: int, max_concurrency: int | None) -> None:
        self._place, self._candidates = climb.effects.at("load"), candidates
        self._is_fixed = bool(max_concurrency) or candidates == 1 or climb.run.hooks.is_test
        self._slots = Slots(max_concurrency or candidates)
        if not self._is_fixed:
            self._resize()

    @asynccontextmanager
    async def held(self, scope: Scope, *, has_begun: bool, is_first: bool) -> AsyncIterator[Scope]:
        """Yields the scope to evaluate in."""
        async with self._slots.held(scope, has_begun=has_begun):
            if self._is_fixed or has_begun or (self._place.effect and not is_first):
                yield scope
                return
            mark = mark_of(scope.effects)
            variables = {**scope.isolation.variables, mark: "1"}
            with Meter(mark, scope.environments.for_step) as meter:
                yield replace(scope, isolation=replace(scope.isolation, variables=variables))
            load = meter.load
            if any(paths.within(step, scope.path) for step in steps_with_gpus(scope.effects)):
                # `gpus` has its own queue, and a trainer's threads take any cores that are idle.
                load = replace(load, gpu=False, cores=min(load.cores, 1))
            self._place.record(_LOAD, load)
            self._resize()

    def _resize(self) -> None:
        if (load := self._place.recorded(_LOAD)) is None:
            self._slots.size = 1
            return
        room = room_for(load)
        size = self._slots.size = min(room.count or self._candidates, self._candidates)
        if size < self._candidates:
            text = f"{counted(size, 'evaluation')} at a time, since each {room.why}"
            advice = "set `max_concurrency` to change this"
            notice_once(self._place.at(f"told[{size}]"), f"{self._place.step}: {text}; {advice}")
