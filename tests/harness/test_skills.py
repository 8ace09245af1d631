"""Skills, offered skills, sub-agents and MCP servers."""

import sys
from pathlib import Path

import pytest
import support.standin
from support.standin import Say, call
from support.steps import agent, save, step

MCP_SERVER = Path(support.standin.__file__).with_name("mcp_server.py")


def skill(project, folder, description, body, more=""):
    project.write(f"{folder}/SKILL.md", f"---\ndescription: {description}\n{more}\n---\n{body}\n")


@pytest.mark.parametrize(("template", "word"), [(True, "cats"), (False, "{{ topic }}")])
def test_the_body_is_the_system_prompt_and_the_description_the_task(project, model, template, word):
    skill(project, "poet", "Write on {{ topic }}.", "You love {{ topic }}.")
    model.queue("Done.")
    save(
        project, step("agent", "a", skill="poet", template=template), shared={"topic": "cats"}
    ).run()
    assert f"You love {word}." in model.requests[0].system
    assert model.requests[0].prompts == [f"Write on {word}."]


def test_a_published_skill_can_read_its_bundled_files_but_not_change_them(project, model, home):
    folder = home / ".claude/skills/pdf"
    skill(
        project,
        folder,
        "Use when: forms",
        "See references/forms.md.",
        "license: MIT\nmetadata: {v: 1}",
    )
    guide = project.write(folder / "references/forms.md", "Sign on the line.")
    calls = [
        ("read_file", {"path": str(guide)}),
        ("write_file", {"path": str(guide), "content": ""}),
    ]
    model.queue(Say(calls=calls), "Done.")
    save(project, agent(skill="pdf")).run()
    assert str(folder) in model.requests[0].system
    read, written = model.requests[-1].tool_results
    assert ("Sign on the line." in read, written.startswith("ERROR:")) == (True, True)


def test_an_offered_skill_is_described_and_read_on_demand(project, model):
    skill(project, "charts", "Draws charts.", "Label both axes.")
    model.queue(call("load_skill", name="charts"), "Done.")
    save(project, agent(skills=["charts"]), workspace="work").run()
    system = model.requests[0].system
    assert ("Draws charts." in system, "Label both axes." in system) == (True, False)
    assert "Label both axes." in model.requests[-1].last


def test_a_sub_agent_starts_afresh_with_no_more_tools_than_its_parent(project, model):
    skill(project, "scout", "Looks around.", "You scout.", "tools: [read_file, write_file]")
    model.queue(
        Say(calls=[("delegate", {"agent": "scout", "task": "Find the bug."})], usage=(1, 1)),
        Say(calls=[("write_file", {"path": "trace", "content": "x"})], usage=(10, 1)),
        Say("Line 3.", usage=(100, 1)),
        Say("Done.", usage=(1000, 1)),
    )
    outcome = save(project, agent(agents=["scout"], tools=["read_file", "list_files"])).run()
    inner = model.requests[1]
    assert ("You scout." in inner.system, inner.prompts, inner.tools) == (
        True,
        ["Find the bug."],
        ["read_file"],
    )
    assert (model.requests[-1].tool_results, project.lines("trace")) == (["Line 3."], [])
    assert outcome.json["usage"]["input_tokens"] == 1111


def test_a_step_gets_the_tools_of_the_mcp_servers_that_it_names(project, model):
    servers = {
        "calc": {"command": sys.executable, "args": [str(MCP_SERVER)]},
        "unused": {"command": "absent"},
    }
    add = ("mcp__calc__add", {"a": 20, "b": 22})
    model.queue(Say(calls=[add, ("mcp__calc__fail", {})]), "Done.", Say(calls=[add]), "Done.")
    save(project, agent(mcp=["calc"]), agent("without"), mcp_servers=servers).run()
    total, error = model.requests[1].tool_results
    assert ("42" in total, error.startswith("ERROR:"), "out of paper" in error) == (True,) * 3
    assert model.requests[3].last.startswith("ERROR:")


def test_an_mcp_server_that_cannot_start_stops_the_run(project, model):
    save(project, agent(mcp=["calc"]), mcp_servers={"calc": {"command": "no-such-program"}})
    assert "no-such-program" in project.run(code=1).error["message"]
    assert not model.requests


def test_a_sub_agent_gets_no_server_whose_name_only_starts_like_one_of_its_own(project, model):
    skill(project, "scout", "Looks around.", "You scout.", "tools: [mcp__calc_test__add]")
    model.queue(call("delegate", agent="scout", task="Add."), "No tools.", "Done.")
    servers = {"calc": {"command": sys.executable, "args": [str(MCP_SERVER)]}}
    save(project, agent(mcp=["calc"], agents=["scout"]), mcp_servers=servers).run()
    assert "mcp__calc__add" in model.requests[0].tools and not model.requests[1].tools


@pytest.mark.parametrize(
    ("body", "told", "warns"),
    [
        ("<p style={{ margin: 0 }} /> {% if %}", None, False),
        ("{{ user.name }}, ${{ github.sha }}, {{ 'a' }}, {{ port | default(80) }}", None, False),
        ("{{ topic }} and {{ user }}", None, True),
        ("{{ topic }} and {{ given }}", "cats and dogs", False),
    ],
)
@pytest.mark.parametrize(("folder", "name"), [(".claude/skills/ui", ""), ("ui", "name: ui")])
def test_a_published_skills_braces_stay_unless_they_are_the_flows(
    project, model, folder, name, body, told, warns
):
    skill(project, folder, "Builds pages.", body, name)
    model.queue("Done.")
    save(project, agent(skill="ui", prompt="{{ given }}", tools=[]), shared={"topic": "cats"})
    ran = project.run("--set", "given=dogs")
    assert (model.requests[0].system, "template: true" in ran.stderr) == (told or body, warns)
