"""Runs a real llama.cpp server on loopback."""

import socket
import subprocess
import time
from contextlib import contextmanager

import httpx2

STARTUP_SECONDS = 120


@contextmanager
def llama_server(binary, model, template, folder, context):
    """Yields the server's root URL. Its log is `folder / "llama.log"`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        *(binary, "--model", model, "--jinja", "--chat-template-file", template),
        *("--host", "127.0.0.1", "--port", port, "--ctx-size", context, "--parallel", 1),
        *("--temp", 0, "--threads", 1),
    ]
    log, url = folder / "llama.log", f"http://127.0.0.1:{port}"
    with log.open("wb") as output:
        server = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, env={"HOME": str(folder)}
        )
    try:
        deadline = time.monotonic() + STARTUP_SECONDS
        while not _healthy(url):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield url
    finally:
        server.kill()
        server.wait()


def _healthy(url):
    try:
        return httpx2.get(f"{url}/health", trust_env=False).status_code == 200
    except httpx2.TransportError:
        return False
