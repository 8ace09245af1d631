"""In the driver: reads what Claude Code prints."""

from __future__ import annotations

import re
from typing import Any, NoReturn

from msgspec.structs import replace

from saage.config import ProviderSpec
from saage.harness.external.base import Job
from saage.harness.external.event_writer import Teller, beyond
from saage.providers.prices import look_up
from saage.runs.messages import ToolCall, Usage

GUARD_SAID = "refused by saage: "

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


class Reader:
    def __init__(self, job: Job, teller: Teller) -> None:
        self._job, self._teller = job, teller
        self._counts: dict[str, Any] | None = None  # of the model call that is streaming
        self._held: list[dict[str, Any]] = []  # results that came before their reply had ended
        self._refusals: dict[str, str] = {}  # by call; for the guard's, only that it was so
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
                self._said(blocks)
            case {"type": "user", "message": {"content": list(blocks)}}:
                self._held += [block for block in blocks if block["type"] == "tool_result"]
        while self._held and self._counts is None:
            self._result(self._held.pop(0))

    def finish(self, result: dict[str, Any], complaint: str) -> NoReturn:
        teller = self._teller
        teller.spend(beyond(self._usage_of(result), teller.total))
        said = "\n".join(result.get("errors") or [result.get("result") or complaint])
        if result["subtype"] == "error_max_turns":
            teller.end("max_steps")
        if result["subtype"] == "error_max_budget_usd":
            teller.end("cut")
        if said.startswith("No conversation found") and self._job.session and result["is_error"]:
            teller.end("lost")
        if result.get("stop_reason") == "refusal":
            teller.end("refused", said)
        if result["is_error"] or result["subtype"] != "success" or complaint:
            is_long = result.get("terminal_reason") == "prompt_too_long"
            is_cut = is_long or self._api_error == "max_output_tokens"
            teller.end(
                "truncated" if is_cut else "fault", said if result["is_error"] else complaint
            )
        teller.text = result.get("result") or ""
        for denial in result.get("permission_denials", ()):
            reason = self._refusals.get(denial.get("tool_use_id"), "")
            if reason != GUARD_SAID:
                whose = "Claude Code's own rules denied it"
                teller.end(
                    "refused", f"the step allows {denial['tool_name']}, but {whose}\n{reason}"
                )
        teller.end("truncated" if result.get("stop_reason") == "max_tokens" else "end")

    def _begin(self, event: dict[str, Any]) -> None:
        self._teller.model = event.get("model", "")
        self._teller.session(event["session_id"])
        for server in event.get("mcp_servers", ()):
            if server["status"] not in ("connected", "pending"):
                self._teller.end("fault", f"the MCP server '{server['name']}': {server['status']}")

    def _stream(self, part: dict[str, Any]) -> None:
        if part["type"] == "message_start":
            self._counts = part["message"]["usage"]
        elif part["type"] == "message_delta" and self._counts is not None:
            self._counts |= {name: count for name, count in part["usage"].items() if count}
        elif part["type"] == "message_stop" and self._counts is not None:
            usage, self._counts = _tokens(self._counts), None
            self._teller.spend(self._estimated(usage) if self._teller.calls else usage)
            self._teller.reply()

    def _estimated(self, usage: Usage) -> Usage:
        """So that budgets see the cost at once. The result puts the sum right."""
        model = re.sub(r"\[.*\]$", "", self._teller.model)
        price = look_up(ProviderSpec(type="anthropic", model=model)).cost
        return replace(usage, cost_usd=price(usage)) if price else usage

    def _said(self, blocks: list[dict[str, Any]]) -> None:
        for block in blocks:
            if block["type"] == "text":
                self._teller.text += f"{block['text']}\n"
            elif block["type"] == "tool_use":
                name, arguments = block["name"], block["input"]
                if name in TOOLS:
                    name, names = TOOLS[name]
                    arguments = {ours: arguments[k] for k, ours in names.items() if k in arguments}
                self._teller.call(ToolCall(block["id"], name, arguments))

    def _result(self, block: dict[str, Any]) -> None:
        text, failed = block.get("content", ""), block.get("is_error", False)
        if not isinstance(text, str):
            text = "\n".join(part.get("text", f"[{part['type']}]") for part in text)
        if failed:
            self._refusals[block["tool_use_id"]] = GUARD_SAID if GUARD_SAID in text else text[:500]
        self._teller.result(block["tool_use_id"], text, failed)

    def _usage_of(self, result: dict[str, Any]) -> Usage:
        """Its total cost covers the whole session, except a start that was killed outright."""
        cost = max(result.get("total_cost_usd", 0) - (self._job.spent.cost_usd or 0), 0)
        if (models := result.get("model_usage_since_last_result")) is not None:
            cost = sum(model["costUSD"] for model in models.values())
        return replace(_tokens(result.get("usage", {})), cost_usd=cost)


def _tokens(counts: dict[str, Any]) -> Usage:
    fresh, output, read, written = (
        counts.get(f"{name}_tokens") or 0
        for name in ("input", "output", "cache_read_input", "cache_creation_input")
    )
    return Usage(fresh + read + written, output, read, written)
