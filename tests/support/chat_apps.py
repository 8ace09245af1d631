"""Loopback stand-ins for Slack and Feishu, each with its HTTP API and its WebSocket.

A test plays the people in the channel: `write`, `click`, and `card` to wait for what they see. Like
the real services, these refuse a request that breaks their documented rules; `rejections` lists those.
"""

import html
import itertools
import json
import re
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlsplit

from support.project import wait_until
from support.receiver import Handler, serving
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve


@dataclass
class Shown:
    """One of the app's messages."""

    id: str
    thread: str
    at: float
    content: object
    text: str = ""  # all that is shown as it is
    markup: str = ""  # all that the service reads mentions and links in
    buttons: dict = field(default_factory=dict)
    has_box: bool = False


class _Refusal(Exception):
    """Its arguments are a status, a body and maybe headers."""


def _nodes(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for inner in value if isinstance(value, list) else ():
        yield from _nodes(inner)


class _Api(Handler):
    def do_POST(self):
        service, url = self.server.service, urlsplit(self.path)
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(raw) if raw.startswith(b"{") else dict(parse_qsl(raw.decode()))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            if service.is_down:
                self.reply(503, b"<h1>Service Unavailable</h1>", {"Content-Type": "text/html"})
                return
            reply = service.answer(self.command, url.path, dict(parse_qsl(url.query)) | body, token)
            status, headers = 200, []
        except _Refusal as refusal:
            status, reply, *headers = refusal.args
        with suppress(OSError):
            kind = {"Content-Type": "application/json; charset=utf-8"}
            self.reply(status, json.dumps(reply).encode(), kind | dict(*headers))

    do_GET = do_PATCH = do_POST


class _Service:
    def __init__(self):
        self.shown, self.rejections, self.connections, self.opened = [], [], [], 0
        self.is_down = self.limits_next_post = self.holds_next_post = False
        self._numbers, self._acknowledged, self._tickets = itertools.count(1), set(), set()
        self._closing, self._stack = threading.Event(), ExitStack()

    def __enter__(self):
        http = self._stack.enter_context(serving(_Api))
        sockets = self._stack.enter_context(
            serve(self._connected, "127.0.0.1", 0, close_timeout=0.2)
        )
        threading.Thread(target=sockets.serve_forever, daemon=True).start()
        http.service, self.url = self, f"http://127.0.0.1:{http.server_port}"
        self._socket_url = f"ws://127.0.0.1:{sockets.socket.getsockname()[1]}/link"
        return self

    def __exit__(self, *error):
        self._closing.set()
        self.hang_up()
        self._stack.close()

    def cards(self, text="", thread=None):
        return [c for c in self.shown if text in c.text and thread in (None, c.thread)]

    def card(self, text, thread=None):
        [card] = wait_until(lambda: self.cards(text, thread))
        return card

    def hang_up(self):
        for connection in list(self.connections):
            connection.close()

    def deliver(self, event):
        """Send it, also for a second time, and wait until it is acknowledged."""
        number = str(next(self._numbers))
        wait_until(lambda: self.connections)[-1].send(self._wrapped(number, event))
        wait_until(lambda: number in self._acknowledged)
        return event

    def _ticket(self):
        self._tickets.add(ticket := f"made-up-ticket-{next(self._numbers)}")
        return f"{self._socket_url}?device_id=1&service_id=1&ticket={ticket}"

    def _connected(self, connection):
        self._tickets.remove(connection.request.path.rpartition("=")[2])  # each works once
        self.connections.append(connection)
        self.opened += 1
        with suppress(ConnectionClosed):
            for message in connection:
                self._acknowledged.add(self._acknowledges(message))
        self.connections.remove(connection)

    def _require(self, holds, error):
        if not holds:
            self.rejections.append(error)
            raise _Refusal(*self._error(error))

    def _post(self, id_, thread, content):
        if self.limits_next_post:
            self.limits_next_post = False
            raise _Refusal(*self.TOO_OFTEN)
        most, seconds = self.RATE
        self._require(sum(c.at > time.time() - seconds for c in self.shown) < most, "too often")
        card = self._show(Shown(id_, thread, time.time(), content), content)
        self.shown.append(card)
        if self.holds_next_post:  # it is posted, but its sender never learns so
            self.holds_next_post = False
            self._closing.wait()
        return card

    def _update(self, id_, content):
        found = [card for card in self.shown if card.id == id_]
        self._require(found, "message_not_found")
        self._show(found[0], content)


class Slack(_Service):
    NAME, CHANNEL, OTHER_CHANNEL = "slack", "C0RUNS", "C0OTHER"
    BOT, ADA, BOB, STRANGER = "U0BOT", "U0ADA", "U0BOB", "U0EVE"
    SECRETS = (("BOT", "xoxb-made-up-bot-token"), ("SECRET", "xapp-made-up-app-token"))
    HURRY = 10  # its rate limit's clock runs so much faster, and the server's must too
    RATE = (8, 5 / HURRY)  # one a second, and a short burst
    TOO_OFTEN = (429, {"ok": False, "error": "ratelimited"}, {"Retry-After": 1})

    def settings(self):
        own = {"bot_token": "$BOT", "app_token": "$SECRET", "base_url": f"{self.url}/api"}
        return own | {"channel": self.CHANNEL, "users": [self.ADA, self.BOB]}

    def write(self, text, thread="", user=ADA, mention=False, how="", channel=CHANNEL, at=None):
        """Returns the message's id. `how` may be `bot` or `edit`. Each event comes twice."""
        ts, text = f"{at or time.time():.6f}", html.escape(text, quote=False)
        text = f"<@{self.BOT}> " * mention + re.sub(r"https://\S+", r"<\g<0>>", text)
        event = {"type": "message", "channel": channel, "user": user, "ts": ts, "text": text}
        event |= {"thread_ts": thread} if thread else {}
        event |= {"bot": {"bot_id": "B01"}, "edit": {"edited": {"user": user}}, "": {}}[how]
        events = [event | {"type": "app_mention"}] * mention + [event]
        if how == "edit":
            changed = {"subtype": "message_changed", "channel": channel, "ts": ts, "message": event}
            events[-1] = {"type": "message", **changed}
        for each in events * 2:
            self.deliver({"type": "event_callback", "event": each})
        return ts

    def click(self, card, button, text=None, user=ADA):
        """`button` is one that the card has, or had."""
        state = {"field": {"text": {"type": "plain_text_input", "value": text}}}
        action = button | {"action_ts": f"{time.time():.6f}"}
        return self.deliver(
            {"type": "block_actions", "user": {"id": user}, "channel": {"id": self.CHANNEL}}
            | {"actions": [action], "state": {"values": state if card.has_box else {}}}
        )

    def answer(self, method, path, body, token):
        name, secrets = path.removeprefix("/api/"), dict(self.SECRETS)
        if token != secrets["SECRET" if name == "apps.connections.open" else "BOT"]:
            return {"ok": False, "error": "invalid_auth"}
        if name in ("auth.test", "apps.connections.open"):
            return {"ok": True, "user_id": self.BOT, "url": self._ticket()}
        self._require(body["channel"] == self.CHANNEL, "channel_not_found")
        if name == "chat.postMessage":
            return {
                "ok": True,
                "ts": self._post(f"{time.time():.6f}", body.get("thread_ts", ""), body).id,
            }
        if name == "chat.update":
            self._update(body["ts"], body)
            return {"ok": True}
        self._require(name in ("conversations.history", "conversations.replies"), "unknown_method")
        found = [c for c in self.cards(thread=body.get("ts", "")) if c.at > float(body["oldest"])]
        start = int(body.get("cursor", 0))  # a page may be shorter than was asked for
        page = [{"user": self.BOT, "ts": c.id, **c.content} for c in found[start : start + 2]]
        cursor = str(start + 2) if found[start + 2 :] else ""
        return {"ok": True, "messages": page, "response_metadata": {"next_cursor": cursor}}

    def _show(self, card, content):
        blocks = content["blocks"]
        nodes = list(_nodes(blocks))
        texts = [node["text"] for node in nodes if isinstance(node.get("text"), str)]
        buttons = [node for node in nodes if node.get("type") == "button"]
        self._require(
            all(texts) and all(node.get("elements", 1) for node in nodes), "invalid_blocks"
        )
        self._require(len(blocks) <= 50 and sum(map(len, texts)) < 13_000, "msg_blocks_too_long")
        self._require(0 < len(content["text"]) <= 4000, "msg_too_long")
        self._require(all(len(b["value"]) <= 2000 for b in buttons), "invalid_blocks")
        self._require(len({b["action_id"] for b in buttons}) == len(buttons), "invalid_blocks")
        marked = [node["text"] for node in nodes if node.get("type") == "mrkdwn"]
        card.content, card.markup = content, "\n".join([content["text"], *marked])
        card.buttons = {button["text"]["text"]: button for button in buttons}
        card.has_box = any(block["type"] == "input" for block in blocks)
        card.text = "\n".join(texts + [n[k] for n in nodes for k in ("url", "user_id") if k in n])
        return card

    def _error(self, error):
        return 200, {"ok": False, "error": error}

    def _wrapped(self, number, event):
        kind = "events_api" if "event" in event else "interactive"
        return json.dumps({"envelope_id": number, "type": kind, "payload": event})

    def _acknowledges(self, message):
        return json.loads(message)["envelope_id"]


class Feishu(_Service):
    NAME, CHANNEL, OTHER_CHANNEL = "feishu", "oc_runs", "oc_other"
    BOT, ADA, BOB, STRANGER = "ou_bot", "ou_ada", "ou_bob", "ou_eve"
    SECRETS = (("SECRET", "made-up-app-secret"),)
    RATE = (5, 1)
    TOO_OFTEN = (400, {"code": 230020, "msg": "This operation triggers the frequency limit."})

    def __init__(self):
        super().__init__()
        self._by_uuid, self._written = {}, set()

    def settings(self):
        own = {"app_id": "cli_test", "app_secret": "$SECRET", "base_url": self.url}
        return own | {"channel": self.CHANNEL, "users": [self.ADA, self.BOB]}

    def write(self, text, thread="", user=ADA, mention=False, how="", channel=CHANNEL, at=None):
        self._written.add(id_ := f"om_{next(self._numbers)}")
        kind, content = "text", {"text": "@_user_1 " * mention + text}
        if "\n" in text:
            lines = [[{"tag": "text", "text": line}] for line in text.split("\n")]
            lines[0][:0] = [{"tag": "at", "user_id": "@_user_1", "user_name": "saage"}] * mention
            kind, content = "post", {"title": "", "content": lines}
        message = {"message_id": id_, "chat_id": channel, "root_id": thread, "message_type": kind}
        message |= {
            "content": json.dumps(content),
            "create_time": str(int((at or time.time()) * 1000) + 1),
        }
        if mention:
            message["mentions"] = [
                {"key": "@_user_1", "id": {"open_id": self.BOT}, "name": "saage"}
            ]
        sender = {"sender_id": {"open_id": user}, "sender_type": "bot" if how == "bot" else "user"}
        for _ in range(0 if how == "edit" else 2):  # this event does not come for an edit
            self.deliver(self._event("im.message.receive_v1", sender=sender, message=message))
        return id_

    def click(self, card, button, text=None, user=ADA):
        action = {"tag": "button", "value": button["behaviors"][0]["value"]}
        if button.get("form_action_type") == "submit":
            action |= {"name": button["name"], "form_value": {"text": text or ""}}
        context = {"open_message_id": card.id, "open_chat_id": self.CHANNEL}
        return self.deliver(
            self._event(
                "card.action.trigger", operator={"open_id": user}, action=action, context=context
            )
        )

    def answer(self, method, path, body, token):
        secret = dict(self.SECRETS)["SECRET"]
        if path == "/open-apis/auth/v3/tenant_access_token/internal":
            if body["app_secret"] != secret:
                return {"code": 10014, "msg": "app secret invalid"}
            return {"code": 0, "tenant_access_token": "t-made-up", "expire": 7200}
        if path == "/callback/ws/endpoint":
            self._require(body["AppSecret"] == secret, "auth failed")
            waits = {"ReconnectCount": -1, "ReconnectInterval": 120, "ReconnectNonce": 30}
            return {
                "code": 0,
                "data": {"URL": self._ticket(), "ClientConfig": waits | {"PingInterval": 90}},
            }
        self._require(token == "t-made-up", "invalid access token")
        if path == "/open-apis/bot/v3/info":
            return {"code": 0, "bot": {"open_id": self.BOT}}
        id_, _, reply = path.removeprefix("/open-apis/im/v1/messages")[1:].partition("/")
        self._require(len(json.dumps(body, ensure_ascii=False).encode()) <= 30_000, "too long")
        if method == "PATCH":
            self._update(id_, body["content"])
            return {"code": 0}
        if reply:
            self._require(id_ in self._written | {c.id for c in self.shown}, "no such message")
            self._require(body["reply_in_thread"], "this would be a quote, not a thread")
        else:
            self._require(
                (body["receive_id_type"], body["receive_id"]) == ("chat_id", self.CHANNEL),
                "no such chat",
            )
        self._require(
            len(body["uuid"]) <= 50 and body["msg_type"] == "interactive", "bad parameter"
        )
        new = self._by_uuid.setdefault(body["uuid"], f"om_{next(self._numbers)}")
        card = next((c for c in self.shown if c.id == new), None) or self._post(
            new, id_, body["content"]
        )
        return {"code": 0, "data": {"message_id": new, "create_time": str(int(card.at * 1000))}}

    def _show(self, card, content):
        whole = json.loads(content)
        nodes = list(_nodes(whole))
        tagged = lambda *tags: [node for node in nodes if node.get("tag") in tags]  # noqa: E731
        self._require(whole["schema"] == "2.0" and whole["config"]["update_multi"], "bad card")
        self._require(not tagged("action", "note"), "card JSON 2.0 has no such tag")
        for form in tagged("form"):
            fields = [node for node in _nodes(form) if node.get("tag") in ("input", "button")]
            self._require(
                len({node.get("name") for node in fields} - {None}) == len(fields), "names"
            )
            self._require(any(n.get("form_action_type") == "submit" for n in fields), "no submit")
        card.content = whole
        card.markup = "\n".join(node["content"] for node in tagged("markdown", "lark_md"))
        buttons = (b for b in tagged("button") if b["behaviors"][0]["type"] == "callback")
        card.buttons = {button["text"]["content"]: button for button in buttons}
        card.has_box = bool(tagged("input"))
        links = [node["default_url"] for node in nodes if "default_url" in node]
        card.text = "\n".join([*(n["content"] for n in tagged("plain_text")), *links, card.markup])
        return card

    def _error(self, error):
        return 400, {"code": 230001, "msg": error}

    def _event(self, kind, **event):
        header = {"event_id": f"event-{next(self._numbers)}", "event_type": kind}
        return {"schema": "2.0", "header": header, "event": event}

    def _wrapped(self, number, event):
        """A protobuf frame: sequence and log ids, service, method (data), headers and payload."""
        headers = {"type": "event", "message_id": number, "trace_id": "t", "sum": "1", "seq": "0"}
        pairs = (_field(1, k.encode()) + _field(2, v.encode()) for k, v in headers.items())
        head = b"".join(_field(*each) for each in enumerate((int(number), 0, 1, 1), 1))
        return head + b"".join(_field(5, p) for p in pairs) + _field(8, json.dumps(event).encode())

    def _acknowledges(self, message):
        frame = dict(_fields(message))
        return frame[4] == 1 and json.loads(frame[8])["code"] == 200 and str(frame[1])


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, value):
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _fields(data):
    def varint():
        byte = next(stream)
        return byte if byte < 128 else byte & 127 | varint() << 7

    for tag in (stream := iter(data)):
        value = varint()
        yield tag >> 3, bytes(itertools.islice(stream, value)) if tag & 7 == 2 else value
