"""Puts the server together: its routes, its guard, its refusals and its background tasks."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.staticfiles import StaticFiles

from saage import __version__
from saage.errors import UsageError
from saage.runs.ledger import DamagedLedger
from saage.server import pages, routes
from saage.server.access import MAX_REQUEST_BYTES, Guard
from saage.server.replies import Conflict, NotFound, refusal
from saage.server.state import Site
from saage.server.triggers import webhooks

_STATUSES: dict[type, int] = {
    NotFound: 404,
    FileNotFoundError: 404,  # a run that was pruned in the middle of a request
    Conflict: 409,
    DamagedLedger: 409,
}


def create_app(site: Site, token: str) -> FastAPI:
    app = FastAPI(
        title="saage",
        version=__version__,
        lifespan=_lifespan,
        openapi_url="/api/openapi.json",
        docs_url=None,  # these two pages load their scripts from another site
        redoc_url=None,
        # A traced address could hold the token.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.site = site
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_REQUEST_BYTES)
    app.add_middleware(Guard, settings=site.settings, token=token)
    app.include_router(routes.router)
    app.include_router(pages.router)
    app.include_router(webhooks.router)
    app.mount("/static", StaticFiles(packages=[("saage.server", "static")]))
    for kind in (UsageError, FileNotFoundError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(work) for work in app.state.site.background()]
    for task in tasks:
        task.add_done_callback(lambda done: done.cancelled() or done.result())  # logs a crash
    yield
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = refusal(request, error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        problems = (f"{'.'.join(map(str, p['loc'][:4]))}: {p['msg']}" for p in error.errors()[:10])
        return refusal(request, 422, "\n".join(problems))
    return refusal(request, _STATUSES.get(type(error), 422), str(error))
