"""The `notify` key: where news of a run goes, and when."""

from __future__ import annotations

import re
from typing import Annotated, Literal

from saage.config.base import Frozen, matching
from saage.config.credentials import variable_in
from saage.documents.nodes import Node
from saage.documents.problems import Mark


def _notify_url_problem(url: str) -> str | None:
    if variable_in(url) or (re.match(r"[A-Za-z0-9]{1,32}://", url) and "${" not in url):
        return None
    return "must hold Apprise URLs, each either written out whole or as $NAME"


def _zone_problem(name: str) -> str | None:
    from zoneinfo import ZoneInfo

    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        return f"must be a time zone such as Europe/Paris or UTC, not {name!r}"
    return None


Zone = Annotated[str, Mark(check=_zone_problem)]
Address = Annotated[
    str, matching(r"https?://[^\s/?#@]+(/[^\s?#]*)?", "a URL with no query or password")
]
NotifyEvent = Literal["finished", "failed", "waiting"]


class Notify(Frozen, frozen=True):
    urls: tuple[Annotated[str, Mark(check=_notify_url_problem)], ...] = ()
    events: tuple[NotifyEvent, ...] = ("finished", "failed", "waiting")
    server_url: Address | None = None
    digest: (
        Annotated[str, matching(r"([01]?[0-9]|2[0-3]):[0-5][0-9]", "a time such as 08:00")] | None
    ) = None
    timezone: Zone | None = None


def _urls_alone(node: Node) -> Node:
    return Node({"urls": node}, node.line) if isinstance(node.value, (str, list)) else node


NOTIFY = Mark(expand=_urls_alone)
