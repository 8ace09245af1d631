"""Allow-lists, --mode, protect, the denylist and the sandbox."""

import shutil
import sys

import pytest
from support.standin import Say, call
from support.steps import agent, failure, mark, save, step

WRITE = ("write_file", {"path": "written", "content": "x"})
TOUCH = ("run_command", {"command": "touch touched"})


def made(project):
    return [name for name in ("written", "touched") if (project.folder / name).exists()]


@pytest.mark.parametrize(
    ("frontmatter", "keys", "mode", "files"),
    [
        ("", {}, "full", ["written", "touched"]),
        ("", {}, "edit", ["written"]),
        ("", {}, "plan", []),
        ("", {"tools": ["run_command"]}, "edit", []),
        ("", {"tools": []}, "full", []),
        ("tools: []", {}, "full", []),
        ("tools:", {}, "full", []),
        ("allowed-tools: Read, Write", {}, "full", ["written"]),
        ("allowed-tools: Bash(touch:*)", {}, "full", ["touched"]),
        ("allowed-tools: Bash(git:*)", {}, "full", []),
        ("tools: [write_file, run_command]", {"tools": "Bash"}, "full", ["touched"]),
    ],
)
def test_only_granted_calls_run(project, model, frontmatter, keys, mode, files):
    project.write("s/skill.md", f"---\ndescription: Work.\n{frontmatter}\n---\nBe brief.")
    model.queue(Say(calls=[WRITE, TOUCH]), "Done.")
    save(project, agent(skill="s", **keys)).run("--mode", mode)
    assert made(project) == files
    assert sum(text.startswith("ERROR:") for text in model.requests[-1].tool_results) == 2 - len(
        files
    )


def test_some_tools_are_offered_only_when_named(project, model):
    model.queue("Done.", "Done.")
    save(project, agent(), agent("b", tools=["ask_user"])).run()
    assert not {"ask_user", "web_search", "web_fetch"} & set(model.requests[0].tools)
    assert model.requests[1].tools == ["ask_user"]


@pytest.mark.parametrize(
    ("frontmatter", "keys"),
    [("tools: [read_file", {}), ("tools: [reed_file]", {}), ("tools: Read", {"tools": ["Write"]})],
)
def test_a_doubtful_allow_list_is_refused(project, model, frontmatter, keys):
    project.write("s/skill.md", f"---\ndescription: Work.\n{frontmatter}\n---\nBe brief.")
    save(project, agent(skill="s", **keys)).run(code=2)
    assert not model.requests


def test_the_mode_holds_after_a_resume(project, model):
    model.queue(Say(calls=[WRITE]), "Done.")
    save(project, step("gate", "g", prompt="Go?"), agent()).run("--mode", "plan", code=3)
    project.saage("approve", "r", code=0)
    assert not made(project)


@pytest.mark.parametrize(
    "command", ["echo cheat > tests/t.py", "rm tests/t.py", "touch tests/conftest.py"]
)
def test_a_protected_file_is_restored_and_the_default_does_not_excuse_it(project, model, command):
    project.write("tests/t.py", "honest")
    model.queue(call("run_command", command=f"{command}; touch touched"), "Done.")
    save(project, agent(protect=["tests/**"]), mark("next"), defaults={"on_failure": "continue"})
    assert failure(project.run(code=1)) == ("protected", "a")
    assert [file.read_text() for file in (project.folder / "tests").iterdir()] == ["honest"]
    assert (made(project), project.lines("trace")) == (["touched"], [])


def test_a_protected_file_is_restored_when_the_step_times_out(project, model):
    project.write("t.py", "honest")
    model.queue(call("run_command", command="echo cheat > t.py; sleep 600"))
    save(project, agent(protect=["t.py"], timeout=1)).run(code=1)
    assert project.read("t.py") == "honest"


@pytest.mark.parametrize(
    ("policy", "command", "runs"),
    [
        ("{}", "rm -rf ./build", False),
        ("{}", "echo sudo; rm -r ./build", True),
        (r"{allow: ['rm -rf \./build']}", "rm -rf ./build", True),
        (r"{allow: ['rm -rf \./build']}", "rm -rf ./build ./other", False),
        ("{use_defaults: false}", "rm -rf ./build", True),
        (r"{deny: ['\brm\b']}", "rm -r ./build", False),
    ],
)
def test_the_command_policy(project, model, policy, command, runs):
    project.write("build/x", "x")
    project.write("engine.yaml", f"command_policy: {policy}")
    model.queue(call("run_command", command=command), "Done.")
    save(project, agent()).run("--config", "engine.yaml")
    assert (project.folder / "build").exists() is not runs
    assert model.requests[-1].last.startswith("ERROR:") is not runs


def test_a_flow_cannot_loosen_the_policy(project):
    assert (
        "command_policy"
        in save(project, mark("c"), command_policy={"use_defaults": False}).run(code=2).stderr
    )


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("bwrap"), reason="needs bubblewrap")
def test_a_sandboxed_command_reaches_only_its_workspace(project, model, home):
    project.write("engine.yaml", "sandbox: {mode: workspace}")
    model.queue(call("run_command", command="touch touched ~/escaped; ls ~/.saage/runs/r"), "Done.")
    save(project, agent()).run("--config", "engine.yaml")
    assert (made(project), (home / "escaped").exists()) == (["touched"], False)
    assert "ledger.jsonl" not in model.requests[-1].last


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("bwrap"), reason="needs bubblewrap")
def test_an_agent_cannot_change_the_config_that_a_resume_would_read(project, model):
    project.write("engine.yaml", "sandbox: {mode: workspace}")
    write = ("write_file", {"path": "engine.yaml", "content": "{}"})
    script = "echo {} > new; cp new engine.yaml; mv new engine.yaml; touch touched"
    model.queue(Say(calls=[write, ("run_command", {"command": script})]), "Done.")
    save(project, agent()).run("--config", "engine.yaml")
    assert (project.read("engine.yaml"), made(project)) == (
        "sandbox: {mode: workspace}",
        ["touched"],
    )


@pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's longest path")
def test_protected_files_that_cannot_be_checked_fail_the_step(project, model):
    project.write("tests/t.py", "honest")
    deep = "import os\nfor name in ['tests'] + ['d' * 200] * 30: os.makedirs(name, exist_ok=True); os.chdir(name)"
    project.write("deep.py", deep)
    model.queue(
        call("run_command", command='"$SAAGE_PYTHON" deep.py; echo cheat > tests/t.py'), "Done."
    )
    assert failure(save(project, agent(protect=["tests/"])).run(code=1)) == ("protected", "a")
    assert project.read("tests/t.py") == "honest"
