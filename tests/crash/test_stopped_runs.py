"""Runs that an earlier release left unfinished resume to the right end, and repeat nothing.

fixtures/README.md says where each one stopped. Its commands mark themselves in `begun` and `done`.
"""

import json
import os
import socket
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from support.repos import git

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the runs were made with POSIX paths")


@pytest.fixture
def unpack(project, monkeypatch):
    def unpack(name, status="interrupted"):
        archive = Path(__file__).parent / f"fixtures/stopped/{name}.tar.gz"
        subprocess.run(["tar", "-xzof", archive], cwd=project.folder, check=True)
        host = f'"host":{json.dumps(socket.gethostname())}'.encode()
        for path in filter(Path.is_file, project.folder.rglob("*")):
            if b"/FIXTURE" in (old := path.read_bytes()):
                new = old.replace(b"/FIXTURE", bytes(project.folder.resolve()))
                path.write_bytes(new.replace(b'"host":"HOST"', host))
        monkeypatch.setenv("SAAGE_HOME", str(project.folder / "home"))
        assert [run["status"] for run in project.saage("runs", "--json").json] == [status]
        project.saage("logs", "r", code=0)
        project.saage("report", "r", code=0)

    return unpack


def assert_each_ran_once(project, names, killed=()):
    assert sorted(project.lines("flow/done")) == sorted(names)
    assert Counter(project.lines("flow/begun")) == Counter([*names, *killed])


def test_in_a_conversation_with_a_command_in_flight(project, unpack):
    unpack("agent")
    result = project.resume().json
    assert result["outputs"] == {"said": "first", "answer": "Done."}
    assert (result["usage"]["input_tokens"], result["usage"]["cost_usd"]) == (600, 0.875)
    assert project.lines("flow/work/notes") == ["committed", "uncommitted", "one", "two"]
    assert_each_ran_once(project, ["first", "tool", "last"])
    steps = project.saage("report", "r", "--format", "json").json["steps"]
    (entries,) = (step["entries"] for step in steps if step["id"] == "write")
    assert sum("said=tool" in e["text"] for e in entries if e["kind"] == "result") == 1


def test_in_a_worktree(project, unpack):
    unpack("worktree")
    assert project.resume().json["outputs"] == {"said": "one"}
    assert project.lines("flow/work/notes") == ["committed", "uncommitted", "one", "two"]
    assert sorted(os.listdir("flow/work")) == [".git", "new", "notes", "score"]
    assert_each_ran_once(project, ["one", "two", "check"], killed=["two"])


def test_in_a_fan_out(project, unpack):
    unpack("fan_out")
    assert project.resume().json["outputs"] == {"said": [f"said={item}" for item in "abcdef"]}
    for item in "abcdef":
        assert project.lines(f"flow/work/{item}.txt") == ["begun", f"said={item}"]
    assert project.lines("flow/work/notes") == ["committed", "uncommitted"]
    assert_each_ran_once(project, list("abcdef"), killed=["d"])


def test_in_a_climb_after_a_kept_round(project, unpack):
    unpack("climb")
    first_gain = git("rev-parse", "saage/r", cwd="flow/work")
    outputs = project.resume().json["outputs"]
    assert outputs == {"best": 30, "tried": [20, 30, 5], "kept": [True, True, False]}
    assert project.lines("flow/work/score") == [git("show", "saage/r:score", cwd="flow/work")]
    assert project.lines("flow/work/score") == ["30"]
    assert git("rev-parse", "saage/r~1", cwd="flow/work") == first_gain
    scores = [f"score-{number}-{repeat}" for number in (0, 1, 2) for repeat in (1, 2)]
    proposals = ["propose-1", "propose-2", "propose-3"]
    assert_each_ran_once(project, [*scores, *proposals, "score-3-1"], killed=["score-2-2"])


def test_in_a_round_of_several_candidates(project, unpack):
    unpack("candidates")
    assert project.resume().json["outputs"] == {"best": 32, "tried": [1, 2, 21, 22, 31, 32]}
    assert project.lines("flow/work/score") == project.lines("flow/work/model") == ["32"]
    assert git("show", "saage/r:score", cwd="flow/work") == "32"
    begun = Counter(project.lines("flow/begun"))
    assert set(begun.values()) == {1} and sum(name.startswith("propose") for name in begun) == 6
    assert project.resume("--from", "climb[3]").json["outputs"]["best"] == 32


def test_at_a_gate(project, unpack):
    unpack("gate", status="waiting")
    (gate,) = project.saage("approve", "r", "--json", code=3).json["gates"]
    assert gate == {"path": "loop[2]/review", "prompt": "Go on after 2?"}
    result = project.saage("approve", "r", "--note", "fine", "--json", code=0).json
    assert result["outputs"] == {"log": "1" * 3000 + "2" * 3000, "note": "fine"}
    assert_each_ran_once(project, ["work-1", "work-2"])
