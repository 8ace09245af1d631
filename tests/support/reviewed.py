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
    """Runs a flow's text until it ends or parks, where the server sees it. Returns the id."""
    monkeypatch.setenv("SAAGE_HOME", str(served.home))

    def start(text, **options):
        (flow := tmp_path / "flow.yaml").write_text(textwrap.dedent(text))
        return api.run_flow(flow, workspace=work, run_id=secrets.token_hex(5), **options).run_id

    return start


def command(line):
    """A flow whose one step, `edit`, runs this."""
    script = textwrap.indent(textwrap.dedent(line).strip(), " " * 6)
    return f"snapshots: true\nworkflow:\n  - id: edit\n    type: command\n    run: |\n{script}\n"
