"""Work that the server repeats for as long as it runs, and the log that tells of it."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import NamedTuple

from saage.runs.narration import printable


def log(text: str) -> None:
    with suppress(OSError):  # a closed terminal must not stop the schedule
        print(f"{datetime.now():%Y-%m-%d %H:%M:%S} {printable(text)}", file=sys.stderr, flush=True)


class Duty(NamedTuple):
    name: str
    work: Callable[[], Awaitable[object]]
    pause: float

    @classmethod
    def blocking(cls, name: str, work: Callable[[], object], pause: float) -> Duty:
        return cls(name, partial(asyncio.to_thread, work), pause)

    async def repeat(self) -> None:
        """No fault ends a duty. One that goes on is told once."""
        told = None
        while True:
            try:
                await self.work()
                told = None
            except Exception as error:
                if told != (told := str(error) or type(error).__name__):
                    log(f"{self.name}: {told}; it will be tried again")
            await asyncio.sleep(self.pause)
