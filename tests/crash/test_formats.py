"""What an earlier release stored must always open and resume. Never edit a fixture; add one."""

import shutil
from pathlib import Path

import pytest


@pytest.fixture(
    params=sorted(Path(__file__).parent.glob("fixtures/format_*")), ids=lambda p: p.name
)
def stored(request, project, monkeypatch):
    shutil.copytree(request.param, project.folder, dirs_exist_ok=True)
    monkeypatch.setenv("SAAGE_HOME", str(project.folder / "home"))
    (project.folder / "home/credentials.toml").chmod(0o600)
    ledger = project.run_folder() / "ledger.jsonl"
    ledger.write_bytes(ledger.read_bytes().replace(b"/FIXTURE", bytes(project.folder.resolve())))
    return project


def test_it_opens(stored):
    (run,) = stored.saage("runs", "--json").json
    assert (run["status"], run["position"], run["cost_usd"]) == ("failed", "both/write", 0.5)
    assert "loss=1e-05" in stored.saage("logs", "r", "train", code=0).stdout
    assert "append_file" in stored.saage("report", "r", code=0).stdout
    doctor = stored.saage("doctor", code=0).stdout
    assert "openrouter some/model" in doctor
    assert "HF_TOKEN" in doctor


def test_it_resumes_in_mid_conversation(stored):
    stored.write("flow/script.yaml", "replies: {write: [Done.]}")
    stored.resume(code=3)
    result = stored.saage("approve", "r", "--json", code=0).json
    assert result["outputs"] == {
        "said": "Done. 3.10 1e-05",
        "names": ["ok", "failed"],
        "end": "400\nloss=1e-05\n",
    }
    assert (result["shared"]["odd"], result["usage"]["cost_usd"]) == ({"$key": "nan"}, 0.5)
    assert [failure["step"] for failure in result["tolerated"]] == ["each[1]/sub/only_a"]
    assert (stored.lines("flow/marks"), stored.lines("flow/notes")) == (["train"] * 4, ["once"])
    assert stored.lines("flow/tidied") == ["failed", "completed"]
