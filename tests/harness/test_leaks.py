import pytest
from support.standin import call
from support.steps import agent, mark, save, sh, step

import saage

KEY = "sk-made-up-0123456789"


def files_with_the_key(project):
    files = (file for file in project.run_folder().rglob("*") if file.is_file())
    return [file for file in files if KEY.encode() in file.read_bytes()]


def test_a_protected_files_copy_is_gone_once_the_run_completes(project, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    project.write(".env", f"OPENAI_API_KEY={KEY}")
    save(project, agent(protect=[".env"]), replies={"a": ["Done."]}).run()
    assert files_with_the_key(project) == []


def test_a_dict_flows_copy_holds_no_secret(project, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", KEY)
    flow = {"secrets": ["HF_TOKEN"], "workflow": [sh("c", "true", env={"AUTH": KEY})]}
    with pytest.raises(saage.UsageError, match="contains a secret"):
        saage.run_flow(flow, run_id="r")
    assert not project.run_folder().exists()


def test_a_knob_that_holds_a_secret_is_not_silently_swapped_for_its_mask(project, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", KEY)
    save(project, sh("c", "echo {{ url }} > used"), secrets=["DB_PASSWORD"], shared={"url": ""})
    outcome = project.run("--set", f"url=db://me:{KEY}@db", code=2)
    assert "the knob 'url' contains a secret" in outcome.stderr


def test_a_sub_flows_secret_is_not_given_to_the_parents_agents(project, model, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", KEY)
    save(project, mark("deploy"), file="deploy.yaml", secrets=["DEPLOY_TOKEN"])
    model.queue(call("run_command", command="env > seen"), "Done.")
    save(project, agent(), step("flow", "sub", flow="deploy.yaml")).run()
    assert not any(KEY in line for line in project.lines("seen"))
