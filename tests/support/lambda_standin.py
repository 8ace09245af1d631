"""A stand-in for Lambda Cloud's API, after version 1.10.0 of its reference."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "made-up-lambda-key"
NO_CAPACITY = "instance-operations/launch/insufficient-capacity"
_TYPES = {
    "cpu_4x_general": (20, ["us-east-1"]),
    "gpu_1x_a10": (75, ["us-east-1", "us-west-1"]),
    "gpu_1x_a100_sxm4": (129, ["us-west-1"]),
    "gpu_1x_h100_pcie": (249, []),
    "gpu_8x_h100_sxm5": (2392, ["us-east-1"]),
}


def _error(status, code, message):
    return status, {"error": {"code": code, "message": message}}


class LambdaStandIn:
    def __init__(self):
        self.instances, self.keys, self.launches = {}, [], []
        self.faults = []  # one for each launch: a refusal's code, "429", or "502" after launching
        self.stubborn = []  # one for each request to terminate that is refused
        self.boots_to, self.address = "active", "no-such-box"
        self.on_key = self.on_list = self.on_terminate = lambda *_: None
        standin = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
                status, reply = standin._answer(self.path, self.headers, body and json.loads(body))
                data = json.dumps(reply).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                with suppress(OSError):  # the caller may be the box that has just been ended
                    self.wfile.write(data)

            do_GET = do_POST = answer

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/api/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def billing(self):
        return [id_ for id_, one in self.instances.items() if one["status"] != "terminated"]

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, path, headers, body):
        if headers["Authorization"] != f"Bearer {KEY}":
            return _error(401, "global/invalid-api-key", "API key was invalid or deleted.")
        if not headers["User-Agent"].startswith("saage/"):
            return 403, "blocked"
        match path.removeprefix("/api/v1"), body:
            case "/instance-types", b"":
                return 200, {"data": {name: _offer(name) for name in _TYPES}}
            case "/instances", b"":
                return 200, {"data": self._list()}
            case "/ssh-keys", b"":
                return 200, {"data": self.keys}
            case "/ssh-keys", {"name": _, "public_key": public}:
                self.keys.append({"id": f"key{len(self.keys)}", **body})
                self.on_key(public)
                return 200, {"data": self.keys[-1]}
            case "/instance-operations/launch", {"region_name": _, "ssh_key_names": [name]} if (
                any(key["name"] == name for key in self.keys) and len(body["name"]) <= 64
            ):
                return self._launch(body)
            case "/instance-operations/terminate", {"instance_ids": [id_]}:
                if id_ not in self.instances:
                    return _error(404, "global/object-does-not-exist", "No such instance.")
                if self.stubborn and self.stubborn.pop():
                    return _error(400, "global/invalid-parameters", "It has not launched.")
                self.instances[id_]["status"] = "terminated"
                self.on_terminate()
                return 200, {"data": {"terminated_instances": [self.instances[id_]]}}
        return _error(400, "global/invalid-parameters", "Invalid request data.")

    def _list(self):
        """An instance is booting, with no address, the first time that it is listed."""
        self.on_list()
        listed = [dict(self.instances[id_]) for id_ in self.billing]
        for one in self.instances.values():
            if one["status"] == "booting":
                one.update(status=self.boots_to, ip=self.address)
        return listed

    def _launch(self, body):
        self.launches.append(body)
        fault = self.faults.pop(0) if self.faults else None
        if fault == "429":
            return _error(429, "global/rate-limited", "Too many requests.")
        if fault not in (None, "502"):
            return _error(400, fault, f"Refused as {fault}.")
        id_, kind = f"i{len(self.instances)}", _offer(body["instance_type_name"])["instance_type"]
        one = {"id": id_, "name": body["name"], "status": "booting", "instance_type": kind}
        self.instances[id_] = one
        return (502, "Bad gateway") if fault else (200, {"data": {"instance_ids": [id_]}})


def _offer(name):
    cents, regions = _TYPES[name]
    return {
        "instance_type": {"name": name, "description": name[4:], "price_cents_per_hour": cents},
        "regions_with_capacity_available": [{"name": r, "description": r} for r in regions],
    }
