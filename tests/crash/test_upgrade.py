"""A run of a built-in flow keeps its flow when an upgrade changes the installed one."""

import shutil

import pytest

from saage.spec import catalog

FLOW = """
snapshots: true
workflow:
  - {id: ask, type: gate, prompt: Go on?}
  - {id: inner, type: flow, flow: part}
outputs: {said: results.inner.said}
"""


@pytest.fixture
def upgrade(project, monkeypatch):
    def upgrade(place):
        monkeypatch.setattr(catalog, "_built_in_place", lambda: project.folder / "site" / place)
        project.write(f"site/{place}/demo/flow.yaml", FLOW)
        part = "workflow: [{id: say, type: command, run: printf old}]\n"
        project.write(
            f"site/{place}/demo/part/flow.yaml", part + "outputs: {said: results.say.stdout}"
        )
        (project.folder / "work").mkdir()
        monkeypatch.chdir(project.folder / "work")
        project.saage("run", "demo", "--run-id", "r", code=3)
        shutil.rmtree(project.folder / f"site/{place}/demo/part")
        new = "workflow: [{id: ask, type: gate, prompt: Go on?}]\noutputs: {said: \"'new'\"}"
        (project.folder / f"site/{place}/demo/flow.yaml").write_text(new)

    return upgrade


@pytest.mark.parametrize(
    ("place", "flags", "said"),
    [
        ("builtin_flows", [], "old"),
        ("builtin_flows", ["--force"], "old"),
        ("flows", [], "old"),
        ("flows", ["--force"], "new"),
    ],
)
def test_only_force_in_a_checkout_takes_the_new_flow(project, upgrade, place, flags, said):
    upgrade(place)
    outcome = project.saage("approve", "r", *flags, "--json", code=0)
    assert outcome.json["outputs"] == {"said": said}
    assert ("with the old version" in project.saage("logs", "r").stdout) == (said == "old")


def test_a_fork_keeps_it_too(project, upgrade):
    upgrade("builtin_flows")
    project.saage("approve", "r", code=0)
    fork = project.saage("fork", "r", "inner", "--json", code=0)
    assert fork.json["outputs"] == {"said": "old"}
