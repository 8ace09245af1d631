"""Feishu and Lark, over the SDK's long connection. Importing the SDK takes seconds."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import lark_oapi as lark
from lark_oapi.core.exception import ObtainAccessTokenException
from lark_oapi.ws import client as long_connection
from lark_oapi.ws.exception import ClientException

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

_MESSAGES = "/open-apis/im/v1/messages"
_TOO_OFTEN = (230020, 99991400)
_RECALLED = 230011

lark.logger.disabled = True  # it logs the connection's address, which holds a key
# The SDK asks for that address with no timeout, so an outage could hang it for good.
long_connection.requests = SimpleNamespace(
    post=partial(long_connection.requests.post, timeout=TIMEOUT_SECONDS)
)


class _Recalled(Refused):
    """The message that a request names was deleted."""


class Feishu:
    rate = (4, 1.0)  # all the bots in a group share five messages a second

    def __init__(self, own: settings.Feishu) -> None:
        self._own, self._user, self._domain = own, "", own.base_url.rstrip("/")
        builder = lark.Client.builder().app_id(own.app_id).app_secret(own.app_secret)
        self._client = builder.domain(self._domain).timeout(TIMEOUT_SECONDS).build()

    def sign_in(self) -> None:
        self._user = self._call("GET", "/open-apis/bot/v3/info")["bot"]["open_id"]

    def listen(self, receive: Callable[[Event], None]) -> None:
        def take_message(data: Any) -> None:
            if data.event.sender.sender_type == "user":
                receive(self._message(data.event))

        def take_click(data: Any) -> dict[str, str]:
            receive(_click(data))
            return {}

        def hang_up() -> None:
            """Ends `start`. The SDK's own retries are minutes apart, and stop at a refusal."""
            for task in asyncio.all_tasks(long_connection.loop):
                task.cancel()
            raise asyncio.CancelledError

        asyncio.set_event_loop(long_connection.loop)  # the SDK made it on import, and uses no other
        handler = (
            lark.EventDispatcherHandler.builder("", "")
            .register_p2_im_message_receive_v1(take_message)
            .register_p2_card_action_trigger(take_click)
            .build()
        )
        client = lark.ws.Client(
            self._own.app_id, self._own.app_secret, event_handler=handler, domain=self._domain
        )
        client.on_reconnecting = hang_up
        try:
            with suppress(asyncio.CancelledError):
                client.start()
        except ClientException as error:
            raise Refused(f"Feishu refused the long connection ({error})") from None

    def post(self, key: str, card: Card, thread: str, tried_at: float | None) -> Posted:
        # For an hour, Feishu answers a `uuid` that it knows with the message that it made then.
        body, sent = {"msg_type": "interactive", "content": _content(key, card), "uuid": key}, None
        if thread:
            with suppress(_Recalled):  # the card must still be seen, so it goes to the group
                address = f"{_MESSAGES}/{thread}/reply"
                sent = self._call("POST", address, {**body, "reply_in_thread": True})
        if sent is None:
            address = f"{_MESSAGES}?receive_id_type=chat_id"
            sent = self._call("POST", address, {**body, "receive_id": self._own.channel})
        return Posted(sent["data"]["message_id"], int(sent["data"]["create_time"]) / 1000)

    def update(self, key: str, card: Card, message: str) -> None:
        self._call("PATCH", f"{_MESSAGES}/{message}", {"content": _content(key, card)})

    def _call(self, method: str, address: str, body: object = None) -> Any:
        request = (
            lark.BaseRequest.builder()
            .http_method(lark.HttpMethod[method])
            .uri(address)
            .token_types({lark.AccessTokenType.TENANT})
            .headers({"Content-Type": "application/json; charset=utf-8"})
            .body(body)
        )
        try:
            raw = self._client.request(request.build()).raw
            reply = json.loads(raw.content)
        except ObtainAccessTokenException as error:
            why = f"{error.code}: {error.msg}"
            raise Refused(f"Feishu refused `app_id` and `app_secret` ({why})") from None
        except ValueError:
            raise ConnectionError("Feishu is unavailable (its reply is not JSON)") from None
        if (code := reply.get("code")) == 0:
            return reply
        if raw.status_code == 429 or code in _TOO_OFTEN:
            headers = {name.lower(): value for name, value in raw.headers.items()}
            raise RateLimited(float(headers.get("x-ogw-ratelimit-reset", 1)))
        if raw.status_code >= 500:
            raise ConnectionError(f"Feishu is unavailable (HTTP {raw.status_code})")
        kind = _Recalled if code == _RECALLED else Refused
        raise kind(f"Feishu refused a request ({code}: {reply.get('msg')})")

    def _message(self, event: Any) -> Message:
        message, mentions = event.message, event.message.mentions or ()
        own = {mention.key for mention in mentions if mention.id.open_id == self._user}
        names = {mention.key: f"@{mention.name}" for mention in mentions} | dict.fromkeys(own, "")
        text = _text(message.message_type, json.loads(message.content))
        return Message(
            id=message.message_id,  # a redelivery may have a new event id
            user=event.sender.sender_id.open_id,
            channel=message.chat_id,
            thread=message.root_id or message.message_id,
            text=re.sub(r"@_user_\d+", lambda key: names.get(key[0], key[0]), text).strip(),
            at=int(message.create_time) / 1000,
            is_mention=bool(own),
        )


