"""Turns what a stream said into a `Reply` that is safe to act on."""

from __future__ import annotations

import re
import secrets
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import msgspec

from saage.providers.base import Conversation
from saage.runs.messages import Reply, ToolCall, Usage

# `calls`: the server says that the model stopped in order to call a tool.
Stop = Literal["end", "calls", "pause", "truncated", "refused", "malformed"]

_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_CALL_MARKUP = re.compile(
    r"<(?:tool_call|function_call|toolcall)>\s*(?:[{\[<]|\w+\s*[<{(])|<function=\w|<invoke name="
    r"|\[TOOL_CALLS\]|<\|python_tag\|>|<.tool.calls?.(?:section.)?begin.>",
    re.IGNORECASE,
)
_CALL_JSON = re.compile(r'"name"\s*:\s*"([\w-]+)"\s*,\s*"(?:arguments|parameters|input)"\s*:')


class RawCall(NamedTuple):
    id: str | None
    name: str | None
    arguments: Any  # JSON text, though some servers send the object itself


class Draft(NamedTuple):
    """A finished stream, as one wire protocol reads it."""

    text: str
    calls: list[RawCall]
    stop: Stop
    usage: Usage
    native: Any = None


def counted(total: Any, output: Any, read: Any, written: Any, cost: float | None = None) -> Usage:
    """Usage from counts that a server may leave null. `total` includes the cached tokens."""
    read, written = int(read or 0), int(written or 0)
    return Usage(max(int(total or 0), read + written), int(output or 0), read, written, cost)


def finish(draft: Draft, conversation: Conversation, used_ids: Collection[str], by: str) -> Reply:
    """`by` names the provider and model, which alone are ever sent this reply's `native` part."""
    stop = draft.stop
    if stop == "calls":
        stop = "end" if draft.calls else "malformed"
    if stop == "end" and not draft.calls and _is_call_in_words(draft.text, conversation):
        stop = "malformed"
    if stop not in ("end", "pause"):
        # A call that was cut short can look whole with an argument missing.
        return Reply(draft.text, stop=stop, usage=draft.usage)
    native = {"by": by, "parts": draft.native} if draft.native else None
    return Reply(draft.text, tuple(_mended(draft.calls, used_ids)), stop, draft.usage, "", native)


def _mended(calls: Iterable[RawCall], used_ids: Collection[str]) -> Iterator[ToolCall]:
    ids: set[str] = set()
    for call in calls:
        call_id = str(call.id or "")
        while not call_id or call_id in ids or call_id in used_ids:
            call_id = secrets.token_hex(5)[:9]  # Mistral takes nine letters and digits, only
        ids.add(call_id)
        yield ToolCall(call_id, str(call.name or ""), *_arguments(call.arguments))


def _arguments(raw: Any) -> tuple[dict[str, Any], str | None]:
    text = raw if isinstance(raw, str) else msgspec.json.encode(raw).decode()
    try:
        return msgspec.json.decode(text.strip() or "{}", type=dict[str, Any] | None) or {}, None
    except (msgspec.DecodeError, RecursionError):
        return {}, text


def _is_call_in_words(text: str, conversation: Conversation) -> bool:
    if not conversation.tools:
        return False
    # Code that an answer quotes is no call, unless there is nothing else in it.
    words = _CODE.sub("", text).strip() or text
    if conversation.schema and is_json(text):
        return False
    names = {tool.name for tool in conversation.tools}
    return bool(_CALL_MARKUP.search(words) or names.intersection(_CALL_JSON.findall(words)))


def is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
