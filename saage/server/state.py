"""What one server's routes and background tasks share."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Annotated, Any

from anyio import CapacityLimiter
from fastapi import Depends, Request

from saage.server.background import Duty
from saage.server.jobs import Jobs
from saage.server.live_runs import Watches
from saage.server.remote_runs import HandedRuns
from saage.server.run_list import SWEEP_SECONDS, Listing
from saage.server.settings import Settings
from saage.server.triggers.unattended import Unattended


class Site:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.listing = Listing()
        self.jobs = Jobs(settings, self.listing)
        self.unattended = Unattended(settings, self.jobs)
        self.watches = Watches(self.listing)
        self.handed = HandedRuns(self.listing)
        self.replays = CapacityLimiter(1)  # long logs take turns, and leave room for pages

    def background(self) -> list[Coroutine[Any, Any, None]]:
        """What runs for as long as the server does."""
        duties = (
            Duty.blocking("the list of runs", self.listing.sweep_if_wanted, SWEEP_SECONDS),
            Duty.blocking("reading ahead", self.watches.read_ahead, 5),
            Duty.blocking("handed-off runs", self.handed.refresh, 0.5),
        )
        return [*(duty.repeat() for duty in duties), *self.unattended.background()]


async def _site(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


ThisSite = Annotated[Site, Depends(_site)]
