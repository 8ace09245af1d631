"""Builds JSON and HTML responses, including those for errors."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any
from urllib.parse import urlencode

import msgspec
from fastapi import Header
from jinja2 import ChoiceLoader, Environment, PackageLoader
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from saage.config.provider import provider_types
from saage.errors import UsageError
from saage.runs.narration import label
from saage.values import cost, counted, duration, head_and_tail, one_line
from saage.views.report_html import environment
from saage.views.transcript import pretty

_SHOWN_CHARS = 40_000  # of one value; the API has the whole

# The `data-version` of each part that the browser has already, and that need not be made again.
Have = Annotated[str, Header(alias="Saage-Have")]


class NotFound(UsageError):
    """There is no such flow, run or step."""


class Conflict(UsageError):
    """The request is not possible in the run's current state."""


def as_json(value: object, status: int = 200) -> Response:
    try:
        body = msgspec.json.encode(value)
    except UnicodeEncodeError:  # a lone surrogate, from a file name, a request or a model
        body = json.dumps(msgspec.to_builtins(value)).encode()
    return Response(body, status, media_type="application/json")


def as_page(template: str, status: int = 200, /, **values: Any) -> Response:
    page = templates().get_template(template).render(values)
    return HTMLResponse(page.encode(errors="replace"), status)


def refusal(
    request: Request, status: int, message: str, fields: Mapping[str, str] | None = None
) -> Response:
    """`fields` maps each invalid field of the request to its lines of `message`."""
    if "text/html" in request.headers.get("accept", "") and request.method == "GET":
        asked = request.query_params.multi_items()  # signing in leads on to what was asked for
        response = as_page("refusal.html", status, status=status, message=message, asked=asked)
    else:
        response = as_json({"detail": message, **({"fields": fields} if fields else {})}, status)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


@cache
def templates() -> Environment:
    """The pages' templates, which share the report's macros and filters."""
    shared = environment()
    shared.loader = ChoiceLoader([PackageLoader("saage.server"), PackageLoader("saage.views")])
    shared.auto_reload = False
    whole = shared.filters["text"]
    shared.filters.update(
        text=lambda value: head_and_tail(whole(value), _SHOWN_CHARS),
        brief=lambda value: one_line(whole(pretty(value, indent=None)[:300])),
        number="{:,}".format,
        duration=duration,
        cost=cost,
        counted=counted,
        label=label,
        ago=_ago,
        when=lambda at: time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at)),
    )
    shared.globals.update(query=_query, now=time.time, provider_types=provider_types())
    return shared


def _ago(at: float) -> str:
    seconds = time.time() - at
    if seconds > 7 * 86400:
        return time.strftime("%Y-%m-%d", time.localtime(at))
    units = (("d", 86400), ("h", 3600), ("min", 60))
    return next((f"{seconds // n:.0f} {unit} ago" for unit, n in units if seconds >= n), "just now")


def _query(**values: Any) -> str:
    return "?" + urlencode({key: value for key, value in values.items() if value}, safe="[]/:")
