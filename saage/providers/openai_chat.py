"""Chat Completions, as OpenRouter, NVIDIA and local servers speak it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from saage.config import ProviderSpec
from saage.providers.base import Conversation
from saage.providers.errors import CallError, error_from
from saage.providers.wire import (
    CACHE_MARK,
    DONE,
    EMPTY,
    Json,
    RawCall,
    RawReply,
    Stop,
    Wire,
    arguments_text,
    data_url,
    encode,
    identifier,
    is_json,
    non_empty,
    output_tokens,
    thought_in,
    usage_from,
    without_none,
)
from saage.runs.messages import Image, Message, Reply, ToolResult, Usage

_STOPS: dict[str, Stop] = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence"), "end"),
    **dict.fromkeys(("tool_calls", "function_call", "tool_use"), "calls"),
    **dict.fromkeys(("content_filter", "refusal", "safety"), "refused"),
    **dict.fromkeys(("malformed_function_call", "function_call_filter"), "malformed"),
    **dict.fromkeys(("model_context_window_exceeded", "model_length"), "overflow"),
}
_BROKEN = ("error", "abort", "insufficient_system_resource")
_STREAMED = ("content", "refusal", "reasoning_content", "reasoning")
_IMAGES = "images"  # the role of an entry that `messages` has yet to place
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class Chat(Wire):
    path = "/chat/completions"

    def __init__(self, spec: ProviderSpec) -> None:
        super().__init__(spec)
        model = str(spec.model).lower()
        self._routed = spec.type == "openrouter"
        self._asks_for_cache = self._routed and "claude" in model
        self._no_user_after_tool = "stral" in model  # Mistral, Devstral, Codestral...
        if "gemini" in model and not self._routed:
            self.needs |= {"signatures"}

    def settings(self, conversation: Conversation, schema: Json | None) -> Json:
        effort = self.effort
        shape = {"name": "answer", "strict": True, "schema": schema}
        tools = [{"type": "function", "function": tool._asdict()} for tool in conversation.tools]
        return {
            "stream_options": {"include_usage": True},
            "max_tokens": self.spec.max_tokens,
            "reasoning": {"effort": effort} if effort and self._routed else None,
            "reasoning_effort": None if self._routed else effort,
            "response_format": {"type": "json_schema", "json_schema": shape} if schema else None,
            "tools": tools or None,
        }

    def items(self, message: Message, native: Any) -> list[Json]:
        if isinstance(message, Reply):
            entries = [self._completed(_assistant(message, native or {}))]
        elif isinstance(message, ToolResult):
            content = self._content(message.text)
            entries = [{"role": "tool", "tool_call_id": message.call_id, "content": content}]
            if message.images:  # which a tool's message cannot hold
                title = {"type": "text", "text": f"From the tool call {message.call_id}:"}
                entries.append({"role": _IMAGES, "content": [title, *map(_image, message.images)]})
        else:
            entries = [{"role": "user", "content": self._content(message.text)}]
        return entries

    def _completed(self, entry: Json) -> Json:
        """With placeholders for the reasoning that a server demands and that was not kept."""
        if "signatures" in self.needs and "tool_calls" in entry:
            entry["tool_calls"][0].setdefault("extra_content", _UNSIGNED)
        if "reasoning_content" in self.needs:
            entry["reasoning_content"] = entry.get("reasoning_content") or EMPTY
        return entry

    def messages(self, conversation: Conversation, items: list[list[Json]]) -> Json:
        if conversation.system.strip():
            system = {"role": "system", "content": self._content(conversation.system)}
            items = [self.with_cache_mark([system]), *items]
        messages: list[Json] = []
        images: list[Json] = []  # they wait, since nothing may come between a turn's results
        for entry in chain.from_iterable(items):
            if entry["role"] == _IMAGES:
                images += entry["content"]
                continue
            if images and entry["role"] != "tool":
                if entry["role"] == "user":  # some servers refuse two in a row
                    entry = entry | {"content": images + _parts(entry["content"])}
                else:
                    self._add(messages, {"role": "user", "content": images})
                images = []
            self._add(messages, entry)
        if images:
            self._add(messages, {"role": "user", "content": images})
        return {"messages": messages}

    def _add(self, messages: list[Json], entry: Json) -> None:
        follows_tool = entry["role"] == "user" and messages and messages[-1]["role"] == "tool"
        if follows_tool and self._no_user_after_tool:
            messages.append({"role": "assistant", "content": EMPTY})
        messages.append(entry)

    def with_cache_mark(self, items: list[Json]) -> list[Json]:
        if not self._asks_for_cache:
            return items
        *parts, last = items[-1]["content"]
        return [*items[:-1], items[-1] | {"content": [*parts, last | CACHE_MARK]}]

    def text_in(self, event: Json) -> object:
        choices = event.get("choices")
        return choices and (choices[0].get("delta") or {}).get("content")

    def reader(self) -> _Reader:
        return _Reader(self._routed, self.spec.max_tokens)

    def _content(self, text: str) -> Any:
        """A cache breakpoint can be set only on a part, and not every server takes parts."""
        return (
            [{"type": "text", "text": non_empty(text)}] if self._asks_for_cache else non_empty(text)
        )


def _image(image: Image) -> Json:
    return {"type": "image_url", "image_url": {"url": data_url(image)}}


def _parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _assistant(reply: Reply, native: Json) -> Json:
    extras = native.get("extra_content", {})
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": identifier(call.name), "arguments": arguments_text(call)},
            **without_none({"extra_content": extras.get(str(index))}),
        }
        for index, call in enumerate(reply.calls)
    ]
    text = native.get("thought", "") + reply.text
    entry = {"role": "assistant", "content": text if calls else non_empty(text)}
    return without_none({**entry, **native.get("reasoning", {}), "tool_calls": calls or None})


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra: Any = None

    def is_followed_by_another(self, call_id: str, name: str, fragment: str) -> bool:
        """Some servers give every call the same index, and some repeat id and name throughout."""
        if call_id and self.id and call_id != self.id:
            return bool(name)
        if name and self.name and name != self.name:
            return True
        return bool(name) and fragment.lstrip().startswith("{") and _is_whole(self.arguments)


def _is_whole(fragments: list[str]) -> bool:
    return bool(fragments) and fragments[-1].rstrip().endswith("}") and is_json("".join(fragments))


class _Reader:
    def __init__(self, states_cost: bool, max_tokens: int | None) -> None:
        self._states_cost, self._max_tokens = states_cost, max_tokens
        self._has_reasoned = self._is_from_ollama = False
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._details: list[list[Json]] = []
        self._calls: list[_Call] = []
        self._open: dict[Any, _Call] = {}
        self._usage: Json = {}
        self._finish = ""

    def feed(self, event: Json) -> bool:
        if event.get("error") or event.get("object") == "error":
            raise error_from(event)
        if event is DONE and not self._finish:
            self._finish = self._implied_finish()
        self._usage = event.get("usage") or self._usage
        self._is_from_ollama |= event.get("system_fingerprint") == "fp_ollama"
        for choice in event.get("choices") or ():
            if choice.get("error"):
                raise error_from(choice)
            if not choice.get("index"):
                self._add(choice.get("delta") or choice.get("message") or {})
                # Gemini adds a detail, as in `function_call_filter: MALFORMED_FUNCTION_CALL`.
                self._end(str(choice.get("finish_reason") or "").lower().partition(":")[0])
        return False  # the counts can still follow; only [DONE] closes this stream

    def whole(self, document: Json) -> None:
        for choice in document.get("choices") or ():
            if choice.get("message"):
                choice.setdefault("finish_reason", "stop")
        self.feed(document)

    def _implied_finish(self) -> str:
        """A proxy closes a broken stream too, so only the counts show that it came to its end."""
        written = self._usage.get("completion_tokens") or 0
        if self._max_tokens and written >= self._max_tokens:
            return "length"
        has_content = self._calls or any(map(any, self._texts.values()))
        is_whole = all(_is_whole(call.arguments) for call in self._calls)
        return "stop" if written and has_content and is_whole else ""

    def _end(self, reason: str) -> None:
        if reason in _BROKEN:
            raise CallError("outage", f"the reply ended with finish reason '{reason}'")
        if reason and (not self._finish or _STOPS.get(self._finish) in ("end", "calls")):
            self._finish = reason

    def _add(self, delta: Json) -> None:
        if isinstance(content := delta.get("content"), list):
            delta = delta | {"content": "".join(map(self._text_of, content))}
        for name in _STREAMED:
            if (fragment := delta.get(name)) is not None:
                self._texts[name].append(fragment)
        for detail in delta.get("reasoning_details") or ():
            if self._details and _continues(self._details[-1][0], detail):
                self._details[-1].append(detail)
            else:
                self._details.append([detail])
        for part in delta.get("tool_calls") or ():
            self._add_to_call(part)

    def _text_of(self, part: Json | str) -> str:
        if isinstance(part, str):
            return part
        kind = part.get("type", "text")
        self._has_reasoned |= kind in ("thinking", "reasoning")
        if kind == "refusal":
            self._texts["refusal"].append(part["refusal"])
        return part.get("text") or "" if kind in ("text", "output_text") else ""

    def _add_to_call(self, part: Json) -> None:
        function = part.get("function") or {}
        call_id, name = part.get("id") or "", function.get("name") or ""
        fragment = function.get("arguments") or ""
        if not isinstance(fragment, str):
            fragment = encode(fragment).decode()
        index = part.get("index")
        call = self._open.get((index, call_id)) or self._open.get(index)
        if call is None or call.is_followed_by_another(call_id, name, fragment):
            self._calls.append(call := _Call(call_id, name))
        self._open[index] = call
        if call_id:
            self._open[index, call_id] = call
        call.id, call.name = call.id or call_id, call.name or name
        call.extra = part.get("extra_content") or call.extra
        if fragment:
            call.arguments.append(fragment)

    def raw_reply(self) -> RawReply | None:
        if not self._finish:
            return None
        texts: Json = {name: "".join(fragments) for name, fragments in self._texts.items()}
        text, refusal = texts.pop("content", ""), texts.pop("refusal", "")
        thought = thought_in(text)
        if self._details:
            texts = {"reasoning_details": [_merged(each) for each in self._details]}
        extras = {str(index): call.extra for index, call in enumerate(self._calls) if call.extra}
        native = {"reasoning": texts, "thought": thought, "extra_content": extras}
        return RawReply(
            text[len(thought) :] or refusal,
            [RawCall(call.id, call.name, "".join(call.arguments)) for call in self._calls],
            "refused" if refusal else _STOPS.get(self._finish, "truncated"),
            self._counted(),
            {key: value for key, value in native.items() if value},
            self._has_reasoned,
            self._is_from_ollama,
        )

    def _counted(self) -> Usage:
        usage, cost = self._usage, None
        cached = usage.get("prompt_tokens_details") or {}
        if self._states_cost and usage.get("cost") is not None:
            # With the user's own upstream key, `cost` is only OpenRouter's fee.
            upstream = (usage.get("cost_details") or {}).get("upstream_inference_cost") or 0
            cost = float(usage["cost"] + (upstream if usage.get("is_byok") else 0))
        read = cached.get("cached_tokens") or usage.get("prompt_cache_hit_tokens")
        total = usage.get("prompt_tokens")
        output = output_tokens(usage, "prompt_tokens", "completion_tokens")
        return usage_from(total, output, read, cached.get("cache_write_tokens"), cost)


def _continues(first: Json, fragment: Json) -> bool:
    same = all(first.get(key) == fragment.get(key) for key in ("type", "index"))
    return same and "data" not in fragment  # an encrypted item always comes whole


def _merged(fragments: list[Json]) -> Json:
    detail: Json = {}
    for fragment in fragments:
        detail |= {key: value for key, value in fragment.items() if value or key not in detail}
    for key in ("text", "summary"):
        if key in detail:
            detail[key] = "".join(fragment.get(key) or "" for fragment in fragments)
    return detail
