"""Runs that were handed to another machine: keeps their copies fresh while someone is looking."""

from __future__ import annotations

import math
import time

from saage.errors import UsageError
from saage.remote import status
from saage.remote.connection import Unreachable
from saage.remote.remote_run import RemoteRun
from saage.server.background import log
from saage.server.run_list import Listing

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
            status.at_once(self._look, list(ids))
            self._looked_at = time.monotonic()

    def _look(self, run_id: str) -> None:
        try:
            run = RemoteRun(self._listing.folder(run_id))
            seen = status.refresh(run, log, patience=status.QUICK_SECONDS)
            if isinstance(seen, Unreachable):
                raise seen
        except UsageError as error:
            self.problems[run_id] = str(error)
        else:
            self.problems.pop(run_id, None)
