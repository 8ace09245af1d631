"""The stand-in behind each cloud's own paths, signatures and framing, with Google's token service."""

import base64
import hashlib
import hmac
import json
import re
import struct
from binascii import crc32
from urllib.parse import parse_qs, quote, unquote

from support.standin import PROTOCOLS, Fail, Request, StandIn, _Handler

BEDROCK = re.compile(r"/model/([^/]+)/invoke-with-response-stream")
VERTEX = re.compile(
    r"/v1/projects/[^/]+/locations/[^/]+/publishers/anthropic/models/([^/]+):streamRawPredict"
)
ROUTES = PROTOCOLS | {
    "/anthropic/v1/messages": "messages",
    "/openai/v1/responses": "responses",
    "/openai/responses": "responses",
    "/v1beta/openai/chat/completions": "chat",
}
ROOTS = {"vertex": "/v1", "foundry": "/anthropic/", "gemini": "/v1beta/openai/"}


class Clouds(StandIn):
    def __init__(self):
        super().__init__()
        self.aws_secrets = {}  # by access key
        self.paths, self.assertions = [], []
        self.token_seconds, self.token_failure = 3600, None

    def __enter__(self):
        super().__enter__()
        self._server.RequestHandlerClass = _CloudHandler
        return self

    def url(self, provider_type="local"):
        is_root = provider_type in ("anthropic", "bedrock", "azure")
        return super().url("anthropic") + ROOTS.get(provider_type, "" if is_root else "/v1")


def frame(payload, **headers):
    """One message of an AWS event stream."""
    head = b""
    for name, value in headers.items():
        name = ":" + name.replace("_", "-")
        head += bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value))
        head += value.encode()
    data = json.dumps(payload).encode()
    prelude = struct.pack(">II", len(head) + len(data) + 16, len(head))
    message = prelude + struct.pack(">I", crc32(prelude)) + head + data
    return message + struct.pack(">I", crc32(message))


def signature(secret, scope, path, headers, signed, data):
    """Signature Version 4, from AWS's description of it."""
    path, _, query = path.partition("?")
    lines = "".join(f"{name}:{' '.join(headers[name].split())}\n" for name in signed.split(";"))
    query = "&".join(sorted(query.split("&")))
    request = ["POST", quote(path), query, lines, signed, hashlib.sha256(data).hexdigest()]
    digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
    key = f"AWS4{secret}".encode()
    for part in (
        *scope.split("/"),
        f"AWS4-HMAC-SHA256\n{headers['x-amz-date']}\n{scope}\n{digest}",
    ):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


class _CloudHandler(_Handler):
    def do_POST(self):
        server, path = self.server.standin, self.path.partition("?")[0]
        data = self.rfile.read(int(self.headers["content-length"]))
        if path == "/token":
            return self._give_token(server, data)
        server.paths.append(self.path)
        body, headers = json.loads(data), {n.lower(): v for n, v in self.headers.items()}
        bedrock, protocol = BEDROCK.fullmatch(path), ROUTES.get(path)
        if bedrock and not self._is_signed(server, headers, data):
            message = f"The signature does not match. The request was {headers}"
            return self._fail(Fail(403, body={"message": message}), "messages")
        if found := bedrock or VERTEX.fullmatch(path):
            if "model" in body or (bedrock and "stream" in body):
                return self._fail(Fail(400, "Extra inputs are not permitted"), "messages")
            headers["anthropic-version"] = body.pop("anthropic_version", None)
            body |= {"model": unquote(found[1])} | ({"stream": True} if bedrock else {})
            protocol = "messages"
        if protocol is None:
            return self._fail(Fail(404, f"no route for {path}", "not_found_error"), "chat")
        answer = server._answer(Request(protocol, headers, body, self.client_address[1]))
        if isinstance(answer, Fail):
            return self._fail(answer, protocol)
        return self._frames(answer.events) if bedrock else self._stream(answer, protocol)

    def _is_signed(self, server, headers, data):
        if headers["authorization"].startswith("Bearer "):
            return True
        access, scope, signed, given = re.fullmatch(
            r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)",
            headers["authorization"],
        ).groups()
        secret = server.aws_secrets.get(access)
        return given == signature(secret, scope, self.path, headers, signed, data)

    def _frames(self, events):
        data = b""
        for event in events:
            if not isinstance(event, bytes):
                chunk = {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}
                event = frame(chunk, message_type="event", event_type="chunk")
            data += event
        kind = "application/vnd.amazon.eventstream"
        self._begin(200, {"content-type": kind, "content-length": len(data)})
        self.wfile.write(data)

    def _give_token(self, server, data):
        server.assertions.append(parse_qs(data.decode())["assertion"][0])
        token = f"made-up-google-token-{len(server.assertions)}"
        given = Fail(200, body={"access_token": token, "expires_in": server.token_seconds})
        self._fail(server.token_failure or given, "chat")
