"""Who may use the server: the token, and checks against other sites and their pages."""

from __future__ import annotations

import hmac
import ipaddress
import os
import secrets
import shlex
import socket
from contextlib import suppress
from urllib.parse import quote, urlencode, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from saage.config import saage_home
from saage.errors import UsageError
from saage.server.replies import refusal
from saage.server.settings import Settings

TOKEN_VARIABLE = "SAAGE_SERVER_TOKEN"
MAX_REQUEST_BYTES = 1024 * 1024

_WITHOUT_TOKEN = ("/static/", "/hooks/")  # a webhook is signed instead
_COOKIE_SECONDS = 30 * 86400
_HEADERS = {
    # The charts and bars of saage.views carry style attributes, which can load nothing here.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; style-src-attr 'unsafe-inline'; "
        "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def take_token_from_environment() -> str:
    """Returns "" if it is not set. The variable is removed, so that no job inherits it."""
    return os.environ.pop(TOKEN_VARIABLE, "").strip()


def saved_token() -> str:
    """Created on first use. It survives restarts, so open pages stay signed in."""
    path = saage_home() / "server.token"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+", errors="replace") as file:
            if os.name == "posix" and path.stat().st_mode & 0o077:
                raise UsageError(
                    f"{path} is open to other users; for a new token, run: "
                    f"rm {shlex.quote(str(path))}"
                )
            if not (token := file.read().strip()):
                file.write(token := secrets.token_hex(24))
            return token
    except OSError as error:
        raise UsageError(
            f"cannot keep the token in {path}: {error.strerror}; set {TOKEN_VARIABLE}"
        ) from None


class Guard:
    """Checks every request, so that a new route needs the token unless it is named here."""

    def __init__(self, app: ASGIApp, settings: Settings, token: str) -> None:
        self._app, self._token = app, token
        self._cookie = hmac.new(_bytes(token), b"cookie", "sha256").hexdigest()
        names = ("localhost", socket.gethostname(), settings.host, *settings.allowed_hosts)
        self._names = {_name_in(name) for name in names} - {""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        answer = self._intercept(Request(scope)) or self._app
        return await answer(scope, receive, send_with_headers)

    def _intercept(self, request: Request) -> Response | None:
        host, path = request.headers.get("host", ""), request.scope["path"]
        if not self._is_ours(_name_in(host)):
            hint = "add its name to `allowed_hosts` in server.yaml"
            return refusal(request, 403, f"this server is not known as {host[:100]!r}; {hint}")
        if request.headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return refusal(request, 403, "the request came from a page of another site")
        if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
            return refusal(request, 413, "the body is over 1 MiB")  # Starlette's is not JSON
        if path.startswith(_WITHOUT_TOKEN):
            return None
        # Browsers share cookies between ports, and two servers must not overwrite each other's.
        cookie = f"saage-{request.scope['server'][1]}"
        if "token" in request.query_params and not path.startswith("/api/"):
            return self._sign_in(request, cookie)
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and is_secret(bearer.strip(), self._token):
            return None
        if is_secret(request.cookies.get(cookie, ""), self._cookie):
            return None
        return refusal(request, 401, "this needs the server's token")

    def _sign_in(self, request: Request, cookie: str) -> Response:
        """Swap the token in the address for a cookie."""
        if not is_secret(request.query_params["token"].strip(), self._token):
            return refusal(request, 401, "that is not the server's token")
        query = urlencode(
            [pair for pair in request.query_params.multi_items() if pair[0] != "token"]
        )
        place = "/" + quote(request.scope["path"].lstrip("/"))  # `//name` would be another site
        response = RedirectResponse(f"{place}?{query}" if query else place, 303)
        # Lax, so that a link in a message opens signed in. The Origin check guards every POST.
        is_secure = request.scope["scheme"] == "https"
        response.set_cookie(
            cookie, self._cookie, _COOKIE_SECONDS, httponly=True, samesite="lax", secure=is_secure
        )
        return response

    def _is_ours(self, name: str) -> bool:
        """Guards against DNS rebinding, which needs a name. So any IP address is accepted."""
        with suppress(ValueError):
            ipaddress.ip_address(name)
            return True
        return name in self._names


def _name_in(host: str) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{host}").hostname or ""
    return ""


def is_secret(given: str, secret: str) -> bool:
    return hmac.compare_digest(_bytes(given), _bytes(secret))


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
