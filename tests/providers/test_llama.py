"""`saage run` against a real llama.cpp server. docs/providers.md says how to set it up."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.llama import llama_server

pytestmark = [pytest.mark.live, pytest.mark.parametrize("kind", ["local", "anthropic", "openai"])]

CONTEXT = 768
KEY = "made-up-key-for-llama"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    binary, model = os.environ.get("SAAGE_LLAMA_SERVER"), os.environ.get("SAAGE_LLAMA_MODEL")
    if not (binary and model):
        pytest.skip("set SAAGE_LLAMA_SERVER and SAAGE_LLAMA_MODEL")
    template = Path(__file__).with_name("chatml_tools.jinja")
    with llama_server(binary, model, template, tmp_path_factory.mktemp("llama"), CONTEXT) as root:
        yield f"{root}/v1"


@pytest.fixture
def run(tmp_path, home, url, kind):
    """Runs a flow of one agent step; gives the exit code and the `--json` object."""

    def run(**step):
        flow = {
            "provider": {"type": kind, "max_tokens": 80},
            "workflow": [{"id": "ask", "type": "agent", **step}],
            "outputs": {"answer": "results.ask"},
        }
        (tmp_path / "flow.yaml").write_text(yaml.safe_dump(flow))
        flags = ["--provider", kind, "--model", "smollm2", "--base-url", url, "--json"]
        done = subprocess.run(
            [sys.executable, "-m", "saage", "run", str(tmp_path), *flags],
            env=os.environ | {"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": KEY},
            stdout=subprocess.PIPE,
        )
        kept = [path for path in (home / ".saage").rglob("*") if path.is_file()]
        assert kept and not any(KEY.encode() in path.read_bytes() for path in kept)
        return done.returncode, json.loads(done.stdout)

    return run


def test_a_tool_call(run, tmp_path):
    (tmp_path / "animal.txt").write_text("purple walrus")
    code, result = run(prompt="Read the file animal.txt.", tools=["read_file"])
    assert (code, result["status"]) == (0, "completed")
    assert "walrus" in result["outputs"]["answer"]
    assert result["usage"]["input_tokens"] > 0 and result["usage"]["cost_usd"] is None


def test_a_schema(run, kind):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    prompt = 'Name the capital of France as JSON, like {"city": "Paris"}.'
    code, result = run(prompt=prompt, schema=schema, tools=[])
    # llama.cpp enforces a schema only on Chat Completions, and so small a model needs that.
    if kind == "local" or code == 0:
        assert code == 0 and "Paris" in result["outputs"]["answer"]["city"]
    else:
        assert (code, result["error"]["kind"]) == (1, "schema")


def test_a_conversation_that_overflows_the_context_is_summarised(run, tmp_path, home):
    (tmp_path / "long.txt").write_text("word " * (CONTEXT - 100))
    _, result = run(prompt="Read the file long.txt.", tools=["read_file"], max_steps=2)
    ledger = (home / ".saage" / "runs" / result["run_id"] / "ledger.jsonl").read_text()
    assert "turn[2]/summary" in ledger
    assert (result["error"] or {}).get("kind") != "provider"


def test_a_task_that_overflows_the_context_is_a_failure(run):
    code, result = run(prompt="Count these: " + "word " * 2 * CONTEXT, tools=[])
    assert (code, result["status"]) == (1, "failed")
    assert "context" in result["error"]["message"]
