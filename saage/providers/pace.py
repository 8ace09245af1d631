"""Spaces a run's calls to one model, so that they back off together and find its rate limit."""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic

from saage.config import Retry
from saage.providers.base import Waits
from saage.providers.errors import CallError
from saage.values import seconds

LONGEST_WAIT = 3600  # a longer Retry-After is not waited for between attempts
_LOOK_SECONDS = 0.25  # how soon a waiting call notices that things have changed


class Pace:
    """While the model answers, calls start at once. After a failure, they start one at a time."""

    def __init__(self, retry: Retry) -> None:
        self._retry = retry
        self._base, self._longest = seconds(retry.base_delay), seconds(retry.max_delay)
        self._queue = asyncio.Lock()
        self._in_flight = 0
        self._interval = 0.0  # between starts: what its rate limit seems to allow
        self._successes = self._failures = 0  # in a row
        self._error: CallError | None = None
        self._started_at = self._failed_at = self._held_until = -math.inf

    @property
    def is_down(self) -> bool:
        """Whether the calls, between them, have spent the attempts that each one has."""
        return self._failures >= self._retry.max_attempts

    def delay(self, failures: int) -> float:
        return min(self._base * 2.0 ** min(failures - 1, 60), self._longest) if failures else 0.0

    @asynccontextmanager
    async def attempt(self, waits: Waits) -> AsyncIterator[None]:
        """Waits for its turn, and fails too if another call finds the model down meanwhile."""
        if self._queue.locked() or self._seconds_left() > 0:
            await self._wait(waits)
        began = self._started_at = monotonic()
        self._in_flight += 1
        try:
            yield
        except CallError as error:
            if error.kind == "outage":
                self._slow_down(error, began)
            raise
        else:
            self._speed_up()
        finally:
            self._in_flight -= 1

    def _seconds_left(self) -> float:
        gap = max(self._interval, self.delay(self._failures) / 2)
        return max(self._held_until, self._started_at + gap) - monotonic()

    async def _wait(self, waits: Waits) -> None:
        came = monotonic()
        with waits.off_the_clock():
            async with self._queue:
                while (left := self._seconds_left()) > 0:
                    is_too_long = left > self._longest and not waits.is_patient
                    if self.is_down and self._error and (self._failed_at > came or is_too_long):
                        raise self._error.with_traceback(None)
                    await waits.sleep(min(left, _LOOK_SECONDS))

    def _slow_down(self, error: CallError, began: float) -> None:
        if error.wait <= LONGEST_WAIT:
            self._held_until = max(self._held_until, monotonic() + error.wait)
        if began < self._failed_at:
            return  # it was sent before the last change of pace, so it says nothing of that
        self._error, self._failed_at, self._successes = error, monotonic(), 0
        if error.status == 429 and not self._failures:
            self._interval = min(max(self._interval * 2, self._base / 8), self._longest)
        # A model that is still answering other calls is only busy.
        self._failures += error.status != 429 or self._in_flight == 1

    def _speed_up(self) -> None:
        """Slowly at first, since the limit is near; then faster, since it may have gone."""
        self._successes, self._failures = self._successes + 1, 0
        self._interval *= max(1 - self._successes / 100, 0.5)
        if self._interval < self._base / 1000:
            self._interval = 0.0
