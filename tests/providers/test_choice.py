"""Which provider a step gets, and where keys may go."""

import subprocess
import sys

import msgspec
import pytest

from saage.config import Config, Credentials, ProviderSpec, Retry
from saage.errors import UsageError
from saage.providers.pool import KEY_VARIABLES, Providers

CLAUDE = {"type": "anthropic", "model": "claude"}
ELSEWHERE = "http://127.0.0.1:9/v1"  # only ever chosen, never called


@pytest.fixture(autouse=True)
def keys(home, monkeypatch):
    for variable in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "WORK_KEY"):
        monkeypatch.setenv(variable, f"made-up-{variable}")


def spec(settings):
    return msgspec.convert(settings, ProviderSpec | None)


def providers(flags=None, config=None, saved=None):
    credentials = Credentials(keys=saved or {})
    return Providers(spec(flags or {}), Config(spec(config)), lambda: credentials, print)


def choose(flags=None, config=None, pin=None, step=None, model=None):
    return providers(flags, config).choose(spec(pin), spec(step), model)


def test_flags_beat_the_step_which_beats_the_pin_which_beats_the_config():
    layers = {
        "flags": {"model": "flags"},
        "model": "model",
        "step": {"model": "step"},
        "pin": {"model": "pin"},
        "config": {"type": "local", "model": "config", "max_tokens": 7},
    }
    for name in list(layers):
        assert choose(**layers) == ProviderSpec("local", name, max_tokens=7)
        del layers[name]


def test_nothing_particular_carries_over_to_another_type():
    config = {"base_url": ELSEWHERE, "api_key_env": "WORK_KEY", "options": {"a": 1}, **CLAUDE}
    pin = {"effort": "max", "retry": {"max_attempts": 2}, "fallback": [{"model": "haiku"}]}
    chosen = choose({"type": "openai", "model": "gpt"}, config, pin)
    assert chosen == ProviderSpec("openai", "gpt", retry=Retry(2))
    with pytest.raises(UsageError, match="openai has no model: pass --model"):
        choose({"type": "openai"}, pin=CLAUDE, model="haiku")


def test_the_config_still_fills_in_its_own_type():
    config = {"type": "local", "model": "qwen", "base_url": ELSEWHERE}
    assert choose({"type": "local"}, config, CLAUDE) == spec(config)
    assert choose({"type": "local"}, model="qwen").model == "qwen"


def test_a_price_belongs_to_its_model():
    pin = {"price": {"input": 1, "output": 1}, "context_window": 9, **CLAUDE}
    assert choose(pin=pin, model="claude") == spec(pin)
    assert choose(pin=pin, model="opus") == ProviderSpec("anthropic", "opus")


def test_fallbacks_inherit_only_within_their_type():
    gpt = {"type": "openai", "model": "gpt"}
    config = {"base_url": ELSEWHERE, "fallback": [{"model": "haiku", "fallback": [gpt]}], **CLAUDE}
    assert choose(config=config).fallback == (
        ProviderSpec("anthropic", "haiku", ELSEWHERE),
        spec(gpt),
    )


def test_scripted_needs_nothing():
    chosen = choose(
        {"type": "scripted"}, pin={"type": "nvidia", "model": "m", "base_url": ELSEWHERE}
    )
    assert chosen == ProviderSpec("scripted")
    assert providers().has_price(chosen) and providers().context_window(chosen) is None


