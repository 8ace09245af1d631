"""What the wire protocols share: building a request, and turning a stream into a `Reply`."""

from __future__ import annotations

import base64
import hashlib
import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import msgspec

from saage.config import ProviderSpec
from saage.providers.base import Conversation, Draft
from saage.providers.catalog import name_of
from saage.providers.strict_schema import closed
from saage.providers.tool_schemas import adapted
from saage.runs.messages import Image, Message, Reply, ToolCall, ToolResult, Usage
from saage.values import plain

Json = dict[str, Any]

CACHE_MARK = {"cache_control": {"type": "ephemeral"}}
DONE: Json = {"type": "[DONE]"}  # what a reader is fed for the line that closes a stream
# Servers reject an empty message, and some reject two user messages in a row.
EMPTY = "(empty)"
_UNSEEN = "\n[The image was left out: your server does not take it, or not this many images.]"
# Other models obey a schema through a grammar, which leaves them no way to call a tool.
_SCHEMA_BESIDE_TOOLS = re.compile(
    r"(anthropic|openai|openrouter|bedrock|vertex|foundry|azure)/(.*[/.])?(claude|gpt-\d|o\d)"
)
# `calls`: the server says that the model stopped in order to call a tool.
Stop = Literal[
    "end", "calls", "pause", "truncated", "refused", "malformed", "overflow", "off_schema"
]
# What a server turns out to need in every request, and the complaint that shows it.
Need = Literal["signatures", "reasoning_content", "no_effort"]
_COMPLAINTS: dict[Need, str] = {
    "signatures": r"missing a `?thought_signature",
    "reasoning_content": r"reasoning_content`? (.{0,30}must be|is missing)|Missing `?reasoning_con",
    "no_effort": r"(Unsupported parameter|Unrecognized request argument).{0,25}effort"
    r"|does not support (the effort parameter|parameter reasoning_?[eE]ffort)",
}

_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_THOUGHT = re.compile(r"\s*<think>.*?(</think>\s*|\Z)", re.DOTALL)
_NO_THINK_TAGS = re.compile(r"claude|gpt-\d")
# The tag in quotes, or as a word in a sentence.
_TAG_MENTIONED = re.compile(r"""(["'])</think>\1|(?<=[\w,] )</think>(?=[.,;:)?]| [a-z(]|\s*\Z)""")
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


class RawReply(NamedTuple):
    """A finished stream, as one wire protocol reads it."""

    text: str
    calls: list[RawCall]
    stop: Stop
    usage: Usage
    native: Any = None
    has_reasoned: bool = False  # in a form that cannot be sent back
    is_from_ollama: bool = False
    was_streamed: bool = True


class Reader(Protocol):
    """Gathers one stream. Its methods raise `CallError` for an error that the stream reports."""

    def feed(self, event: Json) -> bool:
        """True for the event that closes the stream."""
        ...

    def whole(self, document: Json) -> None:
        """A reply that came in one piece. It is finished unless it says otherwise."""
        ...

    def raw_reply(self) -> RawReply | None:
        """None if the stream has not said that it is complete."""
        ...


class DraftingReader:
    """Also passes the text on as it comes."""

    def __init__(self, wire: Wire, draft: Draft) -> None:
        self._reader, self._wire, self._draft = wire.reader(), wire, draft
        self.whole, self.raw_reply = self._reader.whole, self._reader.raw_reply
        draft.begin()

    def feed(self, event: Json) -> bool:
        is_closed = self._reader.feed(event)
        if isinstance(piece := self._wire.text_in(event), str):
            self._draft.add(piece)
        return is_closed


@dataclass
class RequestState:
    """One conversation in one model's wire format, kept so that each message is converted once."""

    with_schema: bool = True
    native_from: int = 0  # replies before this index go without their reasoning
    images_from: int = 0  # results before this index go without their images
    without_tools: frozenset[str] = frozenset()
    settings: Json = field(default_factory=dict)
    items: list[list[Json]] = field(default_factory=list)  # for each message
    call_ids: set[str] = field(default_factory=set)
    words: int = 0  # fewer than its tokens, with any tokenizer
    has_schema: bool = False
    has_native: bool = False
    prefix: str = ""  # a digest of the tools and the system prompt, with which reasoning is signed
    tools: list[str] = field(default_factory=list)
    needs: frozenset[Need] = frozenset()  # those that were known when it was begun
    with_images: list[int] = field(default_factory=list)  # indexes of messages
    # Of the last reply, for `saage doctor --live`.
    was_streamed: bool = True
    was_counted: bool = True

    def anew(self, **changes: Any) -> RequestState:
        """With nothing converted yet."""
        choices = (self.with_schema, self.native_from, self.images_from, self.without_tools)
        return replace(RequestState(*choices), **changes)


