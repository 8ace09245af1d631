"""Runs that were handed to another machine: keeps their copies fresh while someone is looking."""

from __future__ import annotations

import math
import time

from saage.errors import UsageError
from saage.remote import watching
from saage.remote.handed import HandedRun
from saage.remote.wire import Unreachable
from saage.server.duties import log
from saage.server.listing import Listing

_REST_SECONDS = 5  # each look is an ssh login


class HandedRuns:
    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._looked_at = -math.inf
        self.problems: dict[str, str] = {}  # by run: why the last look at it failed

    def refresh(self) -> None:
        if time.monotonic() - self._looked_at > _REST_SECONDS and (
            ids := self._listing.take_away()
        ):
            watching.at_once(self._look, list(ids))
            self._looked_at = time.monotonic()

    def _look(self, run_id: str) -> None:
        try:
            run = HandedRun(self._listing.folder(run_id))
            seen = watching.refresh(run, log, patience=watching.QUICK_SECONDS)
            if isinstance(seen, Unreachable):
                raise seen
        except UsageError as error:
            self.problems[run_id] = str(error)
        else:
            self.problems.pop(run_id, None)
