"""Codex. saage cannot limit its tools or check its commands, so it relies on Codex's sandbox."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from saage.config import McpServer
from saage.harness.external.driver_process import Process
from saage.harness.external.driver_protocol import EventWriter, Limits, Request, Stop, usage_added
from saage.runs.messages import ToolCall, Usage
from saage.secret_detection import PROXIES

INSTALL = "npm install -g @openai/codex"
SETTINGS = ("model", "effort", "price")
BUDGETS = {
    "usd": "it reports no cost. Give the step a `provider: {price: {input: .., output: ..}}`"
}

_TOOL_ITEMS = ("command_execution", "file_change", "mcp_tool_call", "web_search")
_FAILURES: dict[str, Stop] = {
    "max_output_tokens": "truncated",
    "context window": "truncated",
    "content_filter": "refused",
}


def key_variables() -> tuple[str, ...]:
    return ("CODEX_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL", *PROXIES)


def unenforceable(limits: Limits) -> Iterator[str]:
    grant = limits.grant
    if not grant.allows("run_command") or grant.command_patterns:
        yield "`tools` without an unrestricted run_command: it works through a shell"
    if grant.mcp_entries:
        yield "a choice of MCP tools"
    if limits.mode == "edit":
        yield "--mode edit: it reads files through a shell"
    if limits.policy.deny:
        yield "the `deny` rules of your command_policy: it does not show commands before they run"


def drive(request: Request, events: EventWriter) -> None:
    environment = dict(os.environ)
    argv = _argv(request, environment)
    process, reader = Process(argv, request.whole_prompt, environment), _Reader(request, events)
    for event in process:
        match event:
            case {"type": "thread.started"}:
                reader.begin(event["thread_id"])
            case {"type": "item.started" | "item.completed"}:
                reader.item(event["item"], event["type"] == "item.completed")
            case {"type": "turn.completed"}:
                reader.count(event["usage"])
                exit_error = process.exit_error()
                events.end("fault" if exit_error else "end", exit_error)
            case {"type": "turn.failed"}:
                process.exit_error()
                reader.count_logged()
                message = event["error"]["message"]
                events.end(
                    next((h for s, h in _FAILURES.items() if s in message), "fault"), message
                )
    exit_error = process.exit_error()
    reader.count_logged()
    is_lost = request.session and "no rollout found" in exit_error
    events.end("lost" if is_lost else "fault", exit_error or "it ended without a result")


def _argv(request: Request, environment: dict[str, str]) -> list[str]:
    """Adds to `environment` what MCP servers need, since anyone can read a process's arguments."""
    servers: dict[str, Any] = {name: {"enabled": False} for name in _own_servers(request)}
    for name, server in request.limits.mcp.items():
        servers[f"{name}_saage" if name in servers else name] = _server(server, environment)
    hidden = (*request.hidden, *(name for name in environment if name not in os.environ))
    settings = {
        "approval_policy": "never",
        "allow_login_shell": False,  # a login profile would put the venv off the PATH
        "shell_environment_policy.set": dict.fromkeys(hidden, "") or None,
        "mcp_servers": servers or None,
        "web_search": None if request.limits.grant.allows("web_search") else "disabled",
        "project_doc_fallback_filenames": ["CLAUDE.md"],
        "project_doc_max_bytes": None if request.limits.instructions else 0,
        "agents.enabled": False,
        "features.apps": False,
        "features.plugins": False,
        "model_reasoning_effort": request.spec.effort,
    }
    sandbox = "read-only" if request.limits.mode == "plan" else "workspace-write"
    argv = [*request.command, "exec", "--json", "--skip-git-repo-check", "-s", sandbox]
    for name, value in settings.items():
        argv += [] if value is None else ["-c", f"{name}={_toml(value)}"]
    argv += [f"--model={request.spec.model}"] if request.spec.model else []
    return [*argv, *(("resume", request.session) if request.session else ()), "-"]


def _own_servers(request: Request) -> list[str]:
    """The MCP servers in Codex's own settings, which can be switched off only by name."""
    workspace = Path(request.files.workspace)
    folders = (
        _home(),
        Path("/etc/codex"),
        *(p / ".codex" for p in (workspace, *workspace.parents)),
    )
    files = [file for folder in folders for file in folder.glob("*config.toml")]
    if not any(b"mcp_servers" in file.read_bytes() for file in files):
        return []
    argv = [*request.command, "mcp", "list", "--json", "-c", "features.plugins=false"]
    return [server["name"] for server in json.loads(subprocess.check_output(argv))]


