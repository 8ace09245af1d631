"""What one server's routes and background tasks share."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Annotated, Any

from anyio import CapacityLimiter
from fastapi import Depends, Request

from saage.server.background import PeriodicTask
from saage.server.chat_apps.runner import chat_apps
from saage.server.jobs import Jobs
from saage.server.remote_refresh import RemoteRuns
from saage.server.run_list import SWEEP_SECONDS
from saage.server.settings import Settings
from saage.server.triggers.runner import TriggerRunner


class ServerState:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.jobs = Jobs(settings)
        self.flows, self.listing, self.runs = self.jobs.flows, self.jobs.listing, self.jobs.runs
        self.triggers = TriggerRunner(settings, self.flows)
        self.chat_apps = chat_apps(self.jobs)
        self.remote_runs = RemoteRuns(self.listing)
        self.replays = CapacityLimiter(1)  # one long log is replayed at a time, to keep pages quick

    def background(self) -> list[Coroutine[Any, Any, None]]:
        """The work that continues for as long as the server does."""
        tasks = (
            PeriodicTask.blocking("the list of runs", self.listing.sweep_if_wanted, SWEEP_SECONDS),
            PeriodicTask.blocking("reading ahead", self.runs.read_ahead, 5),
            PeriodicTask.blocking("handed-off runs", self.remote_runs.refresh, 0.5),
        )
        apps = (app.run() for app in self.chat_apps)
        return [*(task.repeat() for task in tasks), *apps, *self.triggers.background()]


async def _state(request: Request) -> ServerState:
    state: ServerState = request.app.state.saage
    return state


State = Annotated[ServerState, Depends(_state)]
