"""Anthropic's Messages protocol."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import msgspec
from msgspec.structs import replace

from saage.config import ProviderSpec
from saage.providers.base import Conversation
from saage.providers.errors import error_from
from saage.providers.wire import (
    CACHE_MARK,
    EMPTY,
    Json,
    RawCall,
    RawReply,
    Stop,
    Wire,
    identifier,
    in_base64,
    non_empty,
    split_text,
    usage_from,
    without_none,
)
from saage.runs.messages import Image, Message, Reply, ToolResult

_STOPS: dict[str, Stop] = {
    "end_turn": "end",
    "stop_sequence": "end",
    "tool_use": "calls",
    "pause_turn": "pause",
    "refusal": "refused",
    "schema_enforcement_failed": "off_schema",
    "model_context_window_exceeded": "overflow",
}
_DELTA_FIELDS = ("text", "thinking", "signature", "partial_json")


def max_tokens_of(spec: ProviderSpec) -> int:
    """Thinking counts against it, and at high effort can use up the usual amount by itself."""
    usual = 64_000 if spec.effort in ("high", "xhigh", "max") else 32_000
    return spec.max_tokens or min(usual, spec.context_window // 4 if spec.context_window else usual)


class Messages(Wire):
    path = "/v1/messages"
    requires_every_property = False

    def settings(self, conversation: Conversation, schema: Json | None) -> Json:
        system = conversation.system
        shape = schema and {"type": "json_schema", "schema": schema}
        tools = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in conversation.tools
        ]
        return {
            "max_tokens": max_tokens_of(replace(self.spec, effort=self.effort)),
            "output_config": without_none({"effort": self.effort, "format": shape}) or None,
            "tools": tools or None,
            "system": [_text(system) | CACHE_MARK] if system.strip() else None,
        }

    def items(self, message: Message, native: Any) -> list[Json]:
        return _blocks(message, native)

    def messages(self, conversation: Conversation, items: list[list[Json]]) -> Json:
        messages: list[Json] = []
        for message, blocks in zip(conversation.messages, items, strict=True):
            role = "assistant" if isinstance(message, Reply) else "user"
            if messages and messages[-1]["role"] == role:  # a turn's results must share one message
                messages[-1]["content"].extend(blocks)
            else:
                messages.append({"role": role, "content": blocks.copy()})
        return {"messages": messages}

    def with_cache_mark(self, items: list[Json]) -> list[Json]:
        return [*items[:-1], items[-1] | CACHE_MARK]

    def text_in(self, event: Json) -> object:
        return event.get("type") == "content_block_delta" and event["delta"].get("text")

    def reader(self) -> _Reader:
        return _Reader()


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _image(image: Image) -> Json:
    source = {"type": "base64", "media_type": image.media_type, "data": in_base64(image)}
    return {"type": "image", "source": source}


def _blocks(message: Message, native: Any) -> list[Json]:
    if isinstance(message, Reply):
        return _reply_blocks(message, native or _usual_parts(message.text, len(message.calls)))
    if isinstance(message, ToolResult):
        text, images = non_empty(message.text), map(_image, message.images)
        result = {
            "type": "tool_result",
            "tool_use_id": identifier(message.call_id),
            "content": [_text(text), *images] if message.images else text,
            "is_error": message.is_error or None,
        }
        return [without_none(result)]
    return [_text(non_empty(message.text))]


def _usual_parts(text: str, calls: int) -> list[Json]:
    said = [{"type": "text", "chars": len(text)}] if text else []
    return [*said, *[{"type": "tool_use"}] * calls]


def _reply_blocks(reply: Reply, parts: list[Json]) -> list[Json]:
    texts, calls = split_text(reply.text, parts), iter(reply.calls)
    blocks = []
    for part in parts:
        if part["type"] == "text":
            if (text := next(texts)).strip():
                blocks.append(_text(text))
        elif part["type"] == "tool_use":
            if call := next(calls, None):
                names = {"id": identifier(call.id), "name": identifier(call.name)}
                blocks.append({**part, **names, "input": call.arguments})
        else:
            blocks.append(part)
    if not blocks or blocks[-1]["type"].endswith("thinking"):  # which may not end a message
        blocks.append(_text(EMPTY))
    return blocks


class _Reader:
    def __init__(self) -> None:
        self._blocks: dict[int, Json] = {}
        self._deltas: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._usage: Json = {}
        self._stop: str | None = None
        self._stop_details: Json = {}
        self._stopped = False

    def feed(self, event: Json) -> bool:
        kind = event.get("type")
        if kind == "content_block_delta":
            for name in _DELTA_FIELDS:
                if fragment := event["delta"].get(name):
                    self._deltas[event["index"], name].append(fragment)
        elif kind == "content_block_start":
            self._blocks[event["index"]] = event["content_block"]
        elif kind == "message_start":
            self._usage = event["message"].get("usage") or {}
        elif kind == "message_delta":
            self._usage |= without_none(event.get("usage") or {})
            self._stop = event["delta"].get("stop_reason") or self._stop
            self._stop_details = event["delta"].get("stop_details") or self._stop_details
        elif kind == "message_stop":
            self._stopped = True
        elif kind == "error" or event.get("error"):
            raise error_from(event)
        return self._stopped

    def whole(self, document: Json) -> None:
        self.feed(document)  # which may be an error
        if isinstance(content := document.get("content"), list):
            self._blocks, self._usage = dict(enumerate(content)), document.get("usage") or {}
            self._stop, self._stopped = document.get("stop_reason", "end_turn"), True
            self._stop_details = document.get("stop_details") or {}

    def raw_reply(self) -> RawReply | None:
        if not (self._stopped and self._stop):
            return None
        for (index, name), fragments in self._deltas.items():
            block = self._blocks[index]
            block[name] = (block.get(name) or "") + "".join(fragments)
        blocks = [block for block in self._blocks.values() if block.get("text") != ""]
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        calls = [
            RawCall(
                block.get("id"), block.get("name"), block.get("partial_json", block.get("input"))
            )
            for block in blocks
            if block["type"] == "tool_use"
        ]
        stop = _STOPS.get(self._stop, "truncated")
        parts = [_part(block) for block in blocks] if stop in ("end", "calls", "pause") else []
        if stop == "refused":  # the reason comes first, since only the start is shown
            why = (self._stop_details.get(key) for key in ("category", "explanation"))
            text = f"{': '.join(filter(None, why))}\n{text}".strip()
        fresh, read, written = (
            self._usage.get(f"{kind}input_tokens") or 0
            for kind in ("", "cache_read_", "cache_creation_")
        )
        usage = usage_from(fresh + read + written, self._usage.get("output_tokens"), read, written)
        native = None if parts == _usual_parts(text, len(calls)) else parts
        return RawReply(text, calls, stop, usage, native)


def _part(block: Json) -> Json:
    """A block without what the reply itself holds."""
    if block["type"] == "text":
        return {"type": "text", "chars": len(block["text"])}
    if block["type"] == "tool_use":
        return {"type": "tool_use"}
    if "partial_json" in block:  # a tool that the server runs itself
        block["input"] = msgspec.json.decode(block.pop("partial_json"))
    return block
