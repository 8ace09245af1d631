"""Keeps the local copies of remote runs up to date while someone is viewing them."""

from __future__ import annotations

import math
import time

from saage.errors import UsageError
from saage.remote.protocol import Unreachable
from saage.remote.remote_run import QUICK_SECONDS, RemoteRun, in_parallel, refresh
from saage.server.background import log
from saage.server.run_list import RunList

_REST_SECONDS = 5  # each refresh is an ssh login


class RemoteRuns:
    def __init__(self, listing: RunList) -> None:
        self._listing = listing
        self._refreshed_at = -math.inf
        self.problems: dict[str, str] = {}  # by run: why the last refresh of it failed

    def refresh(self) -> None:
        if time.monotonic() - self._refreshed_at > _REST_SECONDS and (
            ids := self._listing.take_remote_ids()
        ):
            in_parallel(self._refresh_one, list(ids))
            self._refreshed_at = time.monotonic()

    def _refresh_one(self, run_id: str) -> None:
        try:
            run = RemoteRun(self._listing.folder(run_id))
            seen = refresh(run, log, patience=QUICK_SECONDS)
            if isinstance(seen, Unreachable):
                raise seen
        except UsageError as error:
            self.problems[run_id] = str(error)
        else:
            self.problems.pop(run_id, None)