class Wire(ABC):
    """One wire protocol, set up for one model."""

    path: ClassVar[str]
    requires_every_property: ClassVar[bool] = True

    def __init__(self, spec: ProviderSpec) -> None:
        self.spec = spec
        self.name = name_of(spec)
        self.needs: frozenset[Need] = frozenset()

    @property
    def effort(self) -> str | None:
        return None if "no_effort" in self.needs else self.spec.effort

    def learn(self, complaint: str, sent: RequestState) -> Need | None:
        """The need that the server complains of, if the request was made without knowing it."""
        for need, words in _COMPLAINTS.items():
            if need not in sent.needs and re.search(words, complaint):
                self.needs |= {need}
                return need
        return None

    @abstractmethod
    def settings(self, conversation: Conversation, schema: Json | None) -> Json:
        """The request's fields, apart from the messages. Those that are None are left out."""

    @abstractmethod
    def items(self, message: Message, native: Any) -> list[Json]:
        """The blocks or entries that one message becomes."""

    @abstractmethod
    def messages(self, conversation: Conversation, items: list[list[Json]]) -> Json:
        """The request's field that holds the messages, from the items of each."""

    @abstractmethod
    def reader(self) -> Reader: ...

    @abstractmethod
    def text_in(self, event: Json) -> object:
        """The piece of the reply's text that an event of its stream adds, if any."""

    def with_cache_mark(self, items: list[Json]) -> list[Json]:
        """A copy with a cache breakpoint at its end, where caching has to be asked for."""
        return items

    def body(self, conversation: Conversation, state: RequestState) -> Json:
        if not state.settings:
            state.settings = self._settings_with_options(conversation, state)
        self._convert_new(conversation.messages, state)
        items = state.items.copy()  # the marks move on with each request
        for index in _breakpoints(conversation.messages):
            items[index] = self.with_cache_mark(items[index])
        return state.settings | self.messages(conversation, items)

    def _settings_with_options(self, conversation: Conversation, state: RequestState) -> Json:
        schema = self._schema(conversation) if state.with_schema else None
        state.has_schema = schema is not None
        tools = tuple(tool for tool in conversation.tools if tool.name not in state.without_tools)
        conversation, state.tools = replace(conversation, tools=tools), [t.name for t in tools]
        state.prefix = digest(repr((tools, conversation.system)))[:8]
        state.needs, state.words = self.needs, len(conversation.system.split())
        model = str(self.spec.model)
        tools = tuple(tool._replace(parameters=adapted(tool.parameters, model)) for tool in tools)
        conversation = replace(conversation, tools=tools)
        fields = {"model": self.spec.model, "stream": True, **self.settings(conversation, schema)}
        for key, value in self.spec.options.items():
            if isinstance(ours := fields.get(key), dict) and isinstance(value, dict):
                value = ours | value
            fields[key] = value
        return without_none(fields)

    def _schema(self, conversation: Conversation) -> Json | None:
        if conversation.tools and not _SCHEMA_BESIDE_TOOLS.match(self.name):
            return None
        return closed(conversation.schema or {}, self.requires_every_property)

    def _convert_new(self, messages: list[Message], state: RequestState) -> None:
        for index in range(len(state.items), len(messages)):
            message, native = messages[index], None
            if isinstance(message, Reply):
                state.call_ids.update(call.id for call in message.calls)
                if index >= state.native_from and self._wrote(message, state.prefix):
                    native, state.has_native = message.native["parts"], True
                state.words += sum(len(arguments_text(call).split()) for call in message.calls)
            state.words += len(message.text.split())
            if isinstance(message, ToolResult) and message.images:
                if self.spec.vision is False or index < state.images_from:
                    message = ToolResult(message.call_id, message.text + _UNSEEN, message.is_error)
                else:
                    state.with_images.append(index)
            state.items.append(self.items(message, native))

    def _wrote(self, reply: Reply, prefix: str) -> bool:
        """Whether this model wrote its `native` part, after the same tools and system prompt."""
        native = reply.native if isinstance(reply.native, dict) else {}  # a plug-in's may not be
        return native.get("by") == self.name and native.get("after", prefix) == prefix


