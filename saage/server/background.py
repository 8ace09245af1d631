"""Work that the server repeats for as long as it runs, and the server's log."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import NamedTuple

from saage.values import printable


def log(text: str) -> None:
    with suppress(OSError):  # a closed terminal must not stop the schedule
        print(f"{datetime.now():%Y-%m-%d %H:%M:%S} {printable(text)}", file=sys.stderr, flush=True)


class PeriodicTask(NamedTuple):
    name: str
    work: Callable[[], Awaitable[object]]
    pause: float

    @classmethod
    def blocking(cls, name: str, work: Callable[[], object], pause: float) -> PeriodicTask:
        return cls(name, partial(asyncio.to_thread, work), pause)

    async def repeat(self) -> None:
        """No error ends the task. An error that repeats is logged once."""
        logged = None
        while True:
            try:
                await self.work()
                logged = None
            except Exception as error:
                problem = str(error) or type(error).__name__
                if problem != logged:
                    log(f"{self.name}: {problem}; it will be tried again")
                logged = problem
            await asyncio.sleep(self.pause)
