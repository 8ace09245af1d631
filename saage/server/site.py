"""What one server's routes and background tasks share."""

from __future__ import annotations

from typing import Annotated

from fastapi import Depends, Request

from saage.server.jobs import Jobs
from saage.server.settings import Settings


class Site:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.jobs = Jobs(settings)
        self.is_closing = False  # streams end when they see it


async def _site(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


ThisSite = Annotated[Site, Depends(_site)]
