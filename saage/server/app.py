"""Puts the server together, and serves until it is stopped."""

from __future__ import annotations

import asyncio
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from urllib.parse import quote

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.staticfiles import StaticFiles

from saage import __version__
from saage.errors import UsageError
from saage.runs.ledger import DamagedLedger
from saage.server import routes
from saage.server.access import (
    MAX_REQUEST_BYTES,
    TOKEN_VARIABLE,
    Guard,
    saved_token,
    take_token_from_environment,
)
from saage.server.pages import changes, chat, home, run
from saage.server.replies import Conflict, NotFound, refusal
from saage.server.settings import Settings
from saage.server.state import ServerState
from saage.server.triggers import webhooks

_STATUSES: dict[type, int] = {
    NotFound: 404,
    FileNotFoundError: 404,  # a run that was pruned in the middle of a request
    Conflict: 409,
    DamagedLedger: 409,
}


def serve(settings: Settings, say: Callable[[str], None]) -> None:
    with open(os.devnull) as nothing:  # or ssh would ask for a password where nobody is looking
        os.dup2(nothing.fileno(), 0)
    chosen = take_token_from_environment()
    token = chosen or saved_token()
    with _listen(settings.host, settings.port) as listener:
        address, port = listener.getsockname()[:2]
        state = ServerState(replace(settings, port=port))
        # A token from the environment is not printed, since a service's output is logged.
        sign_in = f" with the token in {TOKEN_VARIABLE}" if chosen else f"?token={quote(token)}"
        greeting = f"saage is serving at {state.settings.address}/{sign_in}"
        if not address.startswith(("127.", "::1")):
            greeting += (
                "\nwarning: other machines can reach it, and plain HTTP does not hide the token"
            )
        # Warm up for the first visit. An error will show then, and must not stop triggers.
        with suppress(Exception):
            state.runs.read_ahead()
            home.home(state)
        sys.setswitchinterval(0.001)  # a thread that folds a long ledger must let the others in
        config = uvicorn.Config(
            _create_app(state, token, partial(say, greeting)),
            access_log=False,  # the start-up link contains the token
            log_level="warning",
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=5,
        )
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(
            f"cannot listen on {host}, port {port}: {error}. Choose another with --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _create_app(state: ServerState, token: str, on_ready: Callable[[], None]) -> FastAPI:
    app = FastAPI(
        title="saage",
        version=__version__,
        lifespan=lambda _: _running(state, on_ready),
        openapi_url="/api/openapi.json",
        docs_url=None,  # these two pages load their scripts from another site
        redoc_url=None,
        # A traced address could hold the token.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.saage = state
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_REQUEST_BYTES)
    app.add_middleware(Guard, settings=state.settings, token=token)
    app.include_router(routes.router)
    for pages in (home, run, changes, chat):
        app.include_router(pages.router, include_in_schema=False)
    app.include_router(webhooks.router(state.triggers.dispatchers, state.triggers.secrets))
    app.mount("/static", StaticFiles(packages=[("saage.server", "static")]))
    for kind in (UsageError, FileNotFoundError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    return app


@asynccontextmanager
async def _running(state: ServerState, on_ready: Callable[[], None]) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(work) for work in state.background()]
    for task in tasks:
        task.add_done_callback(lambda done: done.cancelled() or done.result())  # logs a crash
    on_ready()  # the socket is listening already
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
        error = UsageError.of(*(_misfit(each["loc"], each["msg"]) for each in error.errors()[:10]))
    status = _STATUSES.get(type(error), 422)
    if isinstance(error, UsageError):
        return refusal(request, status, error.web, error.fields)
    return refusal(request, status, str(error))


def _misfit(place: Sequence[object], problem: str) -> UsageError:
    names = [str(name) for name in place[:4]]
    return UsageError(f"{'.'.join(names)}: {problem}", field=".".join(names[1:3]))
