"""What a program cannot do is found before the first step."""

import pytest

from saage.config import CommandPolicy, McpServer, saage_home
from saage.harness.external import claude_hook
from saage.harness.external.driver_protocol import Files, Limits
from saage.spec.loader import load_flow
from saage.spec.tool_allow_lists import Grant

ACP = "{acp: [fake-acp]}"


def refusal(project, keys, *flags):
    project.write("deny.yaml", "command_policy: {deny: [kubectl]}")
    project.write("sandbox.yaml", "sandbox: {mode: workspace}")
    project.write("helper/skill.md", "Help.")
    project.flow(f"""
        mcp_servers: {{plain: {{command: x}}, keyed: {{command: x, env: {{A: "${{UNSET_NAME}}"}}}}}}
        workflow:
          - {{id: first, type: command, run: touch began}}
          - {{id: work, type: agent, prompt: Go., {keys}}}
    """)
    said = project.run(*flags, code=2).stderr
    assert not (project.folder / "began").exists()
    return said


@pytest.mark.parametrize(
    ("keys", "flags", "said"),
    [
        ("uses: codex, tools: [read_file]", "", "cannot enforce `tools`"),
        ("uses: codex, tools: ['Bash(git:*)']", "", "cannot enforce `tools`"),
        ("uses: codex, tools: [Bash, mcp__plain__a], mcp: [plain]", "", "choice of MCP tools"),
        ("uses: codex", "--mode edit", "cannot enforce --mode edit"),
        ("uses: codex", "--config deny.yaml", "`deny` rules"),
        ("uses: codex", "--budget usd=1", "reports no cost"),
        (f"uses: {ACP}, tools: [Bash]", "", "cannot enforce `tools`"),
        (f"uses: {ACP}", "--mode plan", "cannot enforce --mode plan"),
        (f"uses: {ACP}", "--config deny.yaml", "`deny` rules"),
        (f"uses: {ACP}", "--budget tokens=9", "budget in tokens"),
        ("uses: claude", "--config sandbox.yaml", "`sandbox`"),
        ("uses: claude, agents: [helper]", "", "cannot delegate"),
        ("uses: claude, skills: [helper], tools: []", "", "needs read_file"),
        ("uses: claude, mcp: [plain]", "--mode plan", "on MCP tools"),
        ("uses: claude, mcp: [keyed]", "", "UNSET_NAME"),
        ("uses: claude, provider: {base_url: 'http://127.0.0.1:1'}", "", "does not support `base_url`"),
        ("uses: claude, provider: openai", "", "remove one"),
        ("provider: {type: local, model: m, fallback: [{type: claude}]}", "", "cannot be a fallback"),
        ("uses: claud", "", "did you mean 'claude'"),
        ("uses: {acp: []}", "", "is empty"),
        ("uses: {acp: [no-such-program]}", "", "no program 'no-such-program'"),
    ],
)  # fmt: skip
def test_what_cannot_be_enforced_is_refused(project, fakes, keys, flags, said):
    assert said in refusal(project, keys, *flags.split())


@pytest.mark.parametrize(
    ("name", "package"), [("claude", "claude-code"), ("codex", "openai/codex")]
)
def test_a_missing_program_comes_with_how_to_install_it(project, monkeypatch, name, package):
    monkeypatch.setenv("PATH", str(project.folder))
    said = refusal(project, f"uses: {name}")
    assert "npm install" in said and package in said
    saage_home().mkdir(exist_ok=True)
    (saage_home() / "config.yaml").write_text(f"provider: {{type: {name}}}")
    assert package in project.saage("doctor").stdout


def test_flags_for_a_model_service_leave_a_step_that_uses_a_program(project, fakes):
    project.flow("""
        workflow:
          - {id: a, type: agent, prompt: Go., when: false}
          - {id: b, type: agent, prompt: Go., when: false, uses: codex, model: small}
    """)
    ran = project.run("--provider", "local", "--model", "big")
    assert "provider: local big, codex small" in ran.stderr


def test_a_default_model_stays_with_its_own_program(project):
    project.flow("""
        defaults: {uses: claude, model: opus}
        workflow:
          - {id: a, type: agent, prompt: Go.}
          - {id: b, type: agent, prompt: Go., uses: claude}
          - {id: c, type: agent, prompt: Go., uses: codex}
          - {id: d, type: agent, prompt: Go., provider: openai}
    """)
    chosen = [(step.uses, step.model) for step in load_flow("flow.yaml").steps()]
    assert chosen == [("claude", "opus"), ("claude", "opus"), ("codex", None), (None, None)]


@pytest.mark.parametrize(
    ("mode", "name", "arguments", "is_allowed"),
    [
        ("full", "Bash", {"command": "pytest -q"}, True),
        ("full", "Bash", {"command": "pytest; ls"}, False),
        ("plan", "Bash", {"command": "pytest -q"}, False),
        ("plan", "Bash", {"command": "git diff"}, True),
        ("plan", "Bash", {"command": "git diff --output=x"}, False),
        ("edit", "Write", {"file_path": "new.py"}, True),
        ("plan", "Write", {"file_path": "new.py"}, False),
        ("full", "Write", {"file_path": "flow.yaml"}, False),
        ("full", "Write", {"file_path": ".git/config"}, False),
        ("full", "Write", {"file_path": "eval.py"}, False),
        ("full", "Edit", {"file_path": "new.py"}, False),
        ("full", "Read", {"file_path": "../other"}, False),
        ("full", "Glob", {"pattern": "**/*.py"}, True),
        ("full", "Glob", {"pattern": "../*"}, False),
        ("full", "mcp__db__query", {}, True),
        ("full", "mcp__db__drop", {}, False),
        ("full", "mcp__other__query", {}, False),
    ],
)
def test_the_guard_judges_as_our_own_tools_do(tmp_path, home, mode, name, arguments, is_allowed):
    grant = Grant.of(["Read", "Write", "Glob", "Bash(pytest *)", "git_diff", "mcp__db__query"])
    limits = Limits(grant, mode, CommandPolicy(), {"db": McpServer("x")})
    files = Files(str(tmp_path), (), (str(tmp_path / "flow.yaml"),), ("eval.py",), "")
    call = {"tool_name": name, "tool_input": arguments, "cwd": str(tmp_path)}
    call["transcript_path"] = str(home / "session.jsonl")
    assert (claude_hook.objection(call, limits, files) is None) == is_allowed
