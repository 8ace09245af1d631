"""Runs branches concurrently. When one must stop, the running ones finish first."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from saage.errors import Halt
from saage.runs.effects import TimeUp
from saage.runs.inbox import Subject
from saage.runs.recorder import Recorder

Branch = Coroutine[Any, Any, object]


class Paused(BaseException):
    """The run is paused until a person answers a gate or an agent's question."""


class GateWaits:
    """Tracks the branches that are waiting at a gate, or behind a branch that may be at one."""

    def __init__(self) -> None:
        self.paused: set[str] = set()  # the paths of the gates that paused the run
        self.gates: set[Subject] = set()  # the answers that they wait for
        self.queued: set[Callable[[], bool]] = set()  # each is true while its branch is blocked

    def is_complete(self, recorder: Recorder) -> bool:
        """Whether every branch waits, and none of them has an answer to pick up."""
        stuck = len(self.gates) + sum(is_held_up() for is_held_up in self.queued)
        inbox = recorder.folder.inbox
        return stuck >= recorder.branches and not any(answer in inbox for answer in self.gates)


async def run_branches(
    recorder: Recorder,
    next_branch: Callable[[], Branch | None],
    limit: int,
    past_gates: bool = False,
) -> None:
    """Run up to `limit` branches at once. `next_branch` returns None while nothing can start.

    With `past_gates`, a paused branch frees its slot for one that has not started.
    """
    running: set[asyncio.Task[object]] = set()
    done: asyncio.Queue[asyncio.Task[object]] = asyncio.Queue()
    stops: list[BaseException] = []
    may_start = True
    extra = 0  # what has been added to `recorder.branches`, which counts the caller already
    try:
        while True:
            while may_start and len(running) < limit and (branch := next_branch()):
                task = asyncio.create_task(branch)
                task.add_done_callback(done.put_nowait)
                running.add(task)
            if not running:
                break
            recorder.branches += len(running) - 1 - extra
            extra = len(running) - 1
            task = await done.get()
            running.remove(task)
            if stop := task.exception():
                stops.append(stop)
                may_start &= past_gates and isinstance(stop, Paused)
    finally:
        try:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
        finally:
            recorder.branches -= extra
    if stops:
        raise min(stops, key=_urgency)


def _urgency(stop: BaseException) -> int:
    """Lower is more urgent. An unexpected exception comes first."""
    kinds = (Halt, TimeUp, Paused)
    return next((rank for rank, kind in enumerate(kinds, 1) if isinstance(stop, kind)), 0)
