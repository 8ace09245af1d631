"""What the tool loop asks of a model: the `Provider` protocol."""

from __future__ import annotations

import asyncio
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from saage.runs.messages import Message, Reply


class ToolSchema(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]


class Waits:
    """How a call waits for its provider. In a run, the step records the wait."""

    is_patient = False  # outside a run, a person is waiting, so an outage is an error

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def off_the_clock(self) -> AbstractContextManager[None]:
        return nullcontext()

    def tell_of_outage(self, text: str) -> None:
        """Called off the clock."""


class Draft(Protocol):
    """Takes a reply's text while it is being written."""

    def begin(self) -> None:
        """At each attempt, since what came of an earlier one is void."""

    def add(self, piece: str) -> None: ...


@dataclass
class Conversation:
    """What a model is asked. `messages` only ever grows, so prefixes stay cacheable."""

    step: str  # the path of the step that is asking
    system: str
    messages: list[Message]
    tools: tuple[ToolSchema, ...] = ()
    schema: dict[str, Any] | None = None  # the JSON Schema of the final answer
    memo: dict[Any, Any] = field(default_factory=dict)  # a provider's notes on this conversation
    waits: Waits = field(default_factory=Waits)
    draft: Draft | None = None  # only in a chat


class ContextOverflow(Exception):
    """The conversation no longer fits the model's context window."""


class Provider(Protocol):
    async def complete(self, conversation: Conversation) -> Reply:
        """The model's next reply. Raises `ContextOverflow`, or `Halt` if it cannot be had."""
        ...
