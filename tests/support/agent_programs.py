"""Runs a test against the real Claude Code, Codex and OpenCode, cut off from everything else.

    npm install --prefix /tmp/agents --ignore-scripts @anthropic-ai/claude-code @openai/codex opencode-ai
    SAAGE_TEST_AGENTS=/tmp/agents pytest -m live tests/harness/external

    @isolated
    def test_it(project, monkeypatch):
        with model_server(monkeypatch) as server:
            server.queue("Hello.")
            subprocess.run(["claude", "-p", "Say hello."])

The test runs again in a pytest of its own, with an empty environment, a scratch HOME and no network
but loopback. There `claude`, `codex` and `opencode` are the scratch copies.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.standin import Say, StandIn, _Handler
from support.standin_rules import Rules

INSTALL = "SAAGE_TEST_AGENTS"
KEY = "made-up-key-0123456789"

_INSIDE = "SAAGE_TEST_IS_ISOLATED"
_REPOSITORY = Path(__file__).parents[2]
_BINARIES = {
    "claude": "@anthropic-ai/claude-code-linux-*/claude",
    "codex": "@openai/codex-linux-*/vendor/*/bin/codex",
    "opencode": "opencode-linux-*/bin/opencode",
}


def isolated(test):
    @pytest.mark.live
    @pytest.mark.skipif(not os.environ.get(INSTALL), reason=f"{INSTALL} names no npm install")
    @functools.wraps(test)
    def in_namespace(*args, **fixtures):
        if os.environ.get(_INSIDE):
            return test(*args, **fixtures)
        name = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
        options = ["-q", "-m", "live", "-p", "no:cacheprovider", name]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as files:
            ran = run_isolated([sys.executable, "-m", "pytest", f"--basetemp={files}/t", *options])
        assert ran.returncode == 0 and "1 passed" in ran.stdout, ran.stdout + ran.stderr
        return None

    return in_namespace


def run_isolated(command):
    install = Path(os.environ[INSTALL]).absolute()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        programs, home, temp = (Path(scratch, name) for name in ("bin", "home", "tmp"))
        for folder in (programs, home, temp):
            folder.mkdir()
        for name, pattern in _BINARIES.items():
            (programs / name).symlink_to(min((install / "node_modules").glob(pattern)))
        variables = {
            "PATH": f"{programs}:/usr/bin:/bin:/usr/sbin:/sbin",
            "HOME": home,
            "TMPDIR": temp,  # Codex wants its home outside the temporary folder
            INSTALL: install,
            _INSIDE: 1,
        }
        as_root = [] if os.getuid() == 0 else ["--map-root-user"]
        return subprocess.run(
            [
                *("env", "-i", *(f"{name}={value}" for name, value in variables.items())),
                *("unshare", "--net", *as_root),
                *("sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command),
            ],
            cwd=_REPOSITORY,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )


@contextmanager
def model_server(monkeypatch):
    """A stand-in model server, with all three programs pointed at it and given a made-up key."""
    assert os.environ.get(_INSIDE), "the real programs run only in an @isolated test"
    with _Lenient() as server:
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": server.url(), "apiKey": "made-up"},
            "models": {"model": {}, "other": {}},
        }
        opencode = {"provider": {"standin": provider}, "model": "standin/model"}
        variables = {
            "ANTHROPIC_API_KEY": KEY,
            "ANTHROPIC_BASE_URL": server.url("anthropic"),
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_MAX_RETRIES": "0",
            "CODEX_API_KEY": KEY,
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        # In a file, since saage gives an ACP program no variable that holds a key.
        settings = Path.home() / ".config/opencode/opencode.json"
        settings.parent.mkdir(parents=True, exist_ok=True)
        settings.write_text(json.dumps(opencode))
        codex = Path.home() / ".codex"
        codex.mkdir(exist_ok=True)
        (codex / "config.toml").write_text(
            'model_provider = "standin"\n[model_providers.standin]\nname = "standin"\n'
            f'base_url = "{server.url()}"\nwire_api = "responses"\nenv_key = "CODEX_API_KEY"\n'
            "request_max_retries = 0\nstream_max_retries = 0\n"
        )
        yield server


class _Lenient(StandIn):
    """The programs' requests follow rules of their own, which are not under test."""

    namespace = None  # of the tools that Codex is told to call, as for an MCP server's

    def __enter__(self):
        self._rules, self._cache = _NoRules(), _NoCache()
        super().__enter__()
        self._server.RequestHandlerClass = _AnyQuery
        return self

    def _answer(self, request):
        # OpenCode asks for a title on the side, which must not take a queued reply.
        if request.protocol == "chat" and "title generator" in request.system:
            return StandIn(lambda request: Say("A title"))._answer(request)
        answer = super()._answer(request)
        # They need fields that saage's own providers do not read.
        for event in getattr(answer, "events", ()):
            if isinstance(event, dict) and "response" in event:
                event["response"]["id"] = f"resp_{len(self.requests)}"
                if usage := event["response"].get("usage"):
                    usage["total_tokens"] = usage["input_tokens"] + usage["output_tokens"]
            elif isinstance(event, dict) and self.namespace and "name" in event.get("item", ()):
                event["item"]["namespace"] = self.namespace
            elif isinstance(event, dict) and "message" in event:
                event["message"] |= {"id": f"msg_{len(self.requests)}", "type": "message"}
                event["message"]["model"] = request.body["model"]
        return answer


class _NoRules(Rules):
    def check(self, request):
        pass


class _NoCache:
    def count(self, request):
        return 100, 0, 0


class _AnyQuery(_Handler):
    def do_POST(self):
        self.path = self.path.partition("?")[0]
        super().do_POST()
