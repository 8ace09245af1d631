import json
import os
import shutil
import stat
import subprocess

import frontmatter
import pytest
import tomlkit
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from saage.cli import cli
from saage.setup import json_text, skills
from saage.setup.agents import server_entry
from saage.setup.toml_text import merged

FILES = {
    "claude": ".claude.json",
    "cursor": ".cursor/mcp.json",
    "codex": ".codex/config.toml",
    "windsurf": ".codeium/windsurf/mcp_config.json",
    "gemini": ".gemini/settings.json",
}
COMMAND = server_entry()["command"]
BUILDING = ".claude/skills/building-saage-flows"


@pytest.fixture(autouse=True)
def no_agent_programs(monkeypatch, tmp_path):
    monkeypatch.delenv("GEMINI_CLI_HOME", raising=False)
    for name in ("sh", "git"):  # all that the doctor needs
        (tmp_path / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(tmp_path))


def put(home, agent, text):
    file = home / FILES[agent]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text.encode())
    return file


def wire(project, agent, code=0):
    outcome = project.saage("setup", "--wire", agent, code=code)
    return outcome.stdout + outcome.stderr


def doctor(project, title):
    outcome = project.saage("doctor")
    return outcome.code, next(line for line in outcome.stdout.splitlines() if title in line)


def snapshot(home):
    return {file: file.stat().st_ino for file in home.rglob("*")}


def test_all_five_get_a_command_that_needs_no_venv_and_twice_changes_nothing(project, home):
    assert "Found no coding agent" in wire(project, "all")
    files = [put(home, agent, "") for agent in FILES]
    wire(project, "all")
    for file in files:
        read = tomlkit.parse if file.suffix == ".toml" else json.loads
        (servers,) = read(file.read_text()).values()
        assert servers["saage"]["command"] == COMMAND and servers["saage"]["args"][-1] == "mcp"
    project.write("saage.py", "raise SystemExit('the project has taken over')")
    usage = subprocess.check_output([COMMAND, *servers["saage"]["args"], "-h"], env={}, text=True)
    assert "MCP tools" in usage
    before = snapshot(home)
    assert wire(project, "all").count("is up to date") == 7
    assert snapshot(home) == before
    assert project.saage("doctor", code=0).stdout.count("connected in") == 5


def test_only_the_agents_that_the_user_agrees_to_are_wired(home):
    cursor, gemini = put(home, "cursor", "{}"), put(home, "gemini", "{}")
    assert CliRunner().invoke(cli, ["setup", "--no-check"], input="codex\nn\n\n").exit_code == 0
    assert cursor.read_text() == "{}" and "saage" in gemini.read_text()


ENTRY = '"saage": {"command": COMMAND, "args": ["mcp"]}'
TABBED = '"saage": {\n\t\t\t"command": COMMAND,\n\t\t\t"args": [\n\t\t\t\t"mcp"\n\t\t\t]\n\t\t}'
TOML = '[mcp_servers.saage]\ncommand = COMMAND\nargs = ["mcp"]\nstartup_timeout_sec = 60\ntool_timeout_sec = 86400\n'
MINE = '# top\n[mcp_servers.a]\ncommand = "a" # é\n\n# about b\n[b]\nx = 1\n'


@pytest.mark.parametrize("style", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
@pytest.mark.parametrize(
    ("agent", "before", "after"),
    [
        ("windsurf", '{"z":1.50,"a":"é//"}', '{"z":1.50,"a":"é//", "mcpServers": {' + ENTRY + "}}"),
        (
            "windsurf",
            '// {top}\n{\n\t"mcpServers": {\n\t\t"a": {} // "a", }\n\t\t/* , */\n\t},\n}\n',
            '// {top}\n{\n\t"mcpServers": {\n\t\t"a": {}, // "a", }\n\t\t/* , */\n\t\t' + TABBED + "\n\t},\n}\n",
        ),
        ("windsurf", '{\n\t"mcpServers": {}\n}', '{\n\t"mcpServers": {\n\t\t' + TABBED + "\n\t}\n}"),
        (
            "gemini",
            '{"mcpServers": {"saage": {"command": "/old", /* mine */ "timeout": 5, "args": []}}}\n',
            '{"mcpServers": {"saage": {"command": COMMAND, /* mine */ "timeout": 5, "args": ["mcp"]}}}\n',
        ),
        ("codex", MINE, f"{MINE}\n{TOML}"),
        (
            "codex",
            '[mcp_servers.saage]\ncommand = "/old" # mine\nargs = ["mcp"]\nenabled = false\n',
            '[mcp_servers.saage]\ncommand = COMMAND # mine\nargs = ["mcp"]\nenabled = false\n',
        ),
    ],
)  # fmt: skip
def test_only_our_entry_changes(project, home, agent, before, after, style):
    file = put(home, agent, style(before))
    wire(project, agent)
    assert file.read_bytes().decode() == style(after).replace("COMMAND", json.dumps(COMMAND))


@pytest.mark.parametrize(
    "text", ['mcp_servers = {a = {command = "a"}}', 'mcp_servers.a.command = "a"\nb = 1']
)
def test_other_ways_to_write_the_table_stay_valid(project, home, text):
    tomllib = pytest.importorskip("tomllib")  # stricter than the library that edits
    file = put(home, "codex", text)
    wire(project, "codex")
    after = tomllib.loads(file.read_text())
    assert after["mcp_servers"].pop("saage")["command"] == COMMAND
    assert after == tomllib.loads(text)


_text = st.text('/*,"\\{}[]: é\n', max_size=4)
_values = st.recursive(
    st.none() | st.integers() | _text,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_text, inner, max_size=2),
    max_leaves=5,
)
_objects = st.dictionaries(_text, _values, max_size=3)


