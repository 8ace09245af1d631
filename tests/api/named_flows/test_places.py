"""Which flow a name means, and where it works."""

import subprocess
from pathlib import Path

import pytest

import saage

ROOT = Path(__file__).parents[3]
MARK = "# Leaves a mark.\nworkflow: {id: mark, type: command, run: echo x > mark}\n"


def workspace_of(project, *args, code=0):
    return Path(project.saage("run", *args, "--json", code=code).shared["workspace"])


def test_list_gives_each_name_once_with_its_origin(project, installed):
    project.write("flows/pipeline/flow.yaml", MARK)
    project.write(installed / "pipeline/flow.yaml", MARK)
    project.write(installed / "ask/WORKFLOW.md", '---\ndescription: "a\\e[2Jb"\n---\nAnswer.')
    project.write(installed / "broken.yaml", "workflow: 3")
    flows = {f["name"]: f for f in project.saage("flows", "list", "--json", code=0).json}
    origins = [flows[name]["origin"] for name in ("pipeline", "ask", "broken", "code_review")]
    assert origins == ["project", "user", "user", "built-in"]
    assert [(k["name"], k["required"]) for k in flows["ask"]["knobs"]] == [("prompt", True)]
    listed = project.saage("flows", "list", code=0).stdout
    assert r"a\x1b[2Jb" in listed and "invalid: " in listed


def test_an_installed_flow_works_in_the_current_folder_however_it_is_given(
    project, installed, tmp_path
):
    file = project.write(installed / "mark/flow.yaml", MARK)
    lone = project.write(installed / "lone.yaml", MARK)
    elsewhere = project.write(tmp_path / "dev/flow.yaml", MARK)
    (installed / "linked").symlink_to(elsewhere.parent)
    for flow in ("mark", file, file.parent, "lone", lone, "linked", elsewhere):
        assert workspace_of(project, flow) == project.folder
    project.write(file, "workspace: scratch\n" + MARK)
    assert workspace_of(project, file) == project.folder / "scratch"


def test_an_installed_flow_is_refused_in_its_own_folder(project, installed, monkeypatch):
    folder = project.write(installed / "mark/flow.yaml", MARK).parent
    monkeypatch.chdir(folder)
    assert "its own folder" in project.saage("run", "mark", code=2).stderr
    assert not (folder / "mark").exists()


def test_a_projects_flow_works_in_its_own_folder(project):
    project.write("flows/mark/flow.yaml", MARK)
    assert workspace_of(project, "mark") == project.folder / "flows/mark"


def test_a_projects_workflow_works_in_the_current_folder_however_it_is_given(
    project, tmp_path, monkeypatch
):
    place = project.folder / ".agents/workflows"
    file = project.write(place / "mark/flow.yaml", MARK)
    lone = project.write(place / "lone.yaml", "workspace: .\n" + MARK)
    elsewhere = project.write(tmp_path / "dev/flow.yaml", MARK)
    (place / "linked").symlink_to(elsewhere.parent)
    for flow in ("mark", file, file.parent, "lone", lone, "linked"):
        assert workspace_of(project, flow) == project.folder
        (project.folder / "mark").unlink()
    launched = saage.wait_for_run(saage.launch_flow("mark"))
    assert launched.shared["workspace"] == str(project.folder)
    monkeypatch.chdir(project.write("src/a.py", "").parent)
    for flow in ("../.agents/workflows/mark", "../.agents/workflows/linked"):
        assert workspace_of(project, flow) == project.folder / "src"
    project.write(file, "workspace: ../../..\n" + MARK)
    assert workspace_of(project, file) == project.folder


def test_a_projects_workflow_is_tested_in_a_copy_of_the_current_folder(project):
    project.write("app.py", "print(1)\n")
    flow = "workflow: {id: c, type: command, run: 'cat app.py {{ flow_dir }}/note > seen'}"
    project.write(".agents/workflows/w/flow.yaml", flow)
    project.write(".agents/workflows/w/note", "noted")
    project.write(".agents/workflows/w/script.yaml", r"expect: {files: {seen: 'print.*\nnoted'}}")
    project.saage("test", "w", code=0)
    project.write(".agents/workflows/w/start/app.py", "other\n")
    script = r"{workspace: start, expect: {files: {seen: 'other\nnoted'}}}"
    project.write(".agents/workflows/w/script.yaml", script)
    project.saage("test", "w", code=0)
    assert not (project.folder / "seen").exists()


def test_code_review_reviews_the_repository_that_it_is_run_in(project, model):
    project.write("mine.py", "a = 1\n")
    for command in ("init -q", "add .", "-c user.name=t -c user.email=t@t commit -qm first"):
        subprocess.run(["git", *command.split()], check=True)
    project.write("mine.py", "a = 2\n")
    model.queue('{"findings": []}')
    project.saage("run", "code_review", "--set", 'angles=["all"]', "--run-id", "r", code=0)
    assert "+a = 2" in model.requests[0].system + model.requests[0].last
    assert {path.name for path in project.folder.iterdir()} == {".git", "mine.py", "review-r.md"}


@pytest.mark.parametrize("how", ["flag", "config", "script", "checkout"])
def test_a_demo_works_in_a_folder_of_its_own(project, demos, home, monkeypatch, how):
    project.write("units.py", "# TODO: mine\n")
    arguments = ["loop_until_done", "--provider", "scripted"]
    if how == "config":
        project.write(home / ".saage/config.yaml", "provider: {type: scripted}")
        arguments = ["loop_until_done"]
    elif how == "script":
        arguments += ["--script", ROOT / "flows/loop_until_done/script.yaml"]
    elif how == "checkout":
        monkeypatch.chdir(ROOT)
        arguments[0] = "flows/loop_until_done"
    assert workspace_of(project, *arguments).parent == demos
    assert [path.read_text() for path in project.folder.iterdir()] == ["# TODO: mine\n"]


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_name_means_the_same_file_when_resumed_elsewhere(project, tmp_path, monkeypatch, as_dict):
    steps = [
        {"id": "wait", "type": "gate", "prompt": "Go?"},
        {"id": "sub", "type": "flow", "flow": "helper"},
        {"id": "ask", "type": "agent", "skill": "voice"},
    ]
    for folder in (project.folder, tmp_path / "other"):
        sub = f"workflow: {{id: a, type: assign, values: {{n: 1}}}}\noutputs: {{of: \"'{folder.name}'\"}}"
        project.write(folder / "flows/helper/flow.yaml", sub)
        project.write(folder / ".claude/skills/voice/SKILL.md", f"Speak as {folder.name}.")
    file = project.write(tmp_path / "main/flow.yaml", f"workflow: {steps}")
    script = project.write("script.yaml", "replies: {ask: Done.}")
    flow = {"workflow": steps} if as_dict else file
    assert saage.run_flow(flow, script=script, run_id="r").status == "waiting"
    monkeypatch.chdir(tmp_path / "other")
    results = project.saage("approve", "r", "--json", code=0).shared["results"]
    assert results["sub"] == {"of": "project"}
    (opening,) = (line["value"] for line in project.ledger() if line.get("kind") == "opening")
    assert opening["system"] == "Speak as project."
