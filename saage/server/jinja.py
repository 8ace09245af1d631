"""The pages' templates. They escape everything, and share the report's macros and filters."""

from __future__ import annotations

import time
from functools import cache
from typing import Any, get_args
from urllib.parse import urlencode

from jinja2 import ChoiceLoader, Environment, PackageLoader

from saage.config import ProviderType
from saage.runs.narration import cost, counted, duration, label
from saage.values import head_and_tail
from saage.views.page import environment
from saage.views.transcript import as_text

_SHOWN_CHARS = 40_000  # of one value; the API has the whole


@cache
def templates() -> Environment:
    shared = environment()
    shared.loader = ChoiceLoader([PackageLoader("saage.server"), PackageLoader("saage.views")])
    shared.auto_reload = False
    whole = shared.filters["text"]
    shared.filters.update(
        text=lambda value: head_and_tail(whole(value), _SHOWN_CHARS),
        brief=lambda value: " ".join(whole(as_text(value, indent=None)[:300]).split()),
        typed=lambda value: "" if value is None else as_text(value, indent=None),
        number="{:,}".format,
        duration=duration,
        cost=cost,
        counted=counted,
        label=label,
        ago=_ago,
        when=lambda at: time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at)),
    )
    shared.globals.update(query=_query, now=time.time, provider_types=get_args(ProviderType))
    return shared


def _ago(at: float) -> str:
    seconds = time.time() - at
    if seconds > 7 * 86400:
        return time.strftime("%Y-%m-%d", time.localtime(at))
    units = (("d", 86400), ("h", 3600), ("min", 60))
    return next((f"{seconds // n:.0f} {unit} ago" for unit, n in units if seconds >= n), "just now")


def _query(**values: Any) -> str:
    return "?" + urlencode({key: value for key, value in values.items() if value}, safe="[]/:")
