"""Answers as JSON, and refusals."""

from __future__ import annotations

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from saage.errors import UsageError


class NotFound(UsageError):
    """There is no such flow, run or step."""


def as_json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def refusal(request: Request, status: int, message: str) -> Response:
    message = message.encode(errors="replace").decode()  # it may quote half a character
    response = as_json({"detail": message}, status)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
