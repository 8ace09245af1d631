"""saage against real llama.cpp, Ollama and LiteLLM, which the tests start themselves.

They need HuggingFaceTB/SmolLM2-360M-Instruct as a Q8_0 GGUF file, and skip a server whose variable
is not set. conda-forge has `llama.cpp` and `ollama`. Give each its own environment, or Ollama loads
the other's libraries and crashes.

    export SAAGE_LLAMA_MODEL=/path/to/model.gguf SAAGE_LLAMA_SERVER=/path/to/llama-server
    export SAAGE_OLLAMA=/path/to/ollama SAAGE_LITELLM=/path/to/litellm
    pytest -m live tests/providers tests/server
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.model_servers import litellm_proxy, llama_server, ollama_server

from saage.providers.base import ContextOverflow
from saage.runs.messages import Reply, ToolCall

pytestmark = pytest.mark.live

LLAMA = ("llama/local", "llama/anthropic", "llama/openai")  # a server and a provider type
CONTEXT = 768
OLLAMA_CONTEXT = 1100
KEY = "sk-made-up-key-for-llama"
TEMPLATE = Path(__file__).with_name("chatml_tools.jinja")


def given(*variables):
    return [os.environ.get(name) or pytest.skip(f"set {name}") for name in variables]


def on(*routes):
    return pytest.mark.parametrize(("server", "kind"), [route.split("/") for route in routes])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    files, folder = (
        given("SAAGE_LLAMA_SERVER", "SAAGE_LLAMA_MODEL"),
        tmp_path_factory.mktemp("llama"),
    )
    with llama_server(*files, TEMPLATE, folder, CONTEXT) as root:
        yield f"{root}/v1"


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    files, folder = given("SAAGE_OLLAMA", "SAAGE_LLAMA_MODEL"), tmp_path_factory.mktemp("ollama")
    with ollama_server(*files, TEMPLATE.with_suffix(".gotmpl"), folder, OLLAMA_CONTEXT) as root:
        yield f"{root}/v1"


@pytest.fixture(scope="module")
def litellm(tmp_path_factory, llama):
    folder = tmp_path_factory.mktemp("litellm")
    with litellm_proxy(*given("SAAGE_LITELLM"), llama, KEY, folder) as root:
        yield f"{root}/v1"


@pytest.fixture
def saage(request, tmp_path, server, kind):
    """Runs a command with the provider flags; gives the exit code and the output."""
    url = request.getfixturevalue(server)

    def saage(*args, **settings):
        provider = {"type": kind, "max_tokens": 80, "api_key_env": "PROXY_KEY", **settings}
        (config := tmp_path / "engine.yaml").write_text(yaml.safe_dump({"provider": provider}))
        flags = ["--provider", kind, "--model", "smollm2", "--base-url", url, "--config", config]
        done = subprocess.run(
            [sys.executable, "-m", "saage", *args, *flags],
            env=os.environ | {"PROXY_KEY": KEY},
            stdout=subprocess.PIPE,
            text=True,
        )
        return done.returncode, done.stdout

    return saage


@pytest.fixture
def run(saage, tmp_path, home):
    """Runs a flow of one agent step; gives the exit code and the `--json` object."""

    def run(**step):
        flow = {
            "workflow": [{"id": "ask", "type": "agent", **step}],
            "outputs": {"answer": "results.ask"},
        }
        (tmp_path / "flow.yaml").write_text(yaml.safe_dump(flow))
        code, output = saage("run", tmp_path, "--json")
        kept = [path for path in (home / ".saage").rglob("*") if path.is_file()]
        assert kept and not any(KEY.encode() in path.read_bytes() for path in kept)
        return code, json.loads(output)

    return run


@on(*LLAMA, "ollama/local", "litellm/local")
def test_a_tool_call(run, tmp_path):
    (tmp_path / "animal.txt").write_text("purple walrus")
    code, result = run(prompt="Read the file animal.txt.", tools=["read_file"])
    assert (code, result["status"]) == (0, "completed")
    assert "walrus" in result["outputs"]["answer"]
    assert result["usage"]["input_tokens"] > 0 and result["usage"]["cost_usd"] is None


@on("llama/local", "litellm/anthropic")
def test_doctor(saage):
    code, output = saage("doctor", "--live", context_window=400)
    assert (code, notes_in(output)) == (0, {"image", "price"}), output


@on("ollama/local")
def test_doctor_finds_that_ollama_cuts_a_long_prompt(saage):
    code, output = saage("doctor", "--live")
    assert (code, notes_in(output)) == (0, {"image", "context", "cache", "price"}), output
    assert re.search(r"context: .*1,100.*\n.*OLLAMA_CONTEXT_LENGTH", output)


def notes_in(output):
    return set(re.findall(r"^note +(\w+)", output, re.MULTILINE))


@on(*LLAMA)
def test_a_schema(run, kind):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    prompt = 'Name the capital of France as JSON, like {"city": "Paris"}.'
    code, result = run(prompt=prompt, schema=schema, tools=[])
    # llama.cpp enforces a schema only on Chat Completions, and so small a model needs that.
    if kind == "local" or code == 0:
        assert code == 0 and "Paris" in result["outputs"]["answer"]["city"]
    else:
        assert (code, result["error"]["kind"]) == (1, "schema")


@on(*LLAMA)
def test_a_conversation_that_overflows_the_context_is_summarised(run, tmp_path, home):
    (tmp_path / "long.txt").write_text("word " * (CONTEXT - 100))
    _, result = run(prompt="Read the file long.txt.", tools=["read_file"], max_steps=2)
    ledger = (home / ".saage" / "runs" / result["run_id"] / "ledger.jsonl").read_text()
    assert "turn[2]/summary" in ledger
    assert (result["error"] or {}).get("kind") != "provider"


@on(*LLAMA, "ollama/local", "litellm/local")
def test_a_task_that_overflows_the_context_is_a_failure(run):
    code, result = run(prompt="Count these: " + "word " * 2 * CONTEXT, tools=[])
    assert (code, result["status"]) == (1, "failed")
    assert "context" in result["error"]["message"]


@on("ollama/local")
def test_a_task_that_ollama_cuts_a_little_is_a_failure(run):
    code, result = run(prompt="Add these: " + "1" * OLLAMA_CONTEXT, tools=[])  # a token a digit
    assert (code, result["status"]) == (1, "failed")
    assert "context" in result["error"]["message"]


def test_a_message_that_ollama_drops_is_noticed(talk, ollama):
    chat = talk("local", model="smollm2", base_url=ollama, max_tokens=5)
    chat.say("wonderful " * 500)  # so many bytes that saage has to ask what the model saw
    chat.conversation.messages += [Reply(calls=(ToolCall("c", "read_file", {"path": "n"}),))]
    chat.answer("1")
    assert chat.ask().usage.input_tokens > 500
    assert chat.providers.context_window(chat.spec) == OLLAMA_CONTEXT
    chat.say("1" * 600)
    with pytest.raises(ContextOverflow, match="Ollama cut"):
        chat.ask()
