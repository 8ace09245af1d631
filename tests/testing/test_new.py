import json
import os
import stat

import jsonschema
import pytest
import yaml

from saage.spec.loader import load_flow


@pytest.mark.parametrize("source", [(), ("--from", "code_review")])
def test_a_new_flow_passes_its_test_and_its_schema(project, source):
    said = project.saage("new", "flows/my flow", *source, code=0).stdout
    assert "saage test 'flows/my flow'" in said
    project.saage("run", "my flow", "--provider", "scripted", code=0)
    project.saage("test", "flows/my flow", code=0)
    text = project.read("flows/my flow/flow.yaml")
    assert text.startswith("# yaml-language-server: $schema=flow.schema.json\n")
    schema = json.loads(project.read("flows/my flow/flow.schema.json"))
    jsonschema.validate(yaml.safe_load(text), schema)
    assert load_flow("my flow").spec.description.startswith(("Write a short", "Review a git"))


def test_a_copy_of_a_copy_has_one_schema_line_and_no_old_work(project):
    project.saage("new", "a", code=0)
    project.write("a/work/old.txt", "x")
    os.remove("a/.gitignore")
    project.saage("new", "b", "--from", "a", code=0)
    assert project.read("b/flow.yaml") == project.read("a/flow.yaml")
    assert not os.path.exists("b/work")


def test_a_copy_of_a_read_only_flow_can_be_edited(project):
    project.write("a/flow.yaml", "workflow: [{id: a, type: agent, skill: mine}]")
    project.write("a/mine/skill.md", "Text.").chmod(0o444)
    project.saage("new", "b", "--from", "a", code=0)
    assert os.stat("b/mine/skill.md").st_mode & stat.S_IWUSR


def test_a_lone_file_brings_its_skills_and_not_its_neighbours(project):
    project.write("flows/one.yaml", "workflow: [{id: a, type: agent, skill: mine}]")
    for name in ("mine/skill.md", "mine/notes.txt", "other/skill.md", "two.yaml"):
        project.write(f"flows/{name}", "Text.")
    project.saage("new", "copy", "--from", "one", code=0)
    assert sorted(os.listdir("copy")) == ["flow.schema.json", "flow.yaml", "mine"]
    assert project.read("copy/mine/notes.txt") == "Text."


def test_a_path_that_no_longer_leads_anywhere_is_reported(project):
    project.write("skills/s/skill.md", "Text.")
    project.write("a/flow.yaml", "workflow: [{id: a, type: agent, skill: ../skills/s}]")
    assert "missing skill '../skills/s'" in project.saage("new", "x/b", "--from", "a").stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["mine"], "exists already"),
        (["mine/flow.yaml"], "exists already"),
        (["mine/flow.yaml/x"], "cannot make"),
        ([""], "NAME is empty"),
        (["x", "--from", "turnament"], "did you mean 'tournament'?"),
    ],
)
def test_a_refusal_changes_nothing(project, args, message):
    project.write("mine/flow.yaml", "precious")
    assert message in project.saage("new", *args, code=2).stderr
    assert (os.listdir(), os.listdir("mine")) == (["mine"], ["flow.yaml"])
    assert project.read("mine/flow.yaml") == "precious"