@settings(max_examples=60)
@given(_objects, _objects, st.sampled_from([None, 0, 2, "\t"]), st.sampled_from(["", ' // "},']))
def test_any_json_keeps_its_values_and_comments(before, changes, indent, comment):
    text = json.dumps(before, indent=indent).replace("\n", f"{comment}\n")
    after = json_text.update(text, changes)
    assert json_text.read(after) == merged(before, changes)
    if not before.keys() & changes.keys():
        remaining = iter(after)
        assert all(character in remaining for character in text)


@pytest.mark.parametrize(
    ("agent", "text", "why"),
    [
        ("claude", '{\n"token": "private', "line 2"),
        ("cursor", "[]", "JSON object"),
        ("gemini", '{"mcpServers": ["private"]}', "mcpServers"),
        ("codex", 'a = "private\n', "line 1"),
    ],
)
def test_a_file_that_cannot_be_parsed_is_left_alone(project, home, agent, text, why):
    file, other = put(home, agent, text), put(home, "windsurf", "{}")
    said = wire(project, "all", code=1)
    assert "left alone" in said and why in said and "private" not in said
    assert file.read_text() == text and "saage" in other.read_text()
    code, line = doctor(project, str(file))
    assert code == 1 and f"saage setup --wire {agent}" in line


def test_a_link_and_a_mode_are_kept_and_a_read_only_file_is_spared(project, home):
    real = project.write("dotfiles/claude.json", "{}")
    (home / ".claude.json").symlink_to(real)
    real.chmod(0o440)
    assert "read-only" in wire(project, "claude", code=1)
    real.chmod(0o640)
    wire(project, "claude")
    assert (home / ".claude.json").is_symlink() and "saage" in real.read_text()
    assert stat.S_IMODE(real.stat().st_mode) == 0o640 and os.listdir(real.parent) == [real.name]


def test_moved_homes_are_followed(project, home, monkeypatch):
    for variable in ("CLAUDE_CONFIG_DIR", "SAAGE_HOME"):
        monkeypatch.setenv(variable, str(home / variable))
    wire(project, "claude")
    written = json.loads((home / "CLAUDE_CONFIG_DIR/.claude.json").read_text())
    assert written["mcpServers"]["saage"]["env"] == {"SAAGE_HOME": str(home / "SAAGE_HOME")}
    assert os.listdir(home) == ["CLAUDE_CONFIG_DIR"]


def test_each_skill_is_whole_where_it_is_installed(project, home):
    wire(project, "claude")
    for name in skills.NAMES:
        skill = frontmatter.load(home / ".claude/skills" / name / "SKILL.md")
        assert skill["name"] == name and "(AGENTS.md)" in skill.content
        assert "## Steps" in (home / ".claude/skills" / name / "AGENTS.md").read_text()


def test_an_upgrade_renews_a_skill_unless_the_user_changed_it(project, home, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(skills, "_files", lambda name: {"SKILL.md": "An earlier version."})
        wire(project, "claude")
    assert "is outdated" in doctor(project, "Claude Code")[1]
    (home / BUILDING / "SKILL.md").write_text("My own.")
    said = wire(project, "claude")
    assert f"kept your changes in {home / BUILDING}" in said
    assert (home / BUILDING / "SKILL.md").read_text() == "My own."
    assert "interview" in (home / ".claude/skills/designing-saage-flows/SKILL.md").read_text()


def test_the_doctor_names_the_cure_and_the_cure_works(project, home, monkeypatch):
    put(home, "cursor", "{}")
    assert doctor(project, "Cursor") == (0, "note   Cursor: not connected. To give it saage's tools: saage setup --wire cursor")  # fmt: skip
    assert doctor(project, "provider:")[1].startswith("note")
    put(home, "cursor", '{"mcpServers": {"saage": {"command": "/gone/saage"}}}')
    code, line = doctor(project, "Cursor")
    assert code == 1 and "/gone/saage" in line and line.endswith("saage setup --wire cursor")
    assert "which ran /gone/saage" in wire(project, "cursor")
    assert doctor(project, "Cursor")[0] == 0
    monkeypatch.setattr("saage.extras.find_spec", lambda module: None)
    assert doctor(project, "Cursor")[0] == 1
    assert '[mcp]"' in project.saage("mcp", code=2).stderr
