"""The kinds of intent and effect: a union in which each tag has one type of value.

These are the kinds that are read outside the code that records them. The others are declared
beside their values.
"""

from __future__ import annotations

from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from saage.runs.inbox import Answer, Said
from saage.runs.messages import Prompt, Reply, UserMessage
from saage.runs.output import CommandOutput
from saage.runs.records import Effect, Intent

T = TypeVar("T")


class Kind(str, Generic[T]):
    """Equal to the `kind` of its records, so `case Effect(kind=effect_kinds.MODEL)` finds them."""

    tag: str
    value_type: type[T]  # a Struct, or a store value's

    def __new__(cls, tag: str, type_: type[T]) -> Kind[T]:
        kind = super().__new__(cls, tag)
        kind.tag, kind.value_type = tag, type_
        return kind

    def read(self, record: Intent | Effect) -> T:
        """For a Struct or text. A store value needs its run's codec."""
        return msgspec.json.decode(record.value, type=self.value_type)


class CommandLine(Struct, frozen=True):
    """The part of a command's launch that people see."""

    shown: str


class Speaker(Struct, frozen=True, omit_defaults=True):
    """The team member whose conversation is recorded next to this effect."""

    name: str
    note: str = ""  # the hand-off note


class Heard(Struct, frozen=True, omit_defaults=True):
    """The messages that an agent is given before a model call."""

    ids: tuple[str, ...]
    climbs: tuple[str, ...] = ()  # those that it proposes for, so later proposers get them too


class ChatMessage(Struct, frozen=True, omit_defaults=True):
    """What a person says next in a chat. With no text, the chat ends."""

    text: str
    ids: tuple[str, ...] = ()  # of the `said` messages; none if it was typed at a terminal
    is_prompt: bool = False  # it came from the step's `prompt`


class Order(Struct, frozen=True, omit_defaults=True):
    """A person's instruction to a loop; see loop_orders.py."""

    more: int = 0  # extra rounds; 0 means finish
    is_stopped: bool = False  # the run had no engine, so a climb's experiments were cut short


class SharedTexts(Struct, frozen=True, omit_defaults=True):
    digests: tuple[str, ...]
    new: dict[str, str] = {}  # by digest: those that are not in an earlier line


# Intents
COMMAND_LINE = Kind("command", CommandLine)
QUESTION = Kind("gate", str)  # a gate's, or with a `part` an agent's
PAUSE = Kind("pause", str)  # waiting for a provider; the value describes any outage
WAITS = (QUESTION, PAUSE)  # no work happens, and the step's clock is stopped

# Effects
COMMAND = Kind("command", CommandOutput)
ANSWER = Kind("gate", Answer)
SAID = Kind("said", Said)  # in the flow's own step
HEARD = Kind("heard", Heard)
MESSAGE = Kind("message", ChatMessage)
ORDER = Kind("order", Order)
PROMPT = Kind("opening", Prompt)
SHARED_TEXTS = Kind("texts", SharedTexts)  # a base prompt, or a sub-folder's instructions
MODEL = Kind("model", Reply)
SUMMARY = Kind("summary", Reply)
OVERFLOW = Kind("overflow", Reply)  # paid for, but dropped since it filled the context window
REPORT = Kind("report", Reply)  # of an agent that has run out of calls
FOLLOW_UP = Kind("follow_up", UserMessage)  # an agent is asked again
REMINDER = Kind("reminder", UserMessage)  # of how many calls the agent has left
USES = Kind("uses", str)  # the agent program that began a conversation
SPEAKER = Kind("speaker", Speaker)
TOOL = Kind("tool", str)
MAX_FAILURES = Kind("max_failures", int)  # what a template gave; its part is its tag
EXPERIMENT: Kind[dict[str, Any]] = Kind("experiment", dict)
HOLDOUT: Kind[dict[str, Any]] = Kind("holdout", dict)
PROTECTED: Kind[dict[str, Any]] = Kind("protect", dict)  # the files as they were

REPLIES = (MODEL, SUMMARY, REPORT, OVERFLOW)


def is_failed_call(record: Effect) -> bool:
    """Of a `TOOL` effect. A ledger of 0.1.0 has no `is_error`, so there the text decides."""
    if record.is_error is None:
        return TOOL.read(record).startswith("ERROR:")
    return record.is_error
