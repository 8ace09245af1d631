"""Claude Code. Nothing is approved in advance: saage's hook checks each tool call."""

from __future__ import annotations

import json
import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from saage.config import ProviderSpec
from saage.harness import project_instructions
from saage.harness.external.driver_process import Process
from saage.harness.external.driver_protocol import (
    EventWriter,
    Limits,
    Request,
    python_command,
    usage_added,
)
from saage.providers.prices import look_up
from saage.runs.messages import ToolCall, Usage
from saage.secret_detection import PROXIES
from saage.workspace.walk import repository_top

INSTALL = "npm install -g @anthropic-ai/claude-code"
_KEYS = (
    *("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
    *("AWS_BEARER_TOKEN_BEDROCK", "ANTHROPIC_FOUNDRY_API_KEY", "ANTHROPIC_FOUNDRY_AUTH_TOKEN"),
    *(f"ANTHROPIC_{cloud}BASE_URL" for cloud in ("", "BEDROCK_", "VERTEX_", "FOUNDRY_")),
    *("ANTHROPIC_CUSTOM_HEADERS", *PROXIES),
)
# These give access to far more than a model, so it gets them only on that cloud.
# Google's are in a file.
_CLOUD_KEYS = {
    "CLAUDE_CODE_USE_BEDROCK": (
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN",
    ),
    "CLAUDE_CODE_USE_FOUNDRY": ("AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PASSWORD"),
}
SETTINGS = ("model", "effort", "price")
BUDGETS: Mapping[str, str] = {}
_DENIED_IN_MODE = {"plan": ("Write", "Edit", "Bash"), "edit": ("Bash",), "full": ()}
# Whole commands, since some of git's options write files.
_GIT_READS = {
    "git_status": ("git status", "git status --short"),
    "git_diff": ("git diff", "git diff --staged", "git diff --cached", "git diff --stat"),
    "git_log": ("git log", "git log --oneline", "git log --oneline -20"),
}
_GIT_WRITES = {"git_add": ("git add *",), "git_commit": ("git commit -m *",)}
_SWITCH_OFF_HOOKS = ("CLAUDE_CODE_SIMPLE", "CLAUDE_CODE_SAFE_MODE")


HOOK_REFUSAL = "refused by saage: "

# Claude's name: ours, and our names for its arguments.
TOOLS = {
    "Read": ("read_file", {"file_path": "path", "offset": "offset", "limit": "limit"}),
    "Glob": ("list_files", {"pattern": "pattern", "path": "path"}),
    "Grep": ("search_files", {"pattern": "pattern", "path": "path", "glob": "glob"}),
    "WebSearch": ("web_search", {"query": "query"}),
    "WebFetch": ("web_fetch", {"url": "url"}),
    "Write": ("write_file", {"file_path": "path", "content": "content"}),
    "Edit": ("edit_file", {"file_path": "path", "old_string": "old", "new_string": "new"}),
    "Bash": ("run_command", {"command": "command"}),
}


def key_variables() -> tuple[str, ...]:
    switches = dict(os.environ)
    folder = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
    with suppress(OSError, ValueError, LookupError, TypeError):
        switches |= json.loads((folder / "settings.json").read_bytes())["env"]
    used = (n for n in _CLOUD_KEYS if str(switches.get(n)).lower() in ("1", "true", "yes", "on"))
    return (*_KEYS, *(key for name in used for key in _CLOUD_KEYS[name]))


def unenforceable(limits: Limits) -> Iterator[str]:
    return iter(())


def git_patterns(limits: Limits) -> tuple[str, ...]:
    tools = _GIT_READS | _GIT_WRITES if limits.mode == "full" else _GIT_READS
    return tuple(
        p for name, patterns in tools.items() if limits.grant.allows(name) for p in patterns
    )


def tool_names(limits: Limits) -> list[str]:
    names = [name for name, (ours, _) in TOOLS.items() if limits.grant.allows(ours)]
    names = [name for name in names if name not in _DENIED_IN_MODE[limits.mode]]
    return [*names, "Bash"] if git_patterns(limits) and "Bash" not in names else names


def drive(request: Request, events: EventWriter) -> None:
    # With `client_composed`, a leading slash or an `@file` in the prompt stays text.
    message = {"role": "user", "content": request.prompt}
    prompt = json.dumps({"type": "user", "client_composed": True, "message": message})
    with tempfile.TemporaryDirectory(prefix="saage-") as folder:
        argv, environment = _argv(request, Path(folder)), _environment(request, Path(folder))
        process, reader = Process(argv, f"{prompt}\n", environment), Reader(request, events)
        for event in process:
            if event["type"] == "result":
                reader.finish(event, process.exit_error())
            reader.read(event)
        events.end("fault", process.exit_error() or "it ended without a result")


def _argv(request: Request, folder: Path) -> list[str]:
    def file(name: str, content: bytes) -> str:
        (folder / name).write_bytes(content)
        return str(folder / name)

    encode = msgspec.json.encode
    system = "\n\n".join(filter(None, (*_unread_instructions(request), request.system)))
    checker = [
        *python_command("claude_hook"),
        file("rules.json", encode((request.limits, request.files))),
    ]
    # Only status 2 blocks the call, so a hook that crashes must exit with that.
    hook = {"type": "command", "command": f"{shlex.join(checker)} || exit 2"}
    settings = {"disableAllHooks": False, "hooks": {"PreToolUse": [{"hooks": [hook]}]}}
    servers = {
        name: {"type": "http" if server.url else "stdio", **msgspec.to_builtins(server)}
        for name, server in request.limits.mcp.items()
    }
    options = {
        "input-format": "stream-json",
        "output-format": "stream-json",
        "permission-mode": "dontAsk",
        "tools": ",".join(tool_names(request.limits)),
        # A workspace's settings could run commands, or send the key elsewhere.
        "setting-sources": "user",
        "settings": file("settings.json", encode(settings)),
        "mcp-config": file("mcp.json", encode({"mcpServers": servers})),
        "append-system-prompt-file": file("system.md", system.encode()) if system else None,
        "add-dir": request.files.workspace,  # for its CLAUDE.md
        "max-turns": request.max_steps,
        "max-budget-usd": None if request.spec.price else request.usd,
        "model": request.spec.model,
        "effort": request.spec.effort,
        "resume": request.session,
    }
    flags = "-p --verbose --include-partial-messages --strict-mcp-config --disable-slash-commands"
    given = (f"--{name}={value}" for name, value in options.items() if value is not None)
    return [*request.command, *flags.split(), *given]


def _unread_instructions(request: Request) -> Iterator[str]:
    """Without the project's settings, it reads only the workspace's own CLAUDE.md."""
    workspace, seen = Path(request.files.workspace), set[str]()
    top = repository_top(workspace) or workspace
    folders = project_instructions.folders_down_to(workspace, top)
    if (workspace / "CLAUDE.md").exists():
        folders.pop()
    for folder in folders if request.limits.instructions else ():
        if found := project_instructions.read(folder, top, seen):
            yield project_instructions.section(workspace, *found)


def _environment(request: Request, folder: Path) -> dict[str, str]:
    before_commands = [f"unset {name}" for name in request.hidden]
    if os.name == "posix":  # a login profile may have put the venv off the PATH
        before_commands.append(f"export PATH={shlex.quote(os.environ.get('PATH', os.defpath))}")
    (folder / "env.sh").write_bytes(os.fsencode("\n".join([*before_commands, ""])))
    return {name: value for name, value in os.environ.items() if name not in _SWITCH_OFF_HOOKS} | {
        "CLAUDE_ENV_FILE": str(folder / "env.sh"),
        "CLAUDE_CODE_ADDITIONAL_DIRECTORIES_CLAUDE_MD": "1",
        "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",
        "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
        **({} if request.limits.instructions else {"CLAUDE_CODE_DISABLE_CLAUDE_MDS": "1"}),
    }


class Reader:
    def __init__(self, request: Request, events: EventWriter) -> None:
        self._request, self._events = request, events
        self._counts: dict[str, Any] | None = None  # of the model call that is streaming
        self._held: list[dict[str, Any]] = []  # results that came before their reply had ended
        self._refusals: dict[str, str] = {}  # by call id; just HOOK_REFUSAL if the hook refused
        self._api_error = ""

    def read(self, event: dict[str, Any]) -> None:
        match event:
            case {"type": "system", "subtype": "init"}:
                self._begin(event)
            case {"type": "stream_event", "event": part}:
                self._stream(part)
            case {"type": "assistant", "error": str(error)}:
                self._api_error = error
            case {"type": "assistant", "message": {"content": list(blocks)}}:
                self._read_blocks(blocks)
            case {"type": "user", "message": {"content": list(blocks)}}:
                self._held += [block for block in blocks if block["type"] == "tool_result"]
        while self._held and self._counts is None:
            self._result(self._held.pop(0))

    def finish(self, result: dict[str, Any], exit_error: str) -> NoReturn:
        events = self._events
        events.spend(usage_added(self._usage_of(result), events.total))
        said = "\n".join(result.get("errors") or [result.get("result") or exit_error])
        if result["subtype"] == "error_max_turns":
            events.end("max_steps")
        if result["subtype"] == "error_max_budget_usd":
            events.end("cut")
        if (
            said.startswith("No conversation found")
            and self._request.session
            and result["is_error"]
        ):
            events.end("lost")
        if result.get("stop_reason") == "refusal":
            events.end("refused", said)
        if result["is_error"] or result["subtype"] != "success" or exit_error:
            is_long = result.get("terminal_reason") == "prompt_too_long"
            is_cut = is_long or self._api_error == "max_output_tokens"
            events.end(
                "truncated" if is_cut else "fault", said if result["is_error"] else exit_error
            )
        events.text = result.get("result") or ""
        for denial in result.get("permission_denials", ()):
            reason = self._refusals.get(denial.get("tool_use_id"), "")
            if reason != HOOK_REFUSAL:
                whose = "Claude Code's own rules denied it"
                events.end(
                    "refused", f"the step allows {denial['tool_name']}, but {whose}\n{reason}"
                )
        events.end("truncated" if result.get("stop_reason") == "max_tokens" else "end")

    def _begin(self, event: dict[str, Any]) -> None:
        self._events.model = event.get("model", "")
        self._events.session(event["session_id"])
        for server in event.get("mcp_servers", ()):
            if server["status"] not in ("connected", "pending"):
                self._events.end("fault", f"the MCP server '{server['name']}': {server['status']}")

    def _stream(self, part: dict[str, Any]) -> None:
        if part["type"] == "message_start":
            self._counts = part["message"]["usage"]
        elif part["type"] == "content_block_delta":
            self._events.draft(part["delta"].get("text", ""))
        elif part["type"] == "message_delta" and self._counts is not None:
            self._counts |= {name: count for name, count in part["usage"].items() if count}
        elif part["type"] == "message_stop" and self._counts is not None:
            usage, self._counts = _tokens(self._counts), None
            self._events.spend(self._estimated(usage) if self._events.calls else usage)
            self._events.reply()

    def _estimated(self, usage: Usage) -> Usage:
        """So that budgets see the cost at once. The final result corrects the total."""
        model = re.sub(r"\[.*\]$", "", self._events.model)
        type_ = "bedrock" if "anthropic." in model else "vertex" if "@" in model else "anthropic"
        price = look_up(ProviderSpec(type=type_, model=model)).cost
        return replace(usage, cost_usd=price(usage)) if price else usage

    def _read_blocks(self, blocks: list[dict[str, Any]]) -> None:
        for block in blocks:
            if block["type"] == "text":
                self._events.text += f"{block['text']}\n"
            elif block["type"] == "tool_use":
                name, arguments = block["name"], block["input"]
                if name in TOOLS:
                    name, names = TOOLS[name]
                    arguments = {ours: arguments[k] for k, ours in names.items() if k in arguments}
                self._events.call(ToolCall(block["id"], name, arguments))

    def _result(self, block: dict[str, Any]) -> None:
        text, failed = block.get("content", ""), block.get("is_error", False)
        if not isinstance(text, str):
            text = "\n".join(part.get("text", f"[{part['type']}]") for part in text)
        if failed:
            self._refusals[block["tool_use_id"]] = (
                HOOK_REFUSAL if HOOK_REFUSAL in text else text[:500]
            )
        self._events.result(block["tool_use_id"], text, failed)

    def _usage_of(self, result: dict[str, Any]) -> Usage:
        """Its total cost covers the whole session, except a start that was killed outright."""
        cost = max(result.get("total_cost_usd", 0) - (self._request.spent.cost_usd or 0), 0)
        if (models := result.get("model_usage_since_last_result")) is not None:
            cost = sum(model["costUSD"] for model in models.values())
        return replace(_tokens(result.get("usage", {})), cost_usd=cost)


def _tokens(counts: dict[str, Any]) -> Usage:
    fresh, output, read, written = (
        counts.get(f"{name}_tokens") or 0
        for name in ("input", "output", "cache_read_input", "cache_creation_input")
    )
    return Usage(fresh + read + written, output, read, written)
