import os
import stat

import pytest
from click.testing import CliRunner
from support.standin import Fail, Say, StandIn

from saage.cli import cli
from saage.config import ProviderSpec, load_config, load_credentials

KEY, OTHER = "made-up-key-0123456789", "made-up-other-9876543210"


@pytest.fixture
def server():
    with StandIn(lambda request: Say("OK", stop="truncated")) as server:
        yield server
    assert not server.rejections


@pytest.fixture(autouse=True)
def no_agent_programs(monkeypatch, tmp_path):
    monkeypatch.delenv("GEMINI_CLI_HOME", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def config(home):
    (home / ".saage").mkdir()
    return home / ".saage/config.yaml"


def setup(*args, stdin="", code=0):
    result = CliRunner().invoke(cli, ["setup", *args], input=stdin, catch_exceptions=False)
    assert result.exit_code == code, result.output
    assert KEY not in result.output
    return result.output


def flags(server, provider="openrouter"):
    return "--provider", provider, "--model", "m", "--base-url", server.url(provider)


def write_credentials(config, text):
    file = config.with_name("credentials.toml")
    file.touch(0o600)
    file.write_text(text)
    return file


@pytest.mark.parametrize("provider", ["anthropic", "openai", "openrouter", "local"])
def test_what_it_saves_after_one_small_call_runs_a_flow(server, project, home, provider):
    setup(*flags(server, provider), "--key-stdin", stdin=f"\ufeff{KEY}\r\n")
    (request,) = server.requests
    assert [value for name, value in request.body.items() if name.startswith("max_")] == [16]
    assert stat.S_IMODE((home / ".saage/credentials.toml").stat().st_mode) == 0o600
    assert stat.S_IMODE((home / ".saage").stat().st_mode) == 0o700
    server.queue("Hello.")
    ran = project.flow("workflow: [{id: a, type: agent, prompt: Hi}]").run()
    assert ran.shared["results"]["a"] == "Hello."
    assert all(KEY in str(request.headers) for request in server.requests)


def test_a_failed_check_saves_nothing_unless_told_to(server, home):
    server.queue(Fail(401, f"bad key {KEY}"))
    said = setup(*flags(server), "--key-stdin", stdin=KEY, code=1)
    assert "HTTP 401: bad key" in said and "resume" not in said
    assert not (home / ".saage").exists()
    setup(*flags(server), "--key-stdin", "--no-check", stdin=KEY)
    assert len(server.requests) == 1
    assert load_credentials().keys == {"OPENROUTER_API_KEY": KEY}


def test_the_questions_offer_what_is_saved(server, config):
    said = setup("--base-url", server.url("anthropic"), stdin=f"\n\n{KEY}\n")
    model, before = load_config().provider.model, config.read_text()
    assert f"Recent models: {model}, claude-" in said
    said = setup(stdin="\n" * 4)
    assert f"Model [{model}]" in said and "[the saved one]" in said
    assert config.read_text() == before and KEY in str(server.requests[1].headers)


@pytest.mark.parametrize(("answer", "code"), [("", 1), ("y", 0)])
def test_it_asks_before_saving_what_failed(server, config, answer, code):
    server.queue(Fail(404, "no such model"))
    setup(stdin=f"local\n{server.url()}\nm\n\n{answer}\n", code=code)
    assert config.exists() == bool(answer)


def test_a_pasted_key_is_the_one_checked_and_replaces_only_its_own(server, config, monkeypatch):
    text = '# mine\n[keys]\nopenrouter = "{}"  # work\n\n[secrets]\nHF_TOKEN = "x"\n'
    file = write_credentials(config, text.format("old"))
    monkeypatch.setenv("OPENROUTER_API_KEY", OTHER)
    assert "is used until you unset it" in setup(*flags(server), "--key-stdin", stdin=KEY)
    assert KEY in server.requests[0].headers["authorization"]
    assert file.read_text() == text.format(KEY)


def test_an_exported_key_is_saved_but_replaces_none(server, monkeypatch):
    for key in (KEY, OTHER):
        monkeypatch.setenv("OPENROUTER_API_KEY", key)
        setup(*flags(server))
        assert key in server.requests[-1].headers["authorization"]
        assert load_credentials().keys == {"OPENROUTER_API_KEY": KEY}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("# é\nsandbox: {mode: none}", "# é\nsandbox: {mode: none}\nprovider:\n  type: local\n  model: new\n"),
        ("provider: # later\n", "provider: {type: local, model: new} # later\n"),
        ("provider: {type: local, model: 'old'} # a\n", "provider: {type: local, model: new} # a\n"),
        (
            "\ufeff# 😀\r\nprovider:\r\n    model: old  # b\r\n    effort: low\r\n",
            "\ufeff# 😀\r\nprovider:\r\n    type: local\r\n    model: new  # b\r\n    effort: low\r\n",
        ),
        (
            "provider:\n  type: local\n  model: old\n  price:\n    input: 1\n    output: 2\n# c\nsandbox: {}\n",
            "provider:\n  type: local\n  model: new\n  # price:\n  #   input: 1\n  #   output: 2\n# c\nsandbox: {}\n",
        ),
        (
            "provider:\n  base_url: http://127.0.0.1:1\n  type: openai\n  timeout: 5\n  fallback:\n  - model: x\n",
            "provider:\n  model: new\n  # base_url: http://127.0.0.1:1\n  type: local\n  timeout: 5\n  # fallback:\n  # - model: x\n",
        ),
        (
            "provider: {type: openai, effort: low, timeout: 1m}\n",
            "# provider: {type: openai, effort: low, timeout: 1m}\nprovider: {type: local, model: new, timeout: 1m}\n",
        ),
    ],
)  # fmt: skip
def test_the_rest_of_the_config_stays(config, before, after):
    config.write_bytes(before.encode())
    setup("--provider", "local", "--model", "new", "--no-check")
    assert config.read_bytes().decode() == after


