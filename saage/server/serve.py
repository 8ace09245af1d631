"""Listens, says where, and serves until it is stopped."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from urllib.parse import quote

import uvicorn
from msgspec.structs import replace

from saage.errors import UsageError
from saage.server.access import TOKEN_VARIABLE, saved_token, take_token_from_environment
from saage.server.app import create_app
from saage.server.pages import home
from saage.server.settings import Settings
from saage.server.state import Site


def serve(settings: Settings, say: Callable[[str], None]) -> None:
    with open(os.devnull) as nothing:  # or ssh would ask for a password where nobody is looking
        os.dup2(nothing.fileno(), 0)
    chosen = take_token_from_environment()
    token = chosen or saved_token()
    with _listen(settings.host, settings.port) as listener:
        address, port = listener.getsockname()[:2]
        site = Site(replace(settings, port=port))
        config = uvicorn.Config(
            create_app(site, token),
            access_log=False,  # the start-up link holds the token
            log_level="warning",
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=5,
        )
        # A service's output is a log, and its owner knows the token.
        way_in = f" with the token in {TOKEN_VARIABLE}" if chosen else f"?token={quote(token)}"
        greeting = f"saage is serving at {site.settings.address}/{way_in}"
        if not address.startswith(("127.", "::1")):
            greeting += (
                "\nwarning: other machines can reach it, and plain HTTP does not hide the token"
            )
        # So that the first visit does not wait. A fault shows then, and must not stop triggers.
        with suppress(Exception):
            site.watches.read_ahead()
            home(site)
        sys.setswitchinterval(0.001)  # a thread that folds a long ledger must let the others in
        _Server(config, partial(say, greeting)).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()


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
