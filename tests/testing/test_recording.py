import shutil

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support.standin import Fail, Say, StandIn, call

import saage
from saage import documents
from saage.spec.script_yaml import Script
from saage.testing.yaml_writer import as_yaml
from saage.values import Spelled

AGENT = "workspace: work\nworkflow: [{id: a, type: agent, prompt: Go., set: {n: 'n=(\\d+)'}}]"


@pytest.fixture
def server():
    with StandIn() as server:
        yield server


def run(project, server, *args, code=0):
    flags = ("--provider", "local", "--model", "m", "--base-url", server.url())
    return project.run(*flags, *args, code=code)


def record(project, code=0, run_id="r"):
    """As from a fresh checkout, where the real run's files are not there to be copied."""
    project.write(".gitignore", "work/")
    outcome = project.saage("test", ".", "--record", run_id, code=code)
    return outcome, yaml.safe_load("\n".join(project.lines("script.yaml")))


def test_concurrent_branches_gates_and_knobs_replay_elsewhere(project, server, tmp_path):
    project.flow("""
        workspace: work
        shared: {version: 1.0}
        workflow:
          - id: each
            type: for_each
            over: [slow, quick]
            max_concurrency: 2
            body: {id: write, type: agent, prompt: "{{ item }}"}
          - {id: sign, type: gate, prompt: Ship?}
          - {id: now, type: command, run: "echo $$", set: {pid: '\\d+'}}
          - {id: tag, type: command, run: "echo {{ version }} > tag.txt"}
        outputs: {said: "results.each | map(attribute='result') | list"}
    """)

    def respond(request):
        item = request.prompts[0]
        if request.tool_results:
            return f"Wrote {item}.\nBye."
        arguments = {"path": str(project.folder / "work" / item), "content": f"{item} (1)\n"}
        return Say(calls=[("write_file", arguments)], delay=0.2 * (item == "slow"))

    server.respond = respond
    run(project, server, "--set", "version=3.10", code=3)
    project.saage("approve", "r", "--note", "no", code=0)
    outcome, script = record(project)
    assert list(script["replies"]) == ["each[0]/write", "each[1]/write"]
    assert script["gates"] == {"sign": [{"approved": True, "note": "no"}]}
    assert script["expect"]["outputs"] == {"said": ["Wrote slow.\nBye.", "Wrote quick.\nBye."]}
    assert script["expect"]["files"] == {
        "quick": r"quick \(1\)",
        "slow": r"slow \(1\)",
        "tag.txt": r"3\.10",
    }
    assert "gives other values: shared.pid\n" in outcome.stderr
    assert str(project.folder) not in project.read("script.yaml")
    moved = shutil.move(project.folder / "work", tmp_path / "gone")
    project.saage("test", shutil.copytree(project.folder, f"{moved}-copy"), code=0)
    assert not (project.folder / "work").exists()


def test_a_failure_is_recorded_but_not_once_it_has_been_redone(project, server):
    project.flow(AGENT + "\nfinally: [{id: bye, type: agent, prompt: Bye.}]")
    server.queue(Say("cut", stop="truncated"), "first", "n=7", "second")
    run(project, server, code=1)
    _, script = record(project)
    assert script["replies"] == {"a": [{"text": "cut", "stop": "truncated"}], "bye": ["first"]}
    assert script["expect"]["error"] == {"kind": "truncated", "step": "a"}
    earlier = project.read("script.yaml")
    project.resume()
    outcome, script = record(project)
    assert script["replies"] == {"a": ["n=7"], "bye": ["second"]}
    assert script["expect"] == {"status": "completed", "shared": {"n": 7}}
    assert "is now script.yaml.1.bak" in outcome.stderr
    assert project.read("script.yaml.1.bak") == earlier
    assert "bak" not in record(project)[0].stderr


def test_a_summary_is_not_a_reply(project, server):
    project.flow(AGENT)
    too_long = Fail(400, "prompt is too long", "invalid_request_error")
    server.queue(call("list_files"), too_long, "My notes.", "n=1")
    run(project, server, "--mode", "plan")
    _, script = record(project)
    assert script["replies"] == {"a": [{"calls": [{"list_files": {}}]}, "n=1"]}
    assert script["mode"] == "plan"


def test_what_a_person_answered_is_recorded(project, server):
    class Person:
        async def ask(self, prompt):
            return "007"

    project.flow("workspace: work\nworkflow: [{id: a, type: agent, prompt: Go, tools: ask_user}]")
    server.queue(call("ask_user", prompt="Who?"), "Hello.")
    result = saage.run_flow(
        ".", provider="local", model="m", base_url=server.url(), person=Person()
    )
    assert record(project, run_id=result.run_id)[1]["answers"] == ["007"]


def test_a_run_that_cannot_be_replayed_writes_nothing(project, server):
    project.flow(AGENT)
    server.queue(Fail(401, "bad key"), "n=1")
    run(project, server, code=1)
    assert "run r is halted" in record(project, code=2)[0].stderr
    project.resume()
    project.flow("workflow: [{id: other, type: agent, prompt: Go.}]")
    assert "run r is not of this flow" in record(project, code=2)[0].stderr
    assert not (project.folder / "script.yaml").exists()


TEXTS = st.one_of(
    st.text(),
    st.text(" \n\t\r\x85\u2028\ufeff#:-'\"a"),
    st.sampled_from(["1e3", "nan", "007", "12:30", "no", "~", "<<", "0x1F", "1_000", "2020-01-01"]),
)
LEAVES = st.one_of(
    TEXTS, st.none(), st.booleans(), st.integers(), st.floats(), st.just(Spelled("3.10"))
)


@settings(max_examples=100)
@given(value=st.dictionaries(st.text(), LEAVES | st.lists(LEAVES, max_size=3), max_size=3))
def test_a_script_reads_back_as_it_was_written(tmp_path, value):
    (file := tmp_path / "script.yaml").write_bytes(as_yaml({"set": value}).encode())
    assert repr(documents.load(file, Script).set) == repr(value)


@pytest.mark.parametrize("is_still_exported", [True, False])
def test_a_secret_in_a_written_file_stays_out_of_the_script(
    project, monkeypatch, is_still_exported
):
    monkeypatch.setenv("MY_TOKEN", "madeup" + "0123456789" * 9)
    project.flow("""
        workspace: work
        secrets: [MY_TOKEN]
        workflow: [{id: a, type: command, run: "echo token=$MY_TOKEN > auth; echo done > log"}]
    """).run()
    if not is_still_exported:
        monkeypatch.delenv("MY_TOKEN")
    _, script = record(project)
    assert script["expect"]["files"] == {"auth": "", "log": "done" if is_still_exported else ""}
    project.saage("test", ".", code=0)
