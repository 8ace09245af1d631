"""The interface that Slack and Feishu both implement."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from msgspec import Struct

MOST_CHARS = 5_000  # of a card's quote. Slack takes about 13,000 in a message, and Feishu 30 KB.
TIMEOUT_SECONDS = 20


class Card(Struct, frozen=True):
    """A message that saage posts. All its fields are plain text."""

    title: str = ""
    quote: str = ""  # text from a run or a model, shown as a quotation
    lines: tuple[str, ...] = ()
    link: str = ""
    user: str = ""  # the id of the person who answered it
    field: str = ""  # the label of a text box
    buttons: tuple[str, ...] = ()  # labels; the first is the main one


class Message(Struct, frozen=True, tag=True):
    """What a person wrote. An edit or a bot's message never becomes one."""

    id: str
    user: str
    channel: str
    thread: str  # the id of its thread's first message, which may be its own
    text: str  # unescaped, and without the app's own name
    at: float  # by the service's clock
    is_mention: bool


class Click(Struct, frozen=True, tag=True):
    id: str
    user: str
    channel: str
    key: str  # the card's
    button: str
    text: str  # in the card's box


Event = Message | Click


class Posted(NamedTuple):
    id: str
    at: float  # by the service's clock


class Refused(Exception):
    """The service refused, and retrying will not help. Any other error counts as an outage."""


class RateLimited(Exception):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class ChatApp(Protocol):
    """One app in one channel. Every method blocks."""

    rate: tuple[int, float]  # at most this many posts, and as many updates, in this many seconds

    def sign_in(self) -> None: ...

    def listen(self, receive: Callable[[Event], None]) -> None:
        """Runs until the connection is lost. Events are acknowledged after `receive` returns."""

    def post(self, key: str, card: Card, thread: str, tried_at: float | None) -> Posted:
        """If an earlier attempt at `tried_at` succeeded after all, returns that message."""

    def update(self, key: str, card: Card, message: str) -> None: ...
