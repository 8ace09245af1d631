"""OpenAI's Responses protocol, used without server-side storage."""

from __future__ import annotations

from itertools import chain
from typing import Any

from saage.providers.base import Conversation
from saage.providers.errors import error_from
from saage.providers.wire import (
    EMPTY,
    Json,
    RawCall,
    RawReply,
    Stop,
    Wire,
    arguments_text,
    data_url,
    digest,
    identifier,
    non_empty,
    output_tokens,
    split_text,
    usage_from,
    without_none,
)
from saage.runs.messages import Message, Reply, ToolResult


class Responses(Wire):
    path = "/responses"

    def settings(self, conversation: Conversation, schema: Json | None) -> Json:
        spec = self.spec
        shape = {"type": "json_schema", "name": "answer", "strict": True, "schema": schema}
        # Strict is the default here, and would make every optional argument required.
        tools = [{"type": "function", **t._asdict(), "strict": False} for t in conversation.tools]
        return {
            "store": False,
            "prompt_cache_key": digest(conversation.system + conversation.messages[0].text),
            "max_output_tokens": spec.max_tokens,
            "reasoning": {"effort": self.effort} if self.effort else None,
            "text": {"format": shape} if schema else None,
            "tools": tools or None,
            "instructions": conversation.system or None,
        }

    def items(self, message: Message, native: Any) -> list[Json]:
        return _items(message, native)

    def messages(self, conversation: Conversation, items: list[list[Json]]) -> Json:
        return {"input": list(chain.from_iterable(items))}

    def text_in(self, event: Json) -> object:
        return event.get("type") == "response.output_text.delta" and event.get("delta")

    def reader(self) -> _Reader:
        return _Reader(self.spec.max_tokens)


def _items(message: Message, native: Any) -> list[Json]:
    if isinstance(message, Reply):
        said = [{"type": "message", "chars": len(message.text)}] if message.text.strip() else []
        usual: list[Any] = [*said, *[{"type": "function_call"}] * len(message.calls)]
        return _reply_items(message, native or usual)
    if isinstance(message, ToolResult):
        call_id, text = identifier(message.call_id), non_empty(message.text)
        images = [{"type": "input_image", "image_url": data_url(each)} for each in message.images]
        output = [{"type": "input_text", "text": text}, *images] if images else text
        return [{"type": "function_call_output", "call_id": call_id, "output": output}]
    return [{"role": "user", "content": non_empty(message.text)}]


def _reply_items(reply: Reply, parts: list[Json]) -> list[Json]:
    texts, calls = split_text(reply.text, parts), iter(reply.calls)
    items = []
    for part in parts:
        if "chars" in part:
            items.append(_assistant_message(next(texts), part))
        elif part["type"] != "function_call":
            items.append(part)
        elif call := next(calls, None):
            names = {"call_id": identifier(call.id), "name": identifier(call.name)}
            items.append({**part, **names, "arguments": arguments_text(call)})
    while items and items[-1]["type"] == "reasoning":  # refused without the item that followed it
        items.pop()
    return items or [_assistant_message(EMPTY, {})]


def _assistant_message(text: str, part: Json) -> Json:
    content = [{"type": "output_text", "text": text, "annotations": []}]
    message = {"type": "message", "role": "assistant", "status": "completed", "content": content}
    return message | _labels(part)


def _labels(item: Json) -> Json:
    return {key: item[key] for key in ("id", "phase") if item.get(key)}


class _Reader:
    def __init__(self, max_tokens: int | None) -> None:
        self._max_tokens = max_tokens
        self._items: list[Json] = []
        self._begun = 0
        self._response: Json | None = None

    def feed(self, event: Json) -> bool:
        kind = event.get("type")
        if kind == "response.output_item.added":
            self._begun += 1
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in ("response.completed", "response.incomplete"):
            self._response = {"status": kind.removeprefix("response."), **event["response"]}
        elif kind == "response.failed":
            raise error_from(event["response"].get("error") or "the response failed")
        elif kind == "error" or event.get("error"):
            raise error_from(event)
        return self._response is not None

    def whole(self, document: Json) -> None:
        self.feed(document)  # which may be an error
        status = document.get("status", "completed")
        if "output" in document and status in ("completed", "incomplete", "failed"):
            self.feed({"type": f"response.{status}", "response": document})

    def raw_reply(self) -> RawReply | None:
        if (response := self._response) is None:
            return None
        if response.get("error"):
            raise error_from(response["error"])
        items = max(self._items, response.get("output") or [], key=len)
        messages = [item for item in items if item["type"] == "message"]
        answer = [item for item in messages if item.get("phase") != "commentary"] or messages
        calls = [
            RawCall(item.get("call_id"), item.get("name"), item.get("arguments"))
            for item in items
            if item["type"] == "function_call"
        ]
        counts = response.get("usage") or {}
        cached = counts.get("input_tokens_details") or {}
        usage = usage_from(
            counts.get("input_tokens"),
            output_tokens(counts, "input_tokens", "output_tokens"),
            cached.get("cached_tokens"),
            cached.get("cache_write_tokens"),
        )
        stop = self._stop(response, items)
        if stop == "end" and self._max_tokens and usage.output_tokens >= self._max_tokens:
            stop = "truncated"  # llama.cpp calls such a reply completed
        return RawReply("".join(map(_text, answer)), calls, stop, usage, _parts(items, answer))

    def _stop(self, response: Json, items: list[Json]) -> Stop:
        reason = (response.get("incomplete_details") or {}).get("reason")
        content = [part for item in items for part in item.get("content") or ()]
        if reason == "content_filter" or any(part["type"] == "refusal" for part in content):
            return "refused"
        cut = len(items) < self._begun or any(item.get("status") == "incomplete" for item in items)
        return "truncated" if cut or response["status"] != "completed" else "end"


def _text(message: Json) -> str:
    return "".join(part.get("text") or part.get("refusal") or "" for part in message["content"])


def _parts(items: list[Json], answer: list[Json]) -> list[Json]:
    """The items without what the reply itself holds; nothing if it holds all that matters."""
    parts = []
    for item in items:
        if item in answer:
            parts.append({"type": "message", "chars": len(_text(item)), **_labels(item)})
        elif item["type"] == "function_call":
            parts.append({"type": "function_call", **_labels(item)})
        elif item["type"] != "reasoning" or item.get("encrypted_content") or item.get("content"):
            parts.append(without_none(item))
        else:
            return []  # a bare id points at storage, which is off; so do the ids after it
    needed = any("phase" in p or p["type"] not in ("message", "function_call") for p in parts)
    return parts if needed else []
