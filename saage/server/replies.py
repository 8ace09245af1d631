"""Answers as JSON or as a page, and refusals as whichever was asked for."""

from __future__ import annotations

import json
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from saage.errors import UsageError
from saage.server.jinja import templates


class NotFound(UsageError):
    """There is no such flow, run or step."""


class Conflict(UsageError):
    """As the run stands, that cannot be done."""


def as_json(value: object, status: int = 200) -> Response:
    try:
        body = msgspec.json.encode(value)
    except UnicodeEncodeError:  # a lone surrogate, from a file name, a request or a model
        body = json.dumps(msgspec.to_builtins(value)).encode()
    return Response(body, status, media_type="application/json")


def as_page(template: str, status: int = 200, /, **values: Any) -> Response:
    page = templates().get_template(template).render(values)
    return HTMLResponse(page.encode(errors="replace"), status)


def refusal(request: Request, status: int, message: str) -> Response:
    if "text/html" in request.headers.get("accept", "") and request.method == "GET":
        response = as_page("refusal.html", status, status=status, message=message)
    else:
        response = as_json({"detail": message}, status)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
