"""Blocking work on a thread, so that it does not hold up the event loop."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def to_its_end(
    work: Callable[..., T],
    *args: object,
    on_cancel: Callable[[asyncio.CancelledError], object] | None = None,
) -> T:
    """Run `work` in a thread. A cancellation waits for it, and is then raised or handed over."""
    future = asyncio.get_running_loop().run_in_executor(None, work, *args)
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as stop:
            cancelled = stop
    if cancelled is not None:
        if on_cancel is None:
            future.exception()  # asyncio would log one that nobody has looked at
            raise cancelled
        on_cancel(cancelled)
    return future.result()


async def in_daemon_thread(work: Callable[[], T]) -> T:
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
