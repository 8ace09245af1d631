"""Runs a coroutine for a caller who has no event loop to spare, and stops it on a signal."""

from __future__ import annotations

import asyncio
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped the run. Its commands have ended, and it can be resumed."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.signal_number = signal_number


def blocking(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        task: Future[asyncio.Task[Any] | None] = Future()

        async def main() -> T:
            task.set_result(asyncio.current_task())
            if received:
                raise asyncio.CancelledError
            return await function(*args, **kwargs)

        def stop() -> None:
            if task.done() and (running := task.result()) and not running.done():
                running.get_loop().call_soon_threadsafe(running.cancel)

        with _on_signals(stop) as received:
            try:
                return _run(main)
            except asyncio.CancelledError:
                if received:
                    raise Interrupted(received[0]) from None
                raise

    call.__name__ = call.__qualname__ = function.__name__.removesuffix("_async")
    return call


def _run(main: Callable[[], Coroutine[Any, Any, T]]) -> T:
    if asyncio._get_running_loop() is None:
        return asyncio.run(main())
    with ThreadPoolExecutor(1) as thread:  # a notebook's thread has a loop running already
        return thread.submit(lambda: asyncio.run(main())).result()


@contextmanager
def _on_signals(stop: Callable[[], None]) -> Iterator[list[int]]:
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        received.append(number)
        stop()

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    earlier = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