def _click(data: Any) -> Click:
    event, action = data.event, data.event.action
    return Click(
        id=data.header.event_id,
        user=event.operator.open_id,
        channel=event.context.open_chat_id,
        key=action.value["key"],
        button=action.value["button"],
        text=(action.form_value or {}).get("text") or "",
    )


def _text(kind: str, content: Any) -> str:
    """Empty for a picture, a file and the like. A `post` is a message with formatting."""
    if kind != "post":
        return str(content["text"]) if kind == "text" else ""

    def typed(part: dict[str, str]) -> str:
        text, link = part.get("user_id" if part["tag"] == "at" else "text", ""), part.get("href")
        return f"{text} ({link})" if link and not link.endswith(text) else text

    lines = ("".join(map(typed, line)) for line in content["content"])
    return "\n".join([content.get("title") or "", *lines])


def _content(key: str, card: Card) -> str:
    """Card JSON 2.0. Feishu reads no markup in `plain_text`."""

    def plain(text: str) -> dict[str, str]:
        return {"tag": "plain_text", "content": text}

    def button(label: str, behavior: dict[str, Any]) -> dict[str, Any]:
        return {"tag": "button", "text": plain(label), "behaviors": [behavior]}

    def row(*elements: dict[str, Any], **style: str) -> dict[str, Any]:
        columns = [{"tag": "column", "elements": [one], **style} for one in elements]
        return {"tag": "column_set", "columns": columns}

    elements: list[dict[str, Any]] = []
    if card.quote:
        quote = {"tag": "div", "text": plain(card.quote)}
        elements.append(row(quote, width="weighted", background_style="grey", padding="8px"))
    elements += [{"tag": "div", "text": plain(line)} for line in card.lines]
    if card.user:
        elements.append({"tag": "markdown", "content": f"By <at id={card.user}></at>"})
    buttons = [
        button(label, {"type": "callback", "value": {"key": key, "button": label}})
        | {"type": "default" if number else "primary"}
        | ({"name": label, "form_action_type": "submit"} if card.field else {})
        for number, label in enumerate(card.buttons)
    ]
    if card.field:
        box = {"tag": "input", "name": "text", "input_type": "multiline_text", "width": "fill"}
        parts = [box | {"label": plain(card.field)}, row(*buttons)]
        elements.append({"tag": "form", "name": "form", "elements": parts})
    elif buttons:
        elements.append(row(*buttons))
    if card.link:
        elements.append(button("Open in saage", {"type": "open_url", "default_url": card.link}))
    header = {"header": {"title": plain(card.title)}} if card.title else {}
    whole = {"schema": "2.0", "config": {"update_multi": True}, "body": {"elements": elements}}
    return json.dumps(whole | header, ensure_ascii=False)
