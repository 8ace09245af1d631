"""Progress on a terminal: lines scroll above an area that shows what is running now."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import click

from saage.cli.output import is_foreground, styled
from saage.runs.history import History
from saage.runs.narration import Line
from saage.runs.records import Record
from saage.views.tree import Activity

if TYPE_CHECKING:
    from saage.cli.live_area import LiveArea

_FRAME_SECONDS = 0.1
_AREA_AFTER_SECONDS = 0.5  # a run that is over by then never imports rich


class LiveView:
    """Paints on its own thread, so that the terminal and the engine never wait for each other."""

    def __init__(self, shown: bool) -> None:
        self._shown = shown and os.environ.get("TERM") not in ("dumb", "unknown")
        self._lines: deque[Line] = deque()
        self._area: LiveArea | None = None
        self._screen = threading.Lock()
        self._is_paused = False
        self._stopping = threading.Event()
        self._painter = threading.Thread(target=self._keep_painting, daemon=True)

    def start(self, history: History) -> None:
        self._history, self._activity = history, Activity(history)
        self._clock_origin = time.monotonic() - history.clock
        self._area_from = time.monotonic() + _AREA_AFTER_SECONDS
        if self._painter.ident is None:
            self._painter.start()

    def show(self, record: Record, lines: Iterable[Line]) -> None:
        self._lines.extend(lines)
        if self._shown:
            self._activity.apply(record)

    def stop(self) -> None:
        self._stopping.set()
        with self._screen:
            self._paint(with_area=False)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop drawing, so that a prompt can use the terminal. New lines are shown afterwards."""
        with self._screen:
            self._is_paused = True
            self._paint(with_area=False)
        try:
            yield
        finally:
            self._is_paused = False

    def _keep_painting(self) -> None:
        while not self._stopping.wait(_FRAME_SECONDS):
            with self._screen:
                if not (self._is_paused or self._stopping.is_set()):
                    self._paint(with_area=self._shown and time.monotonic() > self._area_from)

    def _paint(self, with_area: bool) -> None:
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        with suppress(OSError):  # the terminal may be gone; the run continues
            if not is_foreground(sys.stderr):
                self._area = None  # the foreground job now owns the screen
            elif with_area:
                if self._area is None:
                    from saage.cli.live_area import LiveArea

                    self._area = LiveArea()
                now = time.monotonic() - self._clock_origin
                self._area.draw(lines, self._activity, self._history.usage, now)
                return
            elif self._area is not None:
                self._area.erase()
                self._area = None
            if lines:
                click.echo("\n".join(map(styled, lines)), err=True)
