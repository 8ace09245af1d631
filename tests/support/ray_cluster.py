"""A real local Ray, in a network namespace where it can reach nothing else. It needs root."""

import ctypes
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import httpx2
from support.project import wait_until
from support.slurm import ISOLATED, SYSTEM_PATH

DAEMONS = """
ip link set lo up; hostname localhost; touch started
ray start --head --block --disable-usage-stats --node-ip-address=127.0.0.1 --temp-dir=$PWD \
  --num-cpus=4 --num-gpus=2 --object-store-memory=80000000 --dashboard-port=8265
"""
_NETWORK_NAMESPACE = 0x40000000


class Ray:
    """`address` is a relay to its dashboard, which notes the requests and can be cut."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ray-"))  # short, for the sockets
        self.token = secrets.token_hex(16)
        self.requests = []
        self.refused = None  # a regex; requests that match it are dropped
        program = os.environ.get("SAAGE_RAY_PROGRAM") or Path(sys.executable).with_name("ray")
        assert os.path.exists(program), "install ray[default], or set SAAGE_RAY_PROGRAM"
        environment = {
            "PATH": f"{Path(program).absolute().parent}:{SYSTEM_PATH}",
            "HOME": str(self.folder),
            "TMPDIR": str(self.folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_enable_worker_prestart": "0",
        }
        with (self.folder / "log").open("wb") as log:
            self._daemons = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", *ISOLATED, "sh", "-ec", DAEMONS],
                cwd=self.folder,
                env=environment,
                stdout=log,
                stderr=log,
            )
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def wait_until_ready(self):
        def has_started():
            log = (self.folder / "log").read_text()
            assert self._daemons.poll() is None, log
            return "Ray runtime started" in log

        wait_until(has_started, 120)
        threading.Thread(target=self._relay, daemon=True).start()

    def call(self, method, path):
        headers = {"Authorization": f"Bearer {self.token}"}
        url = f"{self.address}/api/{path}"
        return httpx2.request(method, url, headers=headers, trust_env=False, timeout=60).json()

    def jobs(self):
        return {job["submission_id"]: job for job in self.call("GET", "jobs/")}

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._daemons.kill()
        self._daemons.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _relay(self):
        # This thread alone moves, and those that it starts; the listener stays outside.
        with open(f"/proc/{self._daemons.pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _NETWORK_NAMESPACE) == 0
        with suppress(OSError):
            while True:
                outer, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(outer,), daemon=True).start()

    def _serve(self, outer):
        with suppress(OSError), outer:
            first = outer.recv(65536)
            request = first.partition(b" HTTP/")[0].decode()
            self.requests.append(request)
            if self.refused and re.search(self.refused, request):
                return
            with socket.create_connection(("127.0.0.1", 8265)) as inner:
                inner.sendall(first)
                threading.Thread(target=_copy, args=(inner, outer), daemon=True).start()
                _copy(outer, inner)


def _copy(source, target):
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_RDWR)
