"""Blocking work that must neither hold up the event loop nor be cut short."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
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
