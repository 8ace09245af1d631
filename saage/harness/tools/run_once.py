"""Ways to run a tool's work: off the event loop, and under an intent."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

from saage.harness.tools.base import ToolContext, ToolError
from saage.runs.effect_kinds import Kind

T = TypeVar("T")
CALL = Kind("call", str)  # the name of the tool


async def in_thread(work: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, work that was given up does not keep the process from ending."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except StopIteration as error:  # asyncio cannot carry it, and would wait for ever
                future.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return await asyncio.wrap_future(future)


async def at_most_once(ctx: ToolContext, name: str, perform: Callable[[], Awaitable[str]]) -> str:
    """For a call whose effect cannot be looked up afterwards."""
    if ctx.effects.intent(CALL) is not None:
        raise outcome_unknown(name)
    await ctx.effects.intend(CALL, name)
    return await perform()


def outcome_unknown(what: str) -> ToolError:
    return ToolError(
        f"the run stopped while {what} was under way, so its outcome is unknown. It was not"
        " repeated. Check whether it took effect before you try it again."
    )
