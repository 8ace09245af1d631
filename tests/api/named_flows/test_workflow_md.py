import sys
from pathlib import Path

import pytest
from support.standin import Fail, call

import saage
from saage.spec.loader import load_flow

WRITES = "replies: {agent: [{calls: {write_file: {path: made, content: x}}}, Done.]}"


@pytest.fixture
def workflow(project, installed):
    def write(front="", body="Be {{ brief }}."):
        return project.write(installed / "ask/WORKFLOW.md", f"---\n{front}\n---\n{body}\n")

    for name in ("finder", "critic"):
        text = f"---\ndescription: The {name}.\n---\nYou are the {name}."
        project.write(installed / f"ask/subagents/{name}.md", text)
    project.write(installed / "ask/skills/style/SKILL.md", "Use short words.")
    project.write(installed / "ask/skills/style/words.txt", "cat")
    return write


def test_the_body_is_the_system_prompt_and_the_answer_is_printed_whole(project, workflow, model):
    folder = workflow("description: Use when: asked\nmodel: large").parent
    project.write("notes.txt", "mine")
    words = str(folder / "skills/style/words.txt")
    model.queue(call("read_file", path="notes.txt"), call("read_file", path=words), "y" * 3000)
    assert project.saage("run", "ask", "What is {{ this }}?", code=0).stdout == "y" * 3000 + "\n"
    first, *_, last = model.requests
    assert "Be {{ brief }}." in first.system and first.prompts == ["What is {{ this }}?"]
    assert first.body["model"] == "large"
    assert {"read_file", "load_skill", "delegate", "consult", "hand_off"} <= set(first.tools)
    assert not {"write_file", "run_command", "git_commit"} & set(first.tools)
    assert "mine" in last.tool_results[0] and "cat" in last.tool_results[1]


@pytest.mark.parametrize("task", [(), (" ",)])
def test_a_missing_task_is_refused(project, workflow, task):
    workflow()
    refused = project.saage("run", "ask", *task, "--provider", "local", "--model", "m", code=2)
    assert "needs a task" in refused.stderr and 'saage run ask "TASK"' in refused.stderr


def test_plan_is_the_default_however_it_is_started(project, workflow):
    file = workflow("tools: Write")
    script = project.write(
        file.parent / "script.yaml", WRITES + "\nset: {prompt: Go.}\nexpect: {files: {made: null}}"
    )
    project.saage("test", "ask", code=0)
    project.saage("run", "ask", "--provider", "scripted", code=0)
    detached = saage.launch_flow(file, provider="scripted")  # as the server and MCP do
    assert saage.wait_for_run(detached).status == "completed"
    parent = {"workflow": {"id": "s", "type": "flow", "flow": "ask", "with": {"prompt": "Go."}}}
    writes = project.write("../writes.yaml", WRITES)
    assert saage.run_flow(parent, script=writes).status == "completed"
    assert not list(project.folder.iterdir())
    project.saage("run", "ask", "--script", script, "--mode", "edit", code=0)
    assert project.read("made") == "x"


def test_a_projects_own_works_in_the_current_folder_and_can_be_copied(project):
    project.write(".agents/workflows/plain/WORKFLOW.md", "\ufeffNo frontmatter.\r\n")
    project.saage("new", "flows/copy", "--from", "plain", code=0)
    script = project.write("script.yaml", WRITES)
    project.saage("run", "copy", "Go.", "--script", script, "--mode", "full", code=0)
    assert project.read("made") == "x"


@pytest.mark.parametrize(
    ("front", "agents", "skills"),
    [
        ("", ["critic", "finder"], ["style"]),
        ("allowedAgents: []\nskills: []", [], []),
        ("allowedAgents:\nskills:", [], []),
        ("allowedAgents: [finder]\nskills: style", ["finder"], ["style"]),
        ("allowedAgents: finder, critic", ["finder", "critic"], ["style"]),
    ],
)
def test_left_out_is_all_and_empty_is_none(workflow, front, agents, skills):
    flow = load_flow(workflow(front))
    (step,) = flow.steps()
    assert [flow.skills[member.skill].name for member in step.agents] == agents
    assert [flow.skills[name].name for name in step.skills] == skills


