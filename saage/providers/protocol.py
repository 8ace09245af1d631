"""What the wire protocols share: a request body built from messages that are encoded once."""

from __future__ import annotations

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import msgspec

from saage.config import ProviderSpec
from saage.providers.base import Conversation
from saage.providers.catalog import name_of
from saage.providers.replies import Draft
from saage.providers.structured import closed
from saage.runs.messages import Message, Reply, ToolCall
from saage.values import plain

# Servers reject an empty message, and some reject two user messages in a row.
EMPTY = "(empty)"
# Other models obey a schema through a grammar, which leaves them no way to call a tool.
_SCHEMA_BESIDE_TOOLS = re.compile(r"(anthropic|openai|openrouter)/(.*[/.])?(claude|gpt-\d|o\d)")


class Reader(Protocol):
    """Gathers one stream. Its methods raise `Fault` for an error that the stream reports."""

    def feed(self, event: dict[str, Any]) -> bool:
        """True for the event that closes the stream."""
        ...

    def whole(self, document: dict[str, Any]) -> None:
        """A reply that came in one piece. It is finished unless it says otherwise."""
        ...

    def draft(self) -> Draft | None:
        """None if the stream has not said that it is complete."""
        ...


@dataclass
class Transcript:
    """One conversation as one model is sent it."""

    with_schema: bool = True
    native_from: int = 0  # replies before this index go without their reasoning
    head: bytes = b""
    pieces: list[bytes] = field(default_factory=list)  # one for each message
    call_ids: set[str] = field(default_factory=set)
    words: int = 0  # fewer than its tokens, with any tokenizer
    has_schema: bool = False
    has_native: bool = False


class Wire(ABC):
    """One wire protocol, set up for one model."""

    path: ClassVar[str]
    tail: ClassVar[bytes] = b"]}"
    requires_every_property: ClassVar[bool] = True

    def __init__(self, spec: ProviderSpec) -> None:
        self.spec = spec
        self.name = name_of(spec)

    @abstractmethod
    def settings(self, conversation: Conversation, schema: dict[str, Any] | None) -> dict[str, Any]:
        """The request's fields, apart from the messages. Those that are None are left out."""

    @abstractmethod
    def opening(self, conversation: Conversation) -> bytes:
        """The start of the field that holds the messages."""

    @abstractmethod
    def piece(self, message: Message, previous: Message | None, native: Any) -> bytes:
        """A message's JSON, with whatever joins it to the one before."""

    @abstractmethod
    def reader(self) -> Reader: ...

    def cache_after(self, piece: bytes) -> bytes:
        """`piece` with a cache breakpoint at its end, where caching has to be asked for."""
        return piece

    def body(self, conversation: Conversation, transcript: Transcript) -> bytes:
        if not transcript.head:
            transcript.head = self._head(conversation, transcript)
        self._catch_up(conversation.messages, transcript)
        pieces = [transcript.head, *transcript.pieces, self.tail]
        for index in _breakpoints(conversation.messages):
            pieces[index + 1] = self.cache_after(pieces[index + 1])
        return b"".join(pieces)

    def _head(self, conversation: Conversation, transcript: Transcript) -> bytes:
        schema = self._schema(conversation) if transcript.with_schema else None
        transcript.has_schema = schema is not None
        fields = {"model": self.spec.model, "stream": True, **self.settings(conversation, schema)}
        for key, value in self.spec.options.items():
            ours = fields.get(key)
            fields[key] = (
                ours | value if isinstance(ours, dict) and isinstance(value, dict) else value
            )
        return encode(present(fields))[:-1] + b"," + self.opening(conversation)

    def _schema(self, conversation: Conversation) -> dict[str, Any] | None:
        if conversation.tools and not _SCHEMA_BESIDE_TOOLS.match(self.name):
            return None
        return closed(conversation.schema or {}, self.requires_every_property)

    def _catch_up(self, messages: list[Message], transcript: Transcript) -> None:
        for index in range(len(transcript.pieces), len(messages)):
            message, native = messages[index], None
            if isinstance(message, Reply):
                transcript.call_ids.update(call.id for call in message.calls)
                if (
                    index >= transcript.native_from
                    and (message.native or {}).get("by") == self.name
                ):
                    native, transcript.has_native = message.native["parts"], True
            else:
                transcript.words += len(message.text.split())
            previous = messages[index - 1] if index else None
            transcript.pieces.append(self.piece(message, previous, native))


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


def present(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def filled(text: str) -> str:
    return text if text and not text.isspace() else EMPTY


def identifier(text: str) -> str:
    """A call id or tool name in the form that servers accept, whichever model made it up."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", text):
        return text
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', text)[:24]}_{digest(text)[:12]}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def arguments_text(call: ToolCall) -> str:
    """Always valid JSON: garbled arguments, sent back as they came, fail every later request."""
    return encode(call.arguments).decode()


def split_text(text: str, parts: list[dict[str, Any]]) -> Iterator[str]:
    """Cut a reply's text back into the parts that noted their length as `chars`."""
    lengths = [part["chars"] for part in parts if "chars" in part]
    start = 0
    for length in lengths[:-1]:
        yield text[start : start + length]
        start += length
    yield text[start:]  # masking a secret may have changed the length
