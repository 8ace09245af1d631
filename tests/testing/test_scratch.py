"""A test changes nothing outside its scratch folder."""

import os
import subprocess
import venv

import pytest

from saage import UsageError
from saage.testing import check_flow
from saage.testing import scratch as copying

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")


def output(project, run, top="", script=""):
    project.write("app/flow.yaml", f"{top}\nworkflow: [{{id: c, type: command, run: '{run}'}}]")
    project.write("app/script.yaml", script)
    return check_flow("app").shared["results"]["c"]["stdout"].split()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("workspace", ["..", "../data", "{root}/data", "~/data", "."])
def test_a_workspace_anywhere_is_copied(project, monkeypatch, workspace):
    monkeypatch.setenv("HOME", str(project.folder))
    for folder in (".", "data", "app"):
        project.write(f"{folder}/kept.txt", "mine")
    top = f"workspace: {workspace.format(root=project.folder.as_posix())}"
    run = "cat kept.txt; echo x > kept.txt; touch {{ workspace }}/new {{ flow_dir }}/new"
    assert output(project, run, top) == ["mine"]
    assert {path.read_text() for path in project.folder.rglob("kept.txt")} == {"mine"}
    assert list(project.folder.rglob("new")) == []


def test_skills_and_subflows_outside_the_folder_resolve(project):
    project.write(".git/HEAD", "")
    project.write(".claude/skills/shelved/SKILL.md", "Be brief.")
    project.write("lib/data.txt", "from lib")
    project.write(
        "lib/flow.yaml",
        "workflow: [{id: c, type: command, run: 'cd {{ flow_dir }}; mv data.txt x; cat x'}]\n"
        "outputs: {text: results.c.stdout}",
    )
    project.write(
        "app/flow.yaml",
        "workflow: [{id: a, type: agent, skill: shelved}, {id: sub, type: flow, flow: ../lib}]",
    )
    project.write("app/script.yaml", "replies: {a: Yes.}")
    assert check_flow("app").shared["results"]["sub"] == {"text": "from lib"}
    assert project.read("lib/data.txt") == "from lib"


def test_what_git_ignores_is_left_behind(project):
    project.write("app/.gitignore", "work/\n*.bin\n")
    for name in ("work/old.txt", "model.bin", "node_modules/x.js", "data.csv"):
        project.write(f"app/{name}", "x")
    assert output(project, "ls; ls ..", "workspace: work") == [
        "data.csv",
        "flow.yaml",
        "script.yaml",
        "work",
    ]


@pytest.mark.parametrize("workspace", ["work", "../data"])
def test_a_script_can_name_the_files_to_start_from(project, workspace):
    for name in ("app/work/real", "data/real", "app/fixture/small"):
        project.write(name, "x")
    assert output(project, "ls", f"workspace: {workspace}", "workspace: fixture") == ["small"]


def test_too_large_a_copy_is_refused(project, monkeypatch):
    monkeypatch.setattr(copying, "MOST_BYTES", 1000)
    project.write("big", "x" * 2000)
    with pytest.raises(UsageError, match="over the limit"):
        output(project, "ls", "workspace: ..")


@posix_only
def test_no_link_leads_out_of_the_copy(project):
    outside, inside = project.write("data/a", "out"), project.write("app/b", "in")
    for name, target in {"to_a": outside, "to_b": inside, "to_data": outside.parent}.items():
        (project.folder / "app" / name).symlink_to(target)
    run = "cat to_a; echo 1 > to_a; echo 2 > to_b; cat b; mkdir -p to_data; touch to_data/new"
    assert output(project, run) == ["out2"]
    assert (project.read("data/a"), project.read("app/b")) == ("out", "in")
    assert os.listdir("data") == ["a"]


@posix_only
def test_the_venv_is_usable_though_not_copied(project):
    venv.create("app/.venv", symlinks=True)
    [packages] = project.folder.glob("app/.venv/lib/*/site-packages")
    (packages / "only_here.py").write_text("print('found')")
    run = "{{ python }} -m only_here; .venv/bin/python -m only_here"
    assert output(project, run) == ["found", "found"]
    assert (packages / "only_here.py").exists()


def test_a_repository_keeps_its_history_and_is_not_changed(project):
    git = "git -c user.name=t -c user.email=t@t"
    project.write("a.txt", "1")
    setup = f"git init -q -b trunk && git add . && {git} commit -qm first"
    subprocess.run(setup, shell=True, check=True)
    project.write("a.txt", "22")
    before = snapshot(project.folder / ".git")
    run = f"git diff --name-only; {git} commit -qam second; git log --format=%s trunk; git remote"
    assert output(project, run, "workspace: ..") == ["a.txt", "second", "first"]
    assert snapshot(project.folder / ".git") == before