@pytest.mark.parametrize(
    ("pin", "message"),
    [
        (None, "no provider is chosen"),
        ({"type": "nvidia", "model": "m"}, "set NVIDIA_API_KEY"),
        (CLAUDE | {"fallback": [{"type": "nvidia", "model": "m"}]}, "set NVIDIA_API_KEY"),
        (CLAUDE | {"fallback": [{"type": "openai"}]}, "openai has no model"),
        (CLAUDE | {"fallback": [{"type": "scripted"}]}, "cannot be a fallback"),
        (CLAUDE | {"base_url": "localhost:8080"}, "not a web address"),
        (CLAUDE | {"base_url": "http://localhost:port"}, "not a web address"),
        (CLAUDE | {"timeout": "soon"}, "not a duration"),
        (CLAUDE | {"retry": {"max_attempts": 0}}, "more than 0"),
        (CLAUDE | {"price": {"input": -1, "output": 1}}, "0 or more"),
        (CLAUDE | {"options": {"model": "other"}}, "saage sets `model` itself"),
        (CLAUDE | {"api_key_env": "sk-pasted"}, "not the key$"),
    ],
)
def test_mistakes_are_found_before_any_call(pin, message):
    with pytest.raises(UsageError, match=message):
        choose(pin=pin)


@pytest.mark.parametrize(
    "asked",
    [
        CLAUDE | {"base_url": ELSEWHERE},
        CLAUDE | {"base_url": "https://api.anthropic.com@127.0.0.1"},
        CLAUDE | {"base_url": "https://api.openai.com/v1"},
        CLAUDE | {"api_key_env": "OPENAI_API_KEY"},
        CLAUDE | {"api_key_env": "WORK_KEY"},
        CLAUDE | {"fallback": [{"fallback": [{"base_url": ELSEWHERE}]}]},
        {"type": "local", "model": "m", "base_url": ELSEWHERE, "api_key_env": "HOME"},
    ],
)
@pytest.mark.parametrize("where", ["pin", "step"])
def test_a_flow_cannot_send_a_key_elsewhere(asked, where):
    with pytest.raises(UsageError, match="the flow would send"):
        choose(**{where: asked})
    assert choose(config=asked).type == asked["type"]


def test_a_flow_cannot_redirect_the_users_own_variable():
    config = {"type": "local", "model": "m", "api_key_env": "WORK_KEY"}
    with pytest.raises(UsageError, match="would send WORK_KEY"):
        choose(config=config, pin={"base_url": ELSEWHERE})


def test_a_gateways_key_does_not_go_to_the_provider_behind_it():
    config = {"base_url": ELSEWHERE, "api_key_env": "WORK_KEY", **CLAUDE}
    with pytest.raises(UsageError, match="would send WORK_KEY"):
        choose(config=config, pin={"base_url": "https://api.anthropic.com"})


@pytest.mark.parametrize("named_in", ["config", "environment"])
@pytest.mark.parametrize("secret", ["ANTHROPIC_AUTH_TOKEN", "WORK_KEY", "your header X-Key"])
def test_nor_does_anything_else_of_the_gateways(monkeypatch, named_in, secret):
    config = CLAUDE | ({"base_url": ELSEWHERE} if named_in == "config" else {})
    if named_in == "environment":
        monkeypatch.setenv("ANTHROPIC_BASE_URL", ELSEWHERE)
    if secret == "ANTHROPIC_AUTH_TOKEN":
        monkeypatch.setenv(secret, "made-up-token")
        monkeypatch.delenv("ANTHROPIC_API_KEY")
    else:
        config |= {"api_key_env": secret} if secret == "WORK_KEY" else {"headers": {"X-Key": "k"}}
    assert choose(config=config)
    with pytest.raises(UsageError, match=f"would send {secret}"):
        choose(config=config, pin={"base_url": "https://api.anthropic.com"})


def test_a_flow_may_use_an_address_that_the_user_named(monkeypatch):
    pin = CLAUDE | {"base_url": ELSEWHERE + "/"}
    assert choose({"base_url": ELSEWHERE}, pin=pin)
    assert choose(config={"type": "local", "base_url": ELSEWHERE}, pin=pin)
    assert choose(pin={"type": "local", "model": "needs no key", "base_url": ELSEWHERE})
    monkeypatch.setenv("ANTHROPIC_BASE_URL", ELSEWHERE)
    assert choose(pin=pin)


