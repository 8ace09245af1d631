"""The real programs, wired by `saage setup`. Opt in as support/agent_programs.py says."""

import json
import subprocess

from support.agent_programs import isolated, model_server
from support.standin import call

from saage import api
from saage.setup import skills

FLOW = """
workflow: [{id: hold, type: command, run: "until [ -e go ]; do sleep 0.05; done; echo $((6 * 7))"}]
outputs: {answer: results.hold.stdout | int}
"""


def run(*command):
    ran = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def claude():
    options = ("--output-format", "stream-json", "--verbose", "--allowedTools", "mcp__saage")
    return [json.loads(line) for line in run("claude", "-p", "Go on.", *options).splitlines()]


@isolated
def test_claude_code_lists_the_tools_and_skills_and_its_job_outlives_it(project, monkeypatch):
    project.write("flows/answer/flow.yaml", FLOW)
    with model_server(monkeypatch) as server:
        run("claude", "mcp", "add", "--scope", "user", "other", "--", "true")
        project.saage("setup", "--wire", "all", code=0)
        server.queue(call("mcp__saage__launch_flow", flow="answer"), "Launched.")
        try:
            start = next(event for event in claude() if event.get("subtype") == "init")
            assert {each["name"] for each in start["mcp_servers"]} == {"saage", "other"}
            assert len([tool for tool in start["tools"] if tool.startswith("mcp__saage__")]) == 9
            assert set(skills.NAMES) <= set(start["skills"])
            (job,) = api.list_runs()
            assert job.status == "running"
        finally:
            project.write("flows/answer/go", "")
        server.queue(call("mcp__saage__wait_for_job", job_id=job.run_id), "Done.")
        assert '{\\"answer\\":42}' in json.dumps(claude())


@isolated
def test_codex_reads_its_entry(project, monkeypatch):
    with model_server(monkeypatch):
        project.saage("setup", "--wire", "codex", code=0)
        entry = json.loads(run("codex", "mcp", "get", "saage", "--json"))
    assert entry["transport"]["args"] == ["mcp"] and entry["tool_timeout_sec"] == 86400
