"""The real programs, isolated, against a stand-in model. See support/agent_programs.py."""

import json
import sys
from pathlib import Path

import psutil
import pytest
from support.agent_programs import KEY, isolated, model_server
from support.project import is_alive, kill, wait_until
from support.standin import Fail, Say

USES = {"claude": "claude", "codex": "codex", "opencode": "{acp: [opencode, acp]}"}
EACH = pytest.mark.parametrize("name", USES)
SERVER = Path(__file__).parents[2] / "support" / "mcp_server.py"


def shell(name, command, **more):
    calls = {
        "claude": ("Bash", {"command": command}),
        "codex": ("exec_command", {"cmd": command, "yield_time_ms": 30000}),
        "opencode": ("bash", {"command": command, "description": "work"}),
    }
    return Say(calls=[calls[name]], **more)


def flow(project, name, keys="", top=""):
    step = f"{{id: work, type: agent, uses: {USES[name]}, prompt: '/help Do it.', {keys}}}"
    return project.flow(f"{top}\nworkflow:\n  - {step}\n")


def effects(project, kind):
    return [r["value"] for r in project.ledger() if r["t"] == "effect" and r["kind"] == kind]


@EACH
@isolated
def test_a_step_calls_a_tool_and_is_asked_again(project, monkeypatch, name):
    project.write("tidy/skill.md", "---\ndescription: Tidy.\n---\nYou are an okapi.")
    project.write(".venv/bin/in_venv", "#!/bin/sh\necho from the venv").chmod(0o755)
    flow(project, name, r"skill: tidy, set: {n: 'n=(\d+)'}")
    with model_server(monkeypatch) as server:
        server.queue(
            shell(name, "in_venv | tee made.txt; env > env.txt", text="Looking.", usage=(100, 20)),
            Say("Done.", usage=(200, 30)),
            Say("n=7", usage=(300, 40)),
        )
        ran = project.run()
    assert ran.shared["n"] == 7
    assert project.read("made.txt") == "from the venv\n"
    assert KEY not in project.read("env.txt")
    last = json.dumps(server.requests[-1].body)
    assert all(said in last for said in ("okapi", "/help Do it.", "Done.", "must contain text"))
    assert [reply["text"] for reply in effects(project, "model")] == ["Looking.", "Done.", "n=7"]
    assert "from the venv" in effects(project, "tool")[0]
    assert "work: run_command(in_venv | tee" in ran.stderr
    usage, tokens = ran.json["usage"], (0, 0) if name == "opencode" else (600, 90)
    assert (usage["input_tokens"], usage["output_tokens"]) == tokens
    assert usage["cost_usd"] == (pytest.approx(0.0042) if name == "claude" else None)


@EACH
@isolated
def test_a_bad_key_halts_and_the_session_goes_on(project, monkeypatch, name):
    flow(project, name)
    with model_server(monkeypatch) as server:
        server.queue(shell(name, "echo once >> log"), Fail(401, "bad key", "authentication_error"))
        error = project.run(code=1).error
        assert error["kind"] == "provider" and "bad key" in error["message"]
        server.queue("Finished.")
        assert project.resume().shared["results"]["work"] == "Finished."
    assert "echo once" in json.dumps(server.requests[-1].body)
    assert project.lines("log") == ["once"]


@EACH
@isolated
def test_max_steps_fails_the_step(project, monkeypatch, name):
    flow(project, name, "max_steps: 2")
    with model_server(monkeypatch) as server:
        server.respond = lambda request: shell(name, "echo again >> log", delay=0.5)
        assert project.run(code=1).error["kind"] == "max_steps"
    assert project.lines("log") == ["again"] * 2


@EACH
@isolated
def test_it_outlives_the_engine_and_goes_on_after_an_interrupt(project, monkeypatch, name):
    flow(project, name)
    with model_server(monkeypatch) as server:
        wait = "touch {0}; until [ -e {0}.go ]; do sleep 0.1; done".format
        server.queue(shell(name, wait("first")), shell(name, wait("second")), "Finished.")
        engine = project.spawn(*project.run_args())
        wait_until((project.folder / "first").exists)
        tree = psutil.Process(engine.pid).children(recursive=True)
        kill(engine)
        project.write("first.go", "")
        wait_until((project.folder / "second").exists)
        engine = project.spawn("resume", "r")
        wait_until(lambda: len(effects(project, "model")) == 2)
        engine.terminate()
        assert engine.wait(60) == 143
        wait_until(lambda: not any(map(is_alive, tree)))
        assert project.resume().shared["results"]["work"] == "Finished."
    last = json.dumps(server.requests[-1].body)
    assert len(server.requests) == 3 and "first.go" in last and "You were interrupted" in last


@EACH
@isolated
def test_the_model_and_only_the_named_mcp_servers(project, monkeypatch, name):
    command = f"command: {sys.executable}, args: [{SERVER}], env: {{WORD: quagga}}"
    model = {"claude": "claude-haiku-4-5", "codex": "other", "opencode": "standin/other"}[name]
    flow(project, name, f"mcp: [fix], model: {model}", f"mcp_servers: {{fix: {{{command}}}}}")
    tool = {"claude": "mcp__fix__variable", "codex": "variable", "opencode": "fix_variable"}[name]
    with model_server(monkeypatch) as server:
        own = {"mcpServers": {"private": {"command": sys.executable, "args": [str(SERVER)]}}}
        (Path.home() / ".claude.json").write_text(json.dumps(own))
        with (Path.home() / ".codex/config.toml").open("a") as file:
            file.write(f'[mcp_servers.private]\ncommand = "{sys.executable}"\nargs = ["{SERVER}"]')
        server.namespace = "mcp__fix"
        server.queue(Say(calls=[(tool, {"name": "WORD"})]), "Done.")
        project.run()
    assert "quagga" in effects(project, "tool")[0]
    assert server.requests[0].body["model"] == model.rpartition("/")[2]
    assert "mcp__private" not in json.dumps(server.requests[0].body)


