"""A step's waits for its model's provider. They are on record, and count toward no timeout."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from saage.providers.base import Waits
from saage.runs.effect_kinds import PAUSE
from saage.runs.effects import Effects


class StepWaits(Waits):
    is_patient = True

    def __init__(self, call: Effects) -> None:
        self._call = call
        self._is_paused = False

    async def sleep(self, seconds: float) -> None:
        await self._call.pause(seconds)

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        if self._is_paused:
            yield
            return
        place, self._is_paused = self._call.at("pause"), True
        place.write_intent(PAUSE, "")
        try:
            yield
        finally:
            self._is_paused = False
            place.abandon()

    def tell_of_outage(self, text: str) -> None:
        if not (place := self._call.at("pause")).intent(PAUSE):
            place.write_intent(PAUSE, text)
