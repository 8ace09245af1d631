"""Runs for the server's pages of changes, each in a workspace of its own."""

import secrets
import textwrap

import pytest

from saage import api


@pytest.fixture
def work(tmp_path):
    (folder := tmp_path / "work").mkdir()
    return folder


@pytest.fixture
def start(served, work, tmp_path, monkeypatch):
    """Runs a flow's text where the server sees it, and returns the run's id."""
    monkeypatch.setenv("SAAGE_HOME", str(served.home))

    def start(text, detach=False):
        (flow := tmp_path / "flow.yaml").write_text(textwrap.dedent(text))
        (api.launch_flow if detach else api.run_flow)(
            flow, workspace=work, run_id=(job := secrets.token_hex(5))
        )
        return job

    return start


def command(line):
    """A flow whose one step, `edit`, runs this."""
    script = textwrap.indent(textwrap.dedent(line).strip(), " " * 6)
    return f"snapshots: true\nworkflow:\n  - id: edit\n    type: command\n    run: |\n{script}\n"
