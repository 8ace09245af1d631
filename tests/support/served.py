"""A real `saage serve` on a free loopback port, in a folder and a HOME of its own."""

import json
import os
import re
import subprocess
import textwrap
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx2
from support.project import SAAGE, wait_until

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class Event(NamedTuple):
    id: str
    name: str
    data: object


class Served:
    def __init__(self, folder, **variables):
        self.folder = Path(folder)
        self.home = self.folder / "home" / ".saage"
        self.home.mkdir(parents=True, exist_ok=True)
        kept = ("PATH", "PYTHONPATH", "LANG", "TMPDIR", "SYSTEMROOT")
        self.env = {name: os.environ[name] for name in kept if name in os.environ}
        self.env |= dict.fromkeys(("HOME", "USERPROFILE"), str(self.home.parent)) | variables
        self.port, self.process = 0, None

    def flow(self, name, text, script=None):
        folder = self.folder / "flows" / name
        folder.mkdir(parents=True, exist_ok=True)
        for file, content in (("flow.yaml", text), ("script.yaml", script)):
            if content is not None:
                (folder / file).write_text(textwrap.dedent(content).lstrip("\n"), encoding="utf-8")
        return folder

    def start(self, *args):
        """Again after `stop`, it takes the same port."""
        output = self.folder / "serve.log"
        with output.open("w") as file:
            self.process = subprocess.Popen(
                [*SAAGE, "serve", "--port", str(self.port), *map(str, args)],
                cwd=self.folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        wait_until(lambda: "\n" in self.output or self.process.poll() is not None)
        found = re.search(r"(http://\S+?:(\d+))/(?:\?token=(\w+))?", self.output)
        assert found, self.output
        self.link, self.url, self.port = found[0], found[1], int(found[2])
        self.token = found[3] or self.env["SAAGE_SERVER_TOKEN"]
        self.client = self.stranger(Authorization=f"Bearer {self.token}")
        return self

    def stranger(self, **headers):
        return httpx2.Client(
            base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=False
        )

    @property
    def output(self):
        return (self.folder / "serve.log").read_text()

    def stop(self):
        self.process.terminate()
        self.process.wait(30)
        self.client.close()

    def close(self):
        """Jobs outlive their server, but must not outlive their test."""
        try:
            for job in self.get("/api/jobs", status="running"):
                self.client.post(f"/api/jobs/{job['job_id']}/cancel")
        finally:
            self.stop()

    @contextmanager
    def using(self, standin):
        provider = {"type": "local", "model": "m", "base_url": standin.url()}
        (self.home / "config.yaml").write_text(json.dumps({"provider": provider}))
        try:
            yield
        finally:
            (self.home / "config.yaml").unlink()

    def saage(self, *args):
        command = [*SAAGE, *map(str, args)]
        return subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True
        )

    def get(self, address, /, **query):
        response = self.client.get(address, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def post(self, address, code=200, /, **body):
        response = self.client.post(address, json=body)
        assert response.status_code == code, response.text
        return response.json()

    def launch(self, flow, **overrides):
        return self.post("/api/jobs", 201, flow=flow, overrides=overrides)["job_id"]

    def until(self, job_id, status):
        return wait_until(lambda: (j := self.get(f"/api/jobs/{job_id}"))["status"] == status and j)

    @contextmanager
    def stream(self, address, after=None):
        headers = {"Last-Event-ID": after} if after else {}
        with self.client.stream("GET", address, headers=headers) as response:
            assert response.status_code == 200, response.read()
            assert response.headers["content-type"].startswith("text/event-stream")
            yield _events(response.iter_lines())

    def events(self, address, after=None):
        with self.stream(address, after) as events:
            return list(events)


def _events(lines):
    fields = {}
    for line in lines:
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
            continue
        if "data" in fields:
            yield Event(
                fields.get("id"), fields.get("event", "message"), json.loads(fields["data"])
            )
        fields = {}
