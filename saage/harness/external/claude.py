"""Claude Code. Nothing is approved in advance: saage's guard, as a hook, judges each tool call."""

from __future__ import annotations

import json
import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from saage.harness.external.base import Job, Limits, python_command
from saage.harness.external.claude_events import TOOLS, Reader
from saage.harness.external.event_writer import Teller
from saage.harness.external.process import Process
from saage.secrets.rules import PROXIES

INSTALL = "npm install -g @anthropic-ai/claude-code"
KEYS = (
    *("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
    *("AWS_BEARER_TOKEN_BEDROCK", "ANTHROPIC_BASE_URL", "ANTHROPIC_CUSTOM_HEADERS", *PROXIES),
)
SETTINGS = ("model", "effort", "price")
BUDGETS: Mapping[str, str] = {}
_BEYOND = {"plan": ("Write", "Edit", "Bash"), "edit": ("Bash",), "full": ()}
# Whole commands, since some of git's options write files.
_GIT_READS = {
    "git_status": ("git status", "git status --short"),
    "git_diff": ("git diff", "git diff --staged", "git diff --cached", "git diff --stat"),
    "git_log": ("git log", "git log --oneline", "git log --oneline -20"),
}
_GIT_WRITES = {"git_add": ("git add *",), "git_commit": ("git commit -m *",)}
_SWITCH_OFF_HOOKS = ("CLAUDE_CODE_SIMPLE", "CLAUDE_CODE_SAFE_MODE")


def unenforceable(limits: Limits) -> Iterator[str]:
    return iter(())


def git_patterns(limits: Limits) -> tuple[str, ...]:
    tools = _GIT_READS | _GIT_WRITES if limits.mode == "full" else _GIT_READS
    return tuple(
        p for name, patterns in tools.items() if limits.grant.allows(name) for p in patterns
    )


def tool_names(limits: Limits) -> list[str]:
    names = [name for name, (ours, _) in TOOLS.items() if limits.grant.allows(ours)]
    names = [name for name in names if name not in _BEYOND[limits.mode]]
    return [*names, "Bash"] if git_patterns(limits) and "Bash" not in names else names


def drive(job: Job, teller: Teller) -> None:
    # So marked, a leading slash or an `@file` in the prompt stays text.
    message = {"role": "user", "content": job.prompt}
    prompt = json.dumps({"type": "user", "client_composed": True, "message": message})
    with tempfile.TemporaryDirectory(prefix="saage-") as folder:
        argv, environment = _argv(job, Path(folder)), _environment(job, Path(folder))
        process, reader = Process(argv, f"{prompt}\n", environment), Reader(job, teller)
        for event in process:
            if event["type"] == "result":
                reader.finish(event, process.complaint())
            reader.read(event)
        teller.end("fault", process.complaint() or "it ended without a result")


def _argv(job: Job, folder: Path) -> list[str]:
    def file(name: str, content: bytes) -> str:
        (folder / name).write_bytes(content)
        return str(folder / name)

    encode = msgspec.json.encode
    guard = [*python_command("guard"), file("rules.json", encode((job.limits, job.files)))]
    # Only status 2 blocks the call, so a guard that breaks must give that.
    hook = {"type": "command", "command": f"{shlex.join(guard)} || exit 2"}
    settings = {"disableAllHooks": False, "hooks": {"PreToolUse": [{"hooks": [hook]}]}}
    servers = {
        name: {"type": "http" if server.url else "stdio", **msgspec.to_builtins(server)}
        for name, server in job.limits.mcp.items()
    }
    options = {
        "input-format": "stream-json",
        "output-format": "stream-json",
        "permission-mode": "dontAsk",
        "tools": ",".join(tool_names(job.limits)),
        # A workspace's settings could run commands, or send the key elsewhere.
        "setting-sources": "user",
        "settings": file("settings.json", encode(settings)),
        "mcp-config": file("mcp.json", encode({"mcpServers": servers})),
        "append-system-prompt-file": file("system.md", job.system.encode()) if job.system else None,
        "add-dir": job.files.workspace,  # for its CLAUDE.md
        "max-turns": job.max_steps,
        "max-budget-usd": None if job.spec.price else job.usd,
        "model": job.spec.model,
        "effort": job.spec.effort,
        "resume": job.session,
    }
    flags = "-p --verbose --include-partial-messages --strict-mcp-config --disable-slash-commands"
    given = (f"--{name}={value}" for name, value in options.items() if value is not None)
    return [*job.command, *flags.split(), *given]


def _environment(job: Job, folder: Path) -> dict[str, str]:
    before_commands = [f"unset {name}" for name in job.hidden]
    if os.name == "posix":  # a login profile may have put the venv off the PATH
        before_commands.append(f"export PATH={shlex.quote(os.environ.get('PATH', os.defpath))}")
    (folder / "env.sh").write_bytes(os.fsencode("\n".join([*before_commands, ""])))
    return {name: value for name, value in os.environ.items() if name not in _SWITCH_OFF_HOOKS} | {
        "CLAUDE_ENV_FILE": str(folder / "env.sh"),
        "CLAUDE_CODE_ADDITIONAL_DIRECTORIES_CLAUDE_MD": "1",
        "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",
        "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
    }
