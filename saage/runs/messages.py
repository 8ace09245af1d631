"""A conversation with a model, in the provider-neutral form that the ledger stores."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct, field


class Usage(Struct, frozen=True, omit_defaults=True):
    """Token counts. `input_tokens` is the whole input: cache reads and writes are parts of it."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost_usd: float | None = 0.0  # None: the price is unknown

    def __add__(self, other: Usage) -> Usage:
        mine, theirs = self.cost_usd, other.cost_usd
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            None if mine is None or theirs is None else mine + theirs,
        )

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


class ToolCall(Struct, frozen=True, omit_defaults=True):
    id: str
    name: str
    arguments: dict[str, Any] = {}
    malformed: str | None = None  # the arguments as they came, if they were not a JSON object


class Prompt(Struct, frozen=True, omit_defaults=True):
    """What a conversation starts from."""

    system: str
    text: str = field(name="task")
    continues: str = ""  # the path of the step whose conversation it continues
    message: str = ""  # if it continues one: what is sent instead of `system` and `text`
    worktree: str = ""  # its workspace, if that is in a worktree


class UserMessage(Struct, frozen=True, tag="user", tag_field="role"):
    text: str


class Reply(Struct, frozen=True, omit_defaults=True, tag="assistant", tag_field="role"):
    """One whole answer from a model."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    # `pause`: send the conversation again. `malformed`: it tried to call a tool and garbled it.
    # `empty`: it has nothing but reasoning. `overflow`: the context window filled up meanwhile.
    # `off_schema`: the service found that it does not fit the schema.
    stop: Literal[
        "end", "pause", "truncated", "refused", "malformed", "empty", "overflow", "off_schema"
    ] = "end"
    usage: Usage = Usage()
    model: str = ""
    native: Any = None  # provider-specific data to send back, such as reasoning
    refused_tokens: int = 0  # the part of `usage` that went on other models, which refused

    @property
    def context_tokens(self) -> int:
        return self.usage.tokens - self.refused_tokens


class Image(Struct, frozen=True):
    media_type: str  # image/png or image/jpeg
    data: bytes
    pixels: int

    @property
    def tokens(self) -> int:
        """About what services charge for it."""
        return 100 + self.pixels // 750


class ToolResult(Struct, frozen=True, omit_defaults=True, tag="tool", tag_field="role"):
    call_id: str
    text: str
    is_error: bool = False
    images: tuple[Image, ...] = ()  # `text` describes them too


Message = UserMessage | Reply | ToolResult