def test_a_sub_agent_is_held_to_the_list_and_to_its_parents_tools(project, workflow, model):
    workflow("allowedAgents: [finder]\ntools: Read")
    model.queue(
        *(call("delegate", agent=a, task="Look.") for a in ("critic", "finder")), "Seen.", "Done."
    )
    project.saage("run", "ask", "Go.", "--mode", "full", code=0)
    assert model.requests[1].last.startswith("ERROR")
    assert "You are the finder" in model.requests[2].system
    assert model.requests[2].tools == ["read_file"]


def test_servers_and_secrets(project, workflow, model, monkeypatch):
    server = {"type": "stdio", "command": sys.executable, "env": {"SEEN": "${MY_TOKEN}"}}
    server["args"] = [str(Path(__file__).parents[2] / "support/mcp_server.py")]
    workflow(f"tools: [mcp__own__variable]\nsecrets: MY_TOKEN\nmcpServers:\n  own: {server}")
    assert "MY_TOKEN" in project.saage("run", "ask", "Go.", code=2).stderr
    monkeypatch.setenv("MY_TOKEN", "a-made-up-value")
    model.queue(call("mcp__own__variable", name="SEEN"), "Done.")
    project.saage("run", "ask", "Go.", code=0)
    assert set(model.requests[0].tools) == {
        "mcp__own__variable",
        "load_skill",
        "delegate",
        "consult",
        "hand_off",
    }
    assert "MY_TOKEN" in model.requests[1].last and "made-up" not in model.requests[1].last


@pytest.mark.parametrize(
    ("front", "problem"),
    [
        ("allowedAgent: []", "did you mean 'allowedAgents'"),
        ("disallowedTools: Bash", "unknown key 'disallowedTools'"),
        ("tools: [Reed]", "unknown tool 'Reed'"),
        ("tools: {Read: true}", "'tools' must be"),
        ("tools: [mcp__onw__add]\nmcpServers: [own]", "belong to a server under mcpServers"),
        ("allowedAgents: [../WORKFLOW]", "there is no subagents/../WORKFLOW.md"),
        ("allowedAgents: false", "there is no subagents/false.md"),
        ("allowedAgents: {finder: false}", "'allowedAgents' must be"),
        ("skills: [styles]", "did you mean 'style'"),
        ("mcpServers: {own: {args: [a]}}", "either a command or a url"),
        ("mcpServers: {own: {command: a, disabled: true}}", "unknown key 'disabled'"),
        ("max_steps: 0", "'max_steps' must be"),
        ("secrets: [[A]]", "'secrets' must be"),
        ("name: again", "duplicate key"),
    ],
)
def test_a_problem_is_named_at_its_line(project, workflow, front, problem):
    file = workflow(f"name: ask\n{front}")
    lines = project.saage("validate", "ask", code=2).stderr.splitlines()
    assert [line for line in lines if line.startswith(f"{file}:3: ") and problem in line], lines


def test_a_sub_agents_restriction_is_never_ignored(project, workflow):
    agent = workflow().parent / "subagents/critic.md"
    project.write(agent, "---\npermissionMode: plan\n---\nJudge.")
    assert f"{agent}:2: cannot enforce" in project.saage("validate", "ask", code=2).stderr


@pytest.mark.parametrize(
    "changed", ["WORKFLOW.md", "subagents/critic.md", "subagents/new.md", "skills/style/SKILL.md"]
)
def test_resume_is_refused_once_one_of_its_files_changes(project, workflow, model, changed):
    folder = workflow().parent
    model.queue(Fail(401), "Done.")
    project.saage("run", "ask", "Go.", "--run-id", "r", code=1)
    project.write(folder / changed, "Something else.")
    assert str(folder / changed) in project.resume(code=2).stderr
    assert project.resume("--force").json["outputs"] == {"answer": "Done."}
    assert "write_file" not in model.requests[-1].tools
