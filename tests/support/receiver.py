"""A loopback HTTP server that keeps what is posted to it: the other end of a notification."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


class _Keeper(Handler):
    def do_POST(self):
        self.server.messages.append(
            json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        )
        self.server.may_answer.wait()
        self.reply(self.server.status)


@contextmanager
def receiving():
    with serving(_Keeper) as server:
        server.messages, server.status, server.may_answer = [], 200, threading.Event()
        server.url = f"json://127.0.0.1:{server.server_port}/very-private-path"
        server.may_answer.set()
        try:
            yield server
        finally:
            server.may_answer.set()
