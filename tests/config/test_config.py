import os
from pathlib import Path

import pytest

from saage.config import Config, Credentials, ProviderSpec, Sandbox, load_config, load_credentials
from saage.errors import InvalidFile, UsageError
from saage.shell.environment import Environments, with_venv

SECRET = "made-up-secret-value"


@pytest.fixture
def write(home):
    def write(name, text):
        path = home / ".saage" / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode())
        path.chmod(0o600)
        return path

    return write


def test_no_files_mean_defaults():
    assert load_config() == Config()
    assert load_credentials() == Credentials()


def test_the_example_config_changes_no_default():
    assert load_config(Path(__file__).parents[2] / "engine.example.yaml") == Config()


def test_the_extra_file_changes_only_what_it_says(write):
    write(
        "config.yaml",
        "provider: {type: local, model: a, base_url: 'http://localhost:1'}\n"
        "sandbox: {mode: workspace}\ncommand_policy: {deny: [one], use_defaults: false}\n"
        "mcp_servers: {a: {command: a}}",
    )
    extra = write(
        "engine.yaml",
        "provider: {model: b}\nsandbox: {network: true}\n"
        "command_policy: {deny: [two], use_defaults: true}\nmcp_servers: {b: {command: b}}",
    )
    config = load_config(extra)
    assert config.provider == ProviderSpec("local", "b", "http://localhost:1")
    assert config.sandbox == Sandbox("workspace", network=True)
    assert config.command_policy.deny == ("one", "two")
    assert config.command_policy.use_defaults
    assert set(config.mcp_servers) == {"a", "b"}
    assert load_config(write("engine.yaml", "sandbox:\nprovider:\n")) == load_config()


def test_nothing_carries_over_to_another_provider(write):
    write("config.yaml", "provider: {type: local, model: a, base_url: 'http://localhost:1'}")
    assert load_config(write("e.yaml", "provider: {type: openai}")).provider == ProviderSpec(
        "openai"
    )


def test_each_problem_is_reported_at_its_line(write):
    path = write(
        "e.yaml", "command_policy:\n  deny:\n    - ok\n    - '('\n  allow: ['*']\nsandbx:\n"
    )
    with pytest.raises(InvalidFile) as caught:
        load_config(path)
    assert [(p.file, p.line) for p in caught.value.problems] == [(str(path), n) for n in (4, 5, 6)]


def test_a_missing_extra_file_is_an_error(tmp_path):
    with pytest.raises(UsageError, match=r"cannot read .*nope"):
        load_config(tmp_path / "nope.yaml")


def test_credentials_load_as_windows_editors_save_them(write):
    write("credentials.toml", '\ufeff[keys]\r\nA = "é"\r\n[secrets]\r\nB = "2"\r\n')
    assert load_credentials() == Credentials({"A": "é"}, {"B": "2"})


@pytest.mark.parametrize(
    "text",
    [
        "[keys]\nA = @",
        '[keys]\nA = "@',
        "@",
        'A = "@"',
        '[keys]\nA = ["@"]',
        "[@]",
        '[keys]\n@=""\n@=""',
    ],
)
def test_a_bad_credentials_file_is_never_quoted(write, text):
    write("credentials.toml", text.replace("@", SECRET))
    with pytest.raises(UsageError, match=r"credentials\.toml") as caught:
        load_credentials()
    assert "made" not in str(caught.value)


@pytest.mark.skipif(os.name != "posix", reason="POSIX modes")
@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('```toml\n[keys]\nA = "1"\n```\n', ":1: invalid TOML; remove the lines with ```"),
        ('[keys]\nA\xa0= "1"\n', ":2: .* no-break spaces"),
        ("[keys]\nA = \u201c1\u201d\n", ":2: .* curly quotes"),
    ],
)
def test_pasted_credentials_are_refused_with_the_cause(write, text, said):
    write("credentials.toml", text)
    with pytest.raises(UsageError, match=said):
        load_credentials()


def test_credentials_that_others_can_read_are_refused(write):
    write("credentials.toml", "").chmod(0o640)
    with pytest.raises(UsageError, match="chmod 600"):
        load_credentials()


def test_who_inherits_what(monkeypatch):
    secret_like = {"A_KEY", "A_TOKEN", "A_SECRET", "PGPASSWORD", "DB_PASSWORD_FILE"}
    ordinary = {"TOKENIZERS_PARALLELISM", "MONKEY", "MAX_TOKENS"}
    names = {*secret_like, *ordinary, "MY_LLM", "HF_TOKEN"}
    for name in names:
        monkeypatch.setenv(name, SECRET)
    saved = Credentials(secrets={"HF_TOKEN": "older", "SAVED": "saved", "UNLISTED": "x"})
    environments = Environments(["HF_TOKEN", "SAVED"], ["MY_LLM"], lambda: saved)
    assert environments.secrets == {"HF_TOKEN": SECRET, "SAVED": "saved"}
    names |= set(saved.secrets)
    assert names & set(environments.for_agent) == {*ordinary, "HF_TOKEN", "SAVED"}
    assert names - set(environments.for_step) == {"MY_LLM", "UNLISTED"}


def test_a_saved_provider_key_is_never_a_secret():
    saved = Credentials(keys={"OPENAI_API_KEY": SECRET})
    with pytest.raises(UsageError, match="OPENAI_API_KEY, OTHER"):
        Environments(["OPENAI_API_KEY", "OTHER"], ["OPENAI_API_KEY"], lambda: saved)


def test_credentials_are_read_only_when_a_secret_needs_them():
    assert Environments([], [], lambda: pytest.fail("read")).secrets == {}


def test_a_venv_counts_once_it_exists(tmp_path):
    assert with_venv(tmp_path, "rest") == {}
    programs = tmp_path / ("Scripts" if os.name == "nt" else "bin")
    programs.mkdir()
    assert with_venv(tmp_path, "rest") == {
        "PATH": f"{programs}{os.pathsep}rest",
        "VIRTUAL_ENV": str(tmp_path),
    }


@pytest.mark.parametrize("mode", ["none", "workspace"])
def test_a_sandbox_may_be_only_its_mode(write, mode):
    write("config.yaml", "sandbox: {mode: workspace, network: true}")
    config = load_config(write("engine.yaml", f"sandbox: {mode}"))
    assert config.sandbox == Sandbox(mode, network=True)
