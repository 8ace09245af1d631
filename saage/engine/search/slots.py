"""Lets only so many of a climb's branches do something at once, in the order that they ask."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from saage.engine.scope import Scope
from saage.engine.worktrees.merge_target import behind_others


class Slots:
    def __init__(self, size: int) -> None:
        self.size = size
        self._queue: list[object] = []

    @asynccontextmanager
    async def held(self, scope: Scope, *, has_begun: bool = False) -> AsyncIterator[None]:
        """Work that an earlier engine began goes first, since its command may be running."""
        self._queue.insert(0 if has_begun else len(self._queue), ticket := object())
        try:
            await behind_others(scope, lambda: self._queue.index(ticket) >= self.size)
            yield
        finally:
            self._queue.remove(ticket)