def _breakpoints(messages: list[Message]) -> Iterator[int]:
    """Where this request ends, and where the last one did.

    The cache is searched only 20 blocks back from a breakpoint, which one busy turn can exceed.
    """
    found = 0
    for index in range(len(messages) - 1, -1, -1):
        ends_request = index + 1 == len(messages) or isinstance(messages[index + 1], Reply)
        if ends_request and not isinstance(messages[index], Reply):
            yield index
            if (found := found + 1) == 2:
                return


def encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=plain)
    except UnicodeEncodeError:  # a file name that is not UTF-8 holds lone surrogates
        return json.dumps(plain(value), ensure_ascii=False).encode(errors="replace")


def without_none(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def non_empty(text: str) -> str:
    return text if text and not text.isspace() else EMPTY


def identifier(text: str) -> str:
    """A call id or tool name in the form that servers accept, whichever model made it up."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", text):
        return text
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', text)[:24]}_{digest(text)[:12]}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def in_base64(image: Image) -> str:
    return base64.b64encode(image.data).decode()


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{in_base64(image)}"


def arguments_text(call: ToolCall) -> str:
    """Always valid JSON: garbled arguments, sent back as they came, fail every later request."""
    return encode(call.arguments).decode()


def split_text(text: str, parts: list[Json]) -> Iterator[str]:
    """Cut a reply's text back into the parts that noted their length as `chars`."""
    lengths = [part["chars"] for part in parts if "chars" in part]
    start = 0
    for length in lengths[:-1]:
        yield text[start : start + length]
        start += length
    yield text[start:]  # masking a secret may have changed the length


def usage_from(
    total: Any, output: Any, read: Any, written: Any, cost: float | None = None
) -> Usage:
    """Usage from counts that a server may leave null. `total` includes the cached tokens."""
    read, written = int(read or 0), int(written or 0)
    return Usage(max(int(total or 0), read + written), int(output or 0), read, written, cost)


def output_tokens(counts: Json, input_name: str, output_name: str) -> int:
    """With the reasoning, which some servers count only in the total, or in the details."""
    read, written = (int(counts.get(name) or 0) for name in (input_name, output_name))
    details = counts.get(f"{output_name}_details") or {}
    reasoning = int(details.get("reasoning_tokens") or counts.get("reasoning_tokens") or 0)
    rest = int(counts.get("total_tokens") or 0) - read if read else 0
    return max(rest, written + reasoning if reasoning > written else written)


def thought_in(text: str) -> str:
    """The reasoning that a text begins with. Its opening tag may have been in the prompt."""
    if opened := _THOUGHT.match(text):
        return opened[0]
    if "</think>" not in text or is_json(text):
        return ""
    plain_text = _TAG_MENTIONED.sub(_blanked, text)
    if text.count("```") % 2 == 0:  # a draft can leave a fence open
        plain_text = _CODE.sub(_blanked, plain_text)
    before, tag, _ = plain_text.partition("</think>")
    if not tag or "<think>" in before:
        return ""
    return text.removesuffix(text[len(before + tag) :].lstrip())


def _blanked(found: re.Match[str]) -> str:
    return "_" * len(found[0])


def finish(raw: RawReply, conversation: Conversation, sent: RequestState, by: str) -> Reply:
    """`by` names the provider and model, which alone are ever sent this reply's `native` part."""
    stop, has_reasoned = raw.stop, raw.has_reasoned or bool(raw.native)
    if not (has_reasoned or _NO_THINK_TAGS.search(by)) and (thought := thought_in(raw.text)):
        raw, has_reasoned = raw._replace(text=raw.text.removeprefix(thought)), True
    if stop == "off_schema" and not conversation.schema:
        stop = "malformed"
    if stop == "calls":
        stop = "end" if raw.calls else "malformed"
    if stop == "end" and not raw.calls and _is_call_as_text(raw.text, conversation):
        stop = "malformed"
    if stop not in ("end", "pause"):
        # A call that was cut short can look whole with an argument missing.
        return Reply(raw.text, stop=stop, usage=raw.usage)
    native = {"by": by, "after": sent.prefix, "parts": raw.native} if raw.native else None
    if has_reasoned and stop == "end" and not (raw.calls or raw.text.strip()):
        return Reply(stop="empty", usage=raw.usage, native=native)
    return Reply(
        raw.text, tuple(_tool_calls(raw.calls, sent.call_ids)), stop, raw.usage, "", native
    )


def _tool_calls(calls: Iterable[RawCall], used_ids: Collection[str]) -> Iterator[ToolCall]:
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


def _is_call_as_text(text: str, conversation: Conversation) -> bool:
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
