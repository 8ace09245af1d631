"""Slack, over Socket Mode."""

from __future__ import annotations

import html
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from slack_sdk import WebClient
from slack_sdk.errors import SlackApiError
from slack_sdk.socket_mode import SocketModeClient
from slack_sdk.socket_mode.client import BaseSocketModeClient
from slack_sdk.socket_mode.request import SocketModeRequest

from saage.server import settings
from saage.server.chat_apps.interface import (
    TIMEOUT_SECONDS,
    Card,
    Click,
    Event,
    Message,
    Posted,
    RateLimited,
    Refused,
)

_CLOCK_SKEW_SECONDS = 600
_OUTAGES = ("internal_error", "fatal_error", "service_unavailable", "request_timeout")
_WRITTEN = (None, "thread_broadcast", "file_share")  # other subtypes are edits, joins and the like


class Slack:
    rate = (5, 6.0)  # Slack allows one post a second and 50 updates a minute, with short bursts

    def __init__(self, own: settings.Slack) -> None:
        self._own, self._user = own, ""
        self._logger = logging.getLogger(__name__)
        self._logger.disabled = True  # the SDK logs whole requests and replies
        self._web = WebClient(
            own.bot_token,
            base_url=own.base_url,
            timeout=TIMEOUT_SECONDS,
            logger=self._logger,
            retry_handlers=[],  # a blind retry could post twice
        )

    def sign_in(self) -> None:
        with _errors("`bot_token`"):
            self._user = self._web.auth_test()["user_id"]

    def listen(self, receive: Callable[[Event], None]) -> None:
        def take(client: BaseSocketModeClient, request: SocketModeRequest) -> None:
            if event := self._event(request.payload):
                receive(event)
            client.send_socket_mode_response({"envelope_id": request.envelope_id})

        token = self._own.app_token
        with _errors("`app_token`"):
            address = self._web.apps_connections_open(app_token=token)["url"]
        client = SocketModeClient(
            token,
            self._logger,
            self._web,
            auto_reconnect_enabled=False,  # it would ask every few seconds, also when refused
            ping_interval=2,  # it spins on a cut connection, until four pings have had no reply
            concurrency=1,  # keeps messages in order
        )
        with closing(client):
            client.socket_mode_request_listeners.append(take)
            client.wss_uri = address
            client.connect()
            while True:
                with client.connect_operation_lock:  # Slack renews a connection every few hours
                    if not client.is_connected():
                        return
                time.sleep(0.2)

    def post(self, key: str, card: Card, thread: str, tried_at: float | None) -> Posted:
        with _errors("a message"):
            ts = self._find(key, thread, tried_at) if tried_at else None
            if ts is None:
                ts = self._web.chat_postMessage(
                    thread_ts=thread or None,
                    mrkdwn=False,
                    unfurl_links=False,
                    unfurl_media=False,
                    **self._content(key, card),
                )["ts"]
        return Posted(ts, float(ts))

    def update(self, key: str, card: Card, message: str) -> None:
        with _errors("a card's update"):
            self._web.chat_update(ts=message, **self._content(key, card))

    def _content(self, key: str, card: Card) -> dict[str, Any]:
        preview = html.escape(card.title or card.lines[0], quote=False)
        blocks = list(_blocks(key, card))
        return {"channel": self._own.channel, "text": preview, "blocks": blocks, "parse": "none"}

    def _find(self, key: str, thread: str, since: float) -> str | None:
        """Slack has no way to send a message only once, so look for it."""
        web, channel, oldest = self._web, self._own.channel, f"{since - _CLOCK_SKEW_SECONDS:.6f}"
        if thread:
            pages = web.conversations_replies(channel=channel, ts=thread, oldest=oldest, limit=200)
        else:
            pages = web.conversations_history(channel=channel, oldest=oldest, limit=200)
        for message in (message for page in pages for message in page["messages"]):
            if any(block.get("block_id") == key for block in message.get("blocks", ())):
                return str(message["ts"])
        return None

    def _event(self, payload: dict[str, Any]) -> Event | None:
        if payload.get("type") == "block_actions":
            action, user = payload["actions"][0], payload["user"]["id"]
            if action["type"] != "button":
                return None
            box = payload.get("state", {}).get("values", {}).get("field", {}).get("text", {})
            return Click(
                id=f"{user} {action['action_ts']}",
                user=user,
                channel=payload["channel"]["id"],
                key=action["value"],
                button=action["action_id"],
                text=box.get("value") or "",
            )
        event = payload.get("event", {})
        if (
            event.get("type") not in ("message", "app_mention")
            or event.get("subtype") not in _WRITTEN
            or event.get("user") in (None, self._user)
            or event.get("bot_id")
            or event.get("edited")
        ):
            return None
        text, mentions = re.subn(rf"<@{self._user}(\|[^>]*)?> ?", "", event.get("text", ""))
        return Message(
            id=event["ts"],  # the same in both events that a mention makes
            user=event["user"],
            channel=event["channel"],
            thread=event.get("thread_ts", event["ts"]),
            text=_unescaped(text).strip(),
            at=float(event["ts"]),
            is_mention=mentions > 0,
        )


@contextmanager
def _errors(what: str) -> Iterator[None]:
    try:
        yield
    except SlackApiError as error:
        response = error.response
        if response.status_code == 429:
            headers = {name.lower(): value for name, value in response.headers.items()}
            raise RateLimited(float(headers.get("retry-after", 30))) from None
        if response.status_code != 200 or (code := response.get("error")) in _OUTAGES:
            raise ConnectionError(f"Slack is unavailable (HTTP {response.status_code})") from None
        scope = f", it needs {response['needed']}" if response.get("needed") else ""
        raise Refused(f"Slack refused {what} ({code}{scope})") from None


def _blocks(key: str, card: Card) -> Iterator[dict[str, Any]]:
    """Slack shows a `text` element of rich text as it is, and reads no markup in it."""

    def part(kind: str, *elements: dict[str, Any]) -> dict[str, Any]:
        return {"type": f"rich_text_{kind}", "elements": list(elements)}

    def text(content: str, **more: Any) -> dict[str, Any]:
        return {"type": "text", "text": content, **more}

    parts = [part("section", text(card.title, style={"bold": True}))] if card.title else []
    if card.quote:
        parts.append(part("quote", text(card.quote)))
    parts += [part("section", text(line)) for line in card.lines]
    if card.user:
        parts.append(part("section", text("By "), {"type": "user", "user_id": card.user}))
    if card.link:
        parts.append(part("section", {"type": "link", "url": card.link, "text": "Open in saage"}))
    yield {"type": "rich_text", "block_id": key, "elements": parts}
    if card.field:
        yield {
            "type": "input",
            "block_id": "field",
            "optional": True,
            "label": {"type": "plain_text", "text": card.field},
            "element": {"type": "plain_text_input", "action_id": "text", "multiline": True},
        }
    if card.buttons:
        buttons = [
            {"type": "button", "text": {"type": "plain_text", "text": label}}
            | {"action_id": label, "value": key}
            for label in card.buttons
        ]
        buttons[0]["style"] = "primary"
        yield {"type": "actions", "elements": buttons}


def _unescaped(text: str) -> str:
    """As the person typed it. Slack wraps links and mentions in <>, and escapes &, < and >."""

    def typed(found: re.Match[str]) -> str:
        target, _, label = found[1].partition("|")
        if target[0] in "@#!":
            return ("#" if target[0] == "#" else "@") + (label.lstrip("@") or target[1:])
        return (label or target) if target.endswith(label) else f"{label} ({target})"

    text = re.sub(r"<([^<>|][^<>]*)>", typed, text)
    return text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
