"""What one server's routes and background tasks share."""

from __future__ import annotations

from typing import Annotated

from anyio import CapacityLimiter
from fastapi import Depends, Request

from saage.server.jobs import Jobs
from saage.server.listing import Listing
from saage.server.settings import Settings
from saage.server.triggers.unattended import Unattended
from saage.server.watching import Watches


class Site:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.listing = Listing()
        self.jobs = Jobs(settings, self.listing)
        self.unattended = Unattended(settings, self.jobs)
        self.watches = Watches(self.listing)
        self.replays = CapacityLimiter(1)  # long logs take turns, and leave room for pages
        self.is_closing = False  # streams end when they see it


async def _site(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


ThisSite = Annotated[Site, Depends(_site)]
