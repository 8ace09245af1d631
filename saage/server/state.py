"""What one server's routes and background tasks share."""

from __future__ import annotations

import math
import time
from collections.abc import Coroutine
from typing import Annotated, Any

from anyio import CapacityLimiter
from fastapi import Depends, Request

from saage.errors import UsageError
from saage.remote.remote_run import refresh_quickly
from saage.server.background import PeriodicTask, log
from saage.server.chat_apps.runner import chat_apps
from saage.server.jobs import Jobs
from saage.server.run_list import SWEEP_SECONDS
from saage.server.settings import Settings
from saage.server.triggers.runner import TriggerRunner

_REMOTE_SECONDS = 5  # between refreshes, each of which is an ssh login


class ServerState:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.jobs = Jobs(settings)
        self.flows, self.listing, self.runs = self.jobs.flows, self.jobs.listing, self.jobs.runs
        self.triggers = TriggerRunner(settings, self.flows)
        self.chat_apps = chat_apps(self.jobs)
        self.remote_errors: dict[str, UsageError | None] = {}  # of each run's last refresh
        self._refreshed_at = -math.inf
        self.replays = CapacityLimiter(1)  # one long log is replayed at a time, to keep pages quick

    def background(self) -> list[Coroutine[Any, Any, None]]:
        """The work that continues for as long as the server does."""
        tasks = (
            PeriodicTask.blocking("the list of runs", self.listing.sweep_if_wanted, SWEEP_SECONDS),
            PeriodicTask.blocking("reading ahead", self.runs.read_ahead, 5),
            PeriodicTask.blocking("remote runs", self._refresh_remote_runs, 0.5),
        )
        apps = (app.run() for app in self.chat_apps)
        return [*(task.repeat() for task in tasks), *apps, *self.triggers.background()]

    def _refresh_remote_runs(self) -> None:
        """Update the local copies of those that someone is viewing."""
        is_due = time.monotonic() - self._refreshed_at > _REMOTE_SECONDS
        if is_due and (ids := self.listing.take_remote_ids()):
            self.remote_errors |= refresh_quickly(ids, log)
            self._refreshed_at = time.monotonic()


async def _state(request: Request) -> ServerState:
    state: ServerState = request.app.state.saage
    return state


State = Annotated[ServerState, Depends(_state)]