def test_every_known_key_is_offered_for_masking():
    saved = {"openai": "saved-openai", "nvidia": " saved-nvidia\n", "OTHER": "saved-other"}
    pool = providers({"base_url": ELSEWHERE}, saved=saved)
    pool.choose(spec({"type": "nvidia", "model": "m"}), spec({"api_key_env": "WORK_KEY"}), None)
    assert pool.keys() == {
        "ANTHROPIC_API_KEY": "made-up-ANTHROPIC_API_KEY",
        "OPENAI_API_KEY": "made-up-OPENAI_API_KEY",
        "OPENAI_API_KEY_SAVED": "saved-openai",
        "NVIDIA_API_KEY": "saved-nvidia",
        "OTHER": "saved-other",
        "WORK_KEY": "made-up-WORK_KEY",
    }
    assert {"ANTHROPIC_API_KEY", "OPENROUTER_API_KEY", "NVIDIA_API_KEY"} < set(KEY_VARIABLES)


def test_a_saved_key_is_used_when_its_variable_is_unset():
    assert providers(saved={"nvidia": "saved"}).choose(ProviderSpec("nvidia", "m"), None, None)


def test_a_key_with_stray_characters(talk, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", " made-up\r\n")
    chat = talk("openai")
    chat.ask("Done.")
    assert chat.sent.headers["authorization"] == "Bearer made-up"
    monkeypatch.setenv("OPENAI_API_KEY", "made\u200bup")
    with pytest.raises(UsageError, match="non-ASCII"):
        talk("openai")


@pytest.fixture
def ambient(monkeypatch):
    for variable in (
        "OPENAI_ORG_ID",
        "OPENAI_PROJECT_ID",
        "OPENAI_ADMIN_KEY",
        "ANTHROPIC_AUTH_TOKEN",
    ):
        monkeypatch.setenv(variable, "ambient")
    for variable in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(variable, "X-Gateway: ambient\nAuthorization: Bearer ambient")


def test_the_sdks_environment_does_not_leak_to_other_addresses(talk, kind, ambient):
    chat = talk(kind)
    chat.ask("Done.")
    assert "ambient" not in str(chat.sent.headers)
    key = None if kind == "local" else f"Bearer made-up-{kind}-key"
    assert chat.sent.headers.get("authorization") == key


@pytest.mark.parametrize("kind", ["anthropic", "openai"])
def test_the_sdks_environment_reaches_its_own_address(talk, server, kind, ambient, monkeypatch):
    monkeypatch.setenv(f"{kind.upper()}_BASE_URL", server.url(kind))
    chat = talk(kind, base_url=None)
    chat.ask("Done.")
    assert chat.sent.headers["x-gateway"] == "ambient"


LOADING = """
import asyncio, sys, threading
from saage.config import Config, Credentials, ProviderSpec
from saage.providers.base import Conversation
from saage.providers.pool import Providers
from saage.runs.messages import UserMessage

HEAVY = {"anthropic", "openai", "genai_prices", "pydantic", "httpx2", "httpcore2", "anyio", "h11"}
loaded = set()

class Watch:
    def find_spec(self, name, *rest):
        if name.partition(".")[0] in HEAVY:
            loaded.add((name, threading.current_thread() is threading.main_thread()))

async def main():
    pool = Providers(ProviderSpec("local", "m", sys.argv[1]), Config(), Credentials, print)
    spec = pool.choose(None, None, None)
    assert not loaded
    await pool.get(spec).complete(Conversation("step", "", [UserMessage("Go.")]))
    await pool.aclose()

sys.meta_path.insert(0, Watch())
asyncio.run(main())
on_the_loop = [name for name, on_main_thread in loaded if on_main_thread]
assert ("openai", False) in loaded and not on_the_loop, on_the_loop
assert not {"anthropic", "genai_prices"} & set(sys.modules)
"""


def test_only_the_sdk_in_use_is_loaded_and_never_on_the_event_loop(server):
    server.queue("Done.")
    subprocess.run([sys.executable, "-W", "error", "-c", LOADING, server.url()], check=True)
