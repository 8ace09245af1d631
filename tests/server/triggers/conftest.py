import hmac
import json

import pytest
from support.project import wait_until
from support.served import Served

SECRET = "a-made-up-secret-of-some-length"
NOTE = """
    inputs: {text: {type: string, required: true}}
    workflow:
      - id: note
        type: command
        run: |
          printf '%s\\n' {{ text }}"$HOOK" >> ../../notes
          while [ -e ../../hold ]; do sleep 0.02; done
"""


class Site(Served):
    """A server whose flow `note` writes a line for each run, and lasts while `hold` exists."""

    secret = SECRET

    def __init__(self, folder):
        super().__init__(folder, HOOK=SECRET)
        self.flow("note", NOTE)
        self.hold = self.folder / "hold"

    def declare(self, **triggers):
        triggers = {name: {"flow": "note", **keys} for name, keys in triggers.items()}
        (self.home / "server.yaml").write_text(json.dumps({"triggers": triggers}))
        return self

    def deliver(self, name, event, secret=SECRET, **headers):
        body = event if isinstance(event, bytes) else json.dumps(event).encode()
        signature = "sha256=" + hmac.new(secret.encode(), body, "sha256").hexdigest()
        with self.stranger(**{"X-Hub-Signature-256": signature} | headers) as client:
            return client.post(f"/hooks/{name}", content=body)

    @property
    def notes(self):
        file = self.folder / "notes"
        return file.read_text(encoding="utf-8").splitlines() if file.exists() else []

    def noted(self, count):
        wait_until(lambda: len(self.notes) >= count)
        return self.notes


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path)
    monkeypatch.setenv("SAAGE_HOME", str(site.home))
    monkeypatch.chdir(site.folder)
    yield site
    site.hold.unlink(missing_ok=True)
    if site.process and site.process.poll() is None:
        site.stop()


@pytest.fixture
def dispatcher(site):
    """Makes a trigger's dispatcher in this process, as a server that starts would."""
    from saage.server.settings import load_settings
    from saage.server.state import ServerState

    return lambda name: ServerState(load_settings()).triggers.dispatchers[name]