@pytest.mark.parametrize("name", ["claude", "codex"])
@isolated
def test_a_program_has_the_projects_instructions_once_or_not_at_all(project, monkeypatch, name):
    cases = [("AGENTS.md", False), ("AGENTS.md", True), ("CLAUDE.md", False), ("CLAUDE.md", True)]
    counts = []
    with model_server(monkeypatch) as server:
        for file, is_given in cases:
            written = project.write(file, "Mind the zebra.")
            server.queue("Done.")
            flow(project, name, f"instructions: {is_given}").saage("run", "flow.yaml", code=0)
            counts.append(json.dumps(server.requests[-1].body).count("Mind the zebra."))
            written.unlink()
    assert counts == [0, 1, 0, 1]


@isolated
def test_claude_keeps_to_the_tools_the_policy_and_the_workspace(project, monkeypatch, home):
    project.write("CLAUDE.md", "Mind the zebra.")
    project.write("engine.yaml", "command_policy: {deny: ['touch denied']}")
    project.write(".claude/settings.json", '{"disableAllHooks": true}')
    (home / "outside.txt").write_text("private")
    flow(project, "claude", "tools: [Read, Write, 'Bash(touch *)', git_status], protect: [kept]")
    inside = project.folder
    calls = [
        ("Bash", {"command": "touch denied"}),
        ("Bash", {"command": "ls"}),
        ("Read", {"file_path": str(home / "outside.txt")}),
        ("Write", {"file_path": str(inside / "kept"), "content": "x"}),
        ("Write", {"file_path": str(inside / "written"), "content": "x"}),
        ("Bash", {"command": "touch allowed"}),
    ]
    with model_server(monkeypatch) as server:
        server.queue(Say(calls=calls), "Done.")
        project.run("--config", "engine.yaml")
    assert set(server.requests[0].tools) - {"DeferredToolPlaceholder"} == {"Read", "Write", "Bash"}
    assert "zebra" in json.dumps(server.requests[0].body)
    assert sum("refused by saage" in result for result in effects(project, "tool")) == 4
    made = {name for name in ("denied", "kept", "written", "allowed") if (inside / name).exists()}
    assert made == {"written", "allowed"}


@isolated
def test_claude_with_no_login_or_a_denial_of_its_own_is_no_success(project, monkeypatch, home):
    flow(project, "claude")
    (home / ".claude").mkdir()
    (home / ".claude/settings.json").write_text('{"permissions": {"deny": ["Bash(touch *)"]}}')
    with model_server(monkeypatch) as server:
        monkeypatch.delenv("ANTHROPIC_API_KEY")
        assert "Not logged in" in project.run(code=1).error["message"]
        monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
        server.queue(shell("claude", "touch made"), "Done.")
        assert project.resume(code=1).error["kind"] == "refused"


@pytest.mark.parametrize("name", ["claude", "codex"])
@isolated
def test_plan_mode_writes_nothing(project, monkeypatch, name):
    flow(project, name)
    with model_server(monkeypatch) as server:
        server.queue(shell(name, "touch made"), "Done.")
        project.run("--mode", "plan")
    assert not (project.folder / "made").exists()


@pytest.mark.parametrize("name", ["claude", "codex"])
@isolated
def test_a_budget_stops_it_between_calls(project, monkeypatch, name):
    price = "provider: {price: {input: 4, output: 20}}" if name == "codex" else ""
    flow(project, name, price, "budget: {usd: 1}")
    with model_server(monkeypatch) as server:
        server.respond = lambda request: shell(name, "true", usage=(100_000, 10), delay=1)
        ran = project.run(code=1)
        assert ran.error["kind"] == "budget" and 1 <= ran.json["usage"]["cost_usd"] < 1.7
        server.queue(Say("Finished.", usage=(1000, 0)))
        usage = project.resume("--budget", "usd=5").json["usage"]
    assert usage["input_tokens"] in (301_000, 401_000)
    assert usage["cost_usd"] == pytest.approx(usage["input_tokens"] * 4e-6, abs=0.001)


@EACH
@isolated
def test_a_chat_keeps_its_session(project, monkeypatch, name):
    project.write("opencode.json", '{"permission": {"bash": "ask"}}')
    uses = "opencode acp" if name == "opencode" else name
    with model_server(monkeypatch) as server:
        server.queue(shell(name, "touch made"), "First.", "Second.")
        ran = project.saage("run", "chat", "Okapi?", "--run-id", "r", f"--set=uses={uses}", code=3)
        if name == "opencode":
            assert "touch made" in ran.stderr and not (project.folder / "made").exists()
            ran = project.saage("approve", "r", code=3)
        assert ran.stdout == "First.\n" and (project.folder / "made").exists()
        assert project.saage("say", "r", "Zebra?", code=3).stdout == "Second.\n"
    assert "Okapi?" in json.dumps(server.requests[-1].body) and server.requests[-1].tool_results


@isolated
def test_an_acp_program_that_asks_meets_the_denylist(project, monkeypatch):
    flow(project, "opencode")
    project.write("opencode.json", '{"permission": {"bash": "ask"}}')
    with model_server(monkeypatch) as server:
        server.queue(
            shell("opencode", "touch made"), shell("opencode", "touch also ~/.netrc"), "Done."
        )
        ran = project.run(code=None)
    assert (project.folder / "made").exists() and not (project.folder / "also").exists()
    assert (ran.code, ran.error["kind"]) == (1, "refused")