@pytest.mark.parametrize("model", ["qwen3:8b", "3.10", "no", "a #b", "x: y", "nan", "org/é"])
def test_any_model_name_stays_text(model):
    setup("--provider", "local", "--model", model, "--no-check")
    assert load_config().provider == ProviderSpec("local", model)


def test_an_agent_program_needs_no_key_and_takes_over_no_model(config, project):
    config.write_text("provider:\n  type: openai\n  model: m\n")
    assert "npm install" in setup("--provider", "codex", code=1)
    setup("--provider", "codex", "--no-check")
    assert load_config().provider == ProviderSpec("codex")
    assert "provider: there is no program 'codex'" in project.saage("doctor", code=1).stdout


@pytest.mark.parametrize(
    ("args", "stdin", "message"),
    [
        (["--provider", "openai"], "", "pass --model, such as gpt-"),
        (["--model", "m"], "", "pass --provider"),
        (["--provider", "nvidia", "--model", "m"], "", "set NVIDIA_API_KEY"),
        (["--provider", "nvidia", "--model", "m", "--key-stdin"], "\n", "no key"),
        (["--provider", "nvidia", "--model", "m", "--key-stdin"], f"{KEY}\nmore", "line break"),
        (["--provider", "nvidia", "--model", "m", "--api-key-env", KEY], "", "not the key"),
        (["--provider", "local", "--model", "m", "--base-url", "here"], "", "not a web address"),
        ([], "local\n", "lists the flags"),
    ],
)
def test_bad_input_is_named_and_nothing_is_saved(home, server, args, stdin, message):
    assert message in setup("--base-url", server.url(), *args, stdin=stdin, code=2)
    assert os.listdir(home) == [] and not server.requests


@pytest.mark.parametrize("text", ["provider: [", "{sandbox: {mode: none}}"])
def test_a_config_that_cannot_be_edited_is_left_alone(server, config, text):
    config.write_text(text)
    assert "config.yaml" in setup(*flags(server), "--key-stdin", stdin=KEY, code=2)
    assert config.read_text() == text and os.listdir(config.parent) == ["config.yaml"]


def test_a_provider_saved_as_one_word_is_replaced(server, config):
    config.write_text("provider: claude\n")
    setup(*flags(server), "--key-stdin", stdin=KEY)
    assert (load_config().provider.type, load_config().provider.model) == ("openrouter", "m")
