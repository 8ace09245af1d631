import pytest

from saage.config import ProviderSpec, load_config, saage_home
from saage.errors import InvalidFile

AGENT = "workflow: [{id: say, type: agent, prompt: Hello.}]"


@pytest.fixture
def config(project):
    return lambda text, name="config.yaml": project.write(saage_home() / name, text)


def test_a_config_named_yml_is_not_passed_over(project, config):
    config("sandbox: {mode: workspace}", "config.yml")
    project.flow("workflow: [{id: a, type: command, run: 'true'}]")
    assert "config.yml is not read; rename it to config.yaml" in project.run(code=2).stderr


@pytest.mark.parametrize("command", [("test", "."), ("run", ".", "--provider", "scripted")])
def test_a_script_named_yml_is_named(project, command):
    project.flow(AGENT).write("script.yml", "replies: {say: Hi.}")
    assert "rename it to script.yaml" in project.saage(*command, code=2).stderr


def test_a_config_takes_the_short_form_of_a_provider(project, config):
    config("provider: scripted")
    project.flow(AGENT, "replies: {say: Hi.}")
    assert project.saage("run", ".", "--json", code=0).shared["results"]["say"] == "Hi."


@pytest.mark.parametrize(("kind", "model"), [("local", "qwen3"), ("claude", None)])
def test_the_short_form_over_a_config_keeps_only_its_own_model(project, config, kind, model):
    config("provider: {type: local, model: qwen3}")
    over = project.write("engine.yaml", f"provider: {kind}")
    assert load_config(over).provider == ProviderSpec(type=kind, model=model)


def test_a_config_is_checked_as_a_flow_is(config):
    config("provider:\n  timeout: soon\n  retry: {max_delay: -1}\nmcp_servers:\n  docs: {}\n")
    with pytest.raises(InvalidFile) as caught:
        load_config()
    assert [(problem.line, problem.message[:32]) for problem in caught.value.problems] == [
        (2, "'timeout' must be a duration (se"),
        (3, "'max_delay' must be a duration ("),
        (5, "'mcp_servers.docs' needs either "),
    ]


@pytest.mark.parametrize(
    "opening",
    ["# Review\n\n---", "<!-- v2 -->\n---", "```markdown\n---", "\u200b---", "\u2014", "name: x"],
)
def test_misplaced_frontmatter_never_grants_the_default_tools(project, opening):
    project.flow("workflow: [{id: a, type: agent, skill: review}]")
    project.write("review/skill.md", f"{opening}\ntools:\n  - read_file\n---\nLook only.\n")
    line = opening.count("\n") + 2
    said = project.saage("validate", ".", code=2).stderr
    assert f"skill.md:{line}: this tools list would be ignored" in said


def test_a_skill_without_frontmatter_can_speak_of_tools(project):
    project.flow("workflow: [{id: a, type: agent, skill: review}]")
    project.write("review/skill.md", "Tools: any.\n---\ntools: use few.\n\n---\nGo.\n")
    assert project.saage("validate", ".", code=0).stderr == ""