def _server(server: McpServer, environment: dict[str, str]) -> dict[str, Any]:
    settings: dict[str, Any] = {"required": True, "default_tools_approval_mode": "approve"}
    if server.url:
        names = {key: f"SAAGE_MCP_{len(environment)}_{n}" for n, key in enumerate(server.headers)}
        environment.update({names[key]: value for key, value in server.headers.items()})
        return settings | {"url": server.url, "env_http_headers": names}
    clashing = {k: v for k, v in server.env.items() if environment.setdefault(k, v) != v}
    passed = [name for name in server.env if name not in clashing]
    program = {"command": server.command, "args": list(server.args)}
    return settings | program | {"env": clashing, "env_vars": passed}


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_toml(key)}={_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def _home() -> Path:
    return Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")


class _Reader:
    def __init__(self, request: Request, events: EventWriter) -> None:
        self._request, self._events = request, events
        self._thread = ""
        self._log: Path | None = None
        self._offset = 0
        self._begun: set[str] = set()
        self._tokens_at_call: int | None = None

    def begin(self, thread: str) -> None:
        self._thread = thread
        self._events.session(thread)

    def item(self, item: dict[str, Any], is_complete: bool) -> None:
        events = self._events
        if item["type"] == "agent_message" and is_complete:
            events.text = item["text"]
        elif item["type"] in _TOOL_ITEMS:
            if item["id"] not in self._begun:
                self._begun.add(item["id"])
                self.count_logged()
                events.call(_call(item))
                is_same_call = self._log is not None and self._tokens_at_call == events.total.tokens
                events.reply(is_same_call)
                self._tokens_at_call = events.total.tokens
            if is_complete:
                events.result(item["id"], *_result(item))
                self.count_logged()
                events.check_steps()

    def count(self, counts: dict[str, int]) -> None:
        """`counts` covers the whole session."""
        names = ("input", "output", "cached_input", "cache_write_input")
        total = Usage(*(counts.get(f"{name}_tokens", 0) for name in names))
        known = self._request.spent + self._events.total
        self._events.spend(replace(usage_added(total, known), cost_usd=None))

    def count_logged(self) -> None:
        """It prints usage only if a turn succeeds, but its session's file has each model call's."""
        if self._log is None and self._thread:
            self._log = next(_home().glob(f"sessions/*/*/*/*-{self._thread}.jsonl"), None)
        self.count({})  # whatever it has spent, the cost is unknown without a price
        if self._log is not None:
            with self._log.open("rb") as file:
                file.seek(self._offset)
                for line in (line for line in file if line.endswith(b"\n")):
                    self._offset += len(line)
                    payload = json.loads(line).get("payload", {}) if b"token_usage" in line else {}
                    logged = (payload.get("info") or {}).get("total_token_usage")
                    self.count(logged or {})


def _call(item: dict[str, Any]) -> ToolCall:
    match item:
        case {"type": "command_execution", "command": line}:
            return ToolCall(item["id"], "run_command", {"command": _unwrapped(line)})
        case {"type": "mcp_tool_call"}:
            name = f"mcp__{item['server']}__{item['tool']}"
            return ToolCall(item["id"], name, item.get("arguments") or {})
        case {"type": "file_change"}:
            return ToolCall(
                item["id"], "apply_patch", {"paths": [c["path"] for c in item["changes"]]}
            )
    return ToolCall(item["id"], "web_search", {"query": item.get("query", "")})


def _unwrapped(line: str) -> str:
    with suppress(ValueError):
        match shlex.split(line):
            case [_, "-c" | "-lc", command]:
                return command
    return line


def _result(item: dict[str, Any]) -> tuple[str, bool]:
    if item.get("exit_code") is not None:
        return f"exit code: {item['exit_code']}\n{item['aggregated_output']}".rstrip("\n"), False
    status = item.get("status", "completed")
    blocks = (item.get("result") or {}).get("content", ())
    said = (item.get("error") or {}).get("message") or "\n".join(b.get("text", "") for b in blocks)
    return said or status, status != "completed"
