"""A loopback model server that speaks Messages, Responses and Chat Completions.

    with StandIn() as server:
        server.queue(call("read_file", path="a.txt"), Fail(529), "Done.")
        ...  # point a provider at server.url("anthropic")
        assert server.requests[-1].tool_results == ["the text of a.txt"]

Once the queue is empty, `server.respond(request)` answers. Like the real services, it gives a 400
to a request that breaks their rules; `server.rejections` lists those.
"""

import base64
import json
import re
import socket
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.standin_rules import Cache, Rejected, Rules
from support.standin_streams import STREAMS

PROTOCOLS = {
    "/v1/messages": "messages",
    "/v1/responses": "responses",
    "/v1/chat/completions": "chat",
}


@dataclass
class Say:
    """A model's reply. A plain string stands for `Say(text)`."""

    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments as a dict or raw text[, id])
    stop: str = "end"  # end, truncated, refused, or the protocol's own word
    thinking: str = ""
    usage: tuple | None = None  # (input, output) tokens, in place of the counted ones
    delay: float = 0
    cut: int | None = None  # send only events[:cut]
    then: str = "end"  # after the events: end, drop (the connection), hang, or ping (for ever)


@dataclass
class Fail:
    """An error, in the protocol's own shape unless `body` is given."""

    status: int = 500
    message: str = "something went wrong"
    type: str = "api_error"
    headers: dict = field(default_factory=dict)
    body: object = None


@dataclass
class Events:
    """A stream of exactly these events: dicts, or text that is sent as it is."""

    events: list
    then: str = "end"


def call(name, /, **arguments):
    return Say(calls=[(name, arguments)])


@dataclass
class Request:
    protocol: str
    headers: dict  # names in lower case
    body: dict
    connection: int  # the client's port

    @property
    def messages(self):
        return self.body["input" if self.protocol == "responses" else "messages"]

    @property
    def system(self):
        system = [m["content"] for m in self.messages if m.get("role") == "system"]
        return _text(self.body.get("system") or self.body.get("instructions") or [*system, ""][0])

    @property
    def tools(self):
        return [tool.get("function", tool)["name"] for tool in self.body.get("tools", [])]

    @property
    def prompts(self):
        """The text of each user message."""
        return [text for kind, text in self._inputs() if kind == "user"]

    @property
    def tool_results(self):
        return [text for kind, text in self._inputs() if kind == "tool"]

    @property
    def images(self):
        found = re.findall(r'(?:;base64,|"data": ")([^"]+)', json.dumps(self.messages))
        return list(map(base64.b64decode, found))

    @property
    def last(self):
        """The latest user message or tool result."""
        return list(self._inputs())[-1][1]

    @property
    def schema(self):
        """The schema sent as structured output, if any."""
        holder = self.body.get("output_config") or self.body.get("text") or {}
        shape = holder.get("format") or self.body.get("response_format", {}).get("json_schema", {})
        return shape.get("schema")

    def _inputs(self):
        for message in self.messages:
            if message.get("type") == "function_call_output":
                yield "tool", _text(message["output"])
            elif self.protocol == "messages" and message["role"] == "user":
                for block in message["content"]:
                    is_result = block["type"] == "tool_result"
                    yield (
                        ("tool", _text(block["content"])) if is_result else ("user", block["text"])
                    )
            elif message.get("role") in ("user", "tool"):
                yield message["role"], _text(message["content"])


def _text(content):
    return (
        content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    )


class StandIn:
    def __init__(self, respond=None, context_window=None):
        self.respond = respond or (lambda request: Fail(400, "the stand-in has no reply queued"))
        self.context_window = context_window  # in tokens of four characters
        self.requests, self.rejections = [], []
        self.pages, self.gets = {}, []  # what a GET finds, by path; the head of each GET
        self._queue = deque()
        self._rules, self._cache = Rules(), Cache()
        self._closing = threading.Event()
        self._sockets = set()

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.standin = self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._sockets):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def url(self, provider_type="local"):
        root = f"http://127.0.0.1:{self._server.server_port}"
        return root if provider_type == "anthropic" else f"{root}/v1"

    def queue(self, *replies):
        self._queue.extend(replies)

    def _answer(self, request):
        self.requests.append(request)
        try:
            self._rules.check(request)
        except Rejected as error:
            self.rejections.append(str(error))
            return Fail(400, str(error), "invalid_request_error")
        if self.context_window and len(json.dumps(request.body)) // 4 > self.context_window:
            return Fail(400, "prompt is too long", "invalid_request_error")
        try:
            reply = self._queue.popleft()
        except IndexError:
            reply = self.respond(request)
        reply = Say(reply) if isinstance(reply, str) else reply
        if not isinstance(reply, Say):
            return reply
        self._closing.wait(reply.delay)
        total, read, written = self._cache.count(request)
        usage = (total, len(reply.text) // 4 + 10, read, written)
        signature = self._rules.sign(request, reply.thinking) if reply.thinking else None
        events = STREAMS[request.protocol](
            reply, (*reply.usage, 0, 0) if reply.usage else usage, signature
        )
        return Events(list(events)[: reply.cut], reply.then)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.standin._sockets.add(self.connection)
        with suppress(OSError):  # the client may hang up at any time
            super().handle()

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.standin.gets.append(f"{self.requestline}\n{self.headers}")
        page = self.server.standin.pages.get(self.path)
        self._fail(Fail(200 if page else 404, body=page), "chat")

    def do_POST(self):
        data = self.rfile.read(length := int(self.headers["content-length"]))
        if len(data) < length:
            raise ConnectionResetError("the client died in mid-request")
        body = json.loads(data)
        if self.path not in PROTOCOLS:
            return self._fail(Fail(404, f"no route for {self.path}", "not_found_error"), "chat")
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(PROTOCOLS[self.path], headers, body, self.client_address[1])
        answer = self.server.standin._answer(request)
        send = self._fail if isinstance(answer, Fail) else self._stream
        return send(answer, request.protocol)

    def _fail(self, fail, protocol):
        body = fail.body
        if body is None:
            body = {"error": {"type": fail.type, "message": fail.message}}
            body |= {"type": "error"} if protocol == "messages" else {}
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        kind = "text/html" if isinstance(body, str) else "application/json"
        self._begin(
            fail.status, {"content-type": kind, "content-length": len(data), **fail.headers}
        )
        self.wfile.write(data)

    def _stream(self, answer, protocol):
        self._begin(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        if answer.events:
            self._chunk("".join(framed(event, protocol) for event in answer.events))
        closing = self.server.standin._closing
        while answer.then == "ping" and not closing.wait(0.02):
            self._chunk(": ping\n\n")
        if answer.then == "hang":
            closing.wait()
        if answer.then == "end":
            self._chunk("")
        else:
            self.close_connection = True

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _chunk(self, text):
        data = text.encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))


def framed(event, protocol):
    if isinstance(event, str):
        return event
    name = f"event: {event['type']}\n" if protocol != "chat" and "type" in event else ""
    return f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n"
