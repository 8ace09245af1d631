"""A chat as its messages and replies, from its run's report."""

from __future__ import annotations

from itertools import islice
from typing import Literal

from msgspec import Struct

from saage.errors import UsageError
from saage.providers.wire import thought_in
from saage.runs import effect_kinds, paths
from saage.runs.chats import read_draft
from saage.runs.folder import RunFolder
from saage.runs.history import StepState
from saage.runs.ledger import LedgerReader
from saage.runs.messages import ToolCall, Usage
from saage.runs.narration import call_line
from saage.runs.records import Effect, Failure, RunOpened
from saage.views.report import Report
from saage.views.transcript import TranscriptEntry, pretty


class Call(Struct):
    title: str
    arguments: str
    result: str | None = None


class Part(Struct, omit_defaults=True):
    """`message` is the person's, sent meanwhile, and `draft` is a text that is not complete."""

    kind: Literal["text", "draft", "calls", "message", "note"]
    text: str = ""
    calls: list[Call] = []


class Exchange(Struct):
    number: int
    message: str
    step: str = ""  # the agent's, once it has begun
    is_over: bool = False
    parts: list[Part] = []
    failure: Failure | None = None
    usage: Usage = Usage()
    files: list[str] = []  # that it changed


class ChatView:
    """The messages and replies of the run's latest chat step."""

    def __init__(self, report: Report, folder: RunFolder) -> None:
        self._report, self._folder = report, folder
        states = reversed(report.history.steps.values())
        self._chat = next((state for state in states if state.started.type == "chat"), None)
        effects = (effect for _, effect in self._chat.effects.values()) if self._chat else ()
        self._messages = [each for each in effects if each.part.startswith(paths.MESSAGE)]
        if self._messages and not effect_kinds.MESSAGE.read(self._messages[-1]).text:
            self._messages.pop()  # its end

    @property
    def has_begun(self) -> bool:
        return self._chat is not None

    @property
    def count(self) -> int:
        return len(self._messages)

    @property
    def unread(self) -> list[str]:
        """What the person has sent, and the agent has yet to get."""
        return [said.text for said in self._report.history.said.undelivered()]

    def message(self, number: int) -> str:
        return effect_kinds.MESSAGE.read(self._messages[number - 1]).text

    def version(self, number: int) -> str:
        """A cache key for a finished exchange. Empty while it is in progress."""
        reply = self._reply(number)
        return f"said{reply.line}" if reply and reply.finished else ""

    def exchange(self, number: int) -> Exchange:
        exchange = Exchange(number, self.message(number))
        if (reply := self._reply(number)) is None:
            return exchange
        exchange.step, finished = reply.started.path, reply.finished
        detail = self._report.step(f"/{exchange.step}")
        exchange.parts, exchange.usage = _parts(detail.entries), detail.usage
        if finished is None:
            draft = read_draft(self._folder, self._report.history, exchange.step)
        else:
            exchange.is_over, exchange.failure = True, finished.failure
            exchange.files = finished.metrics.get("files", [])
            draft = pretty(finished.result or "") if finished.failure else ""
            draft = "" if any(part.text == draft for part in exchange.parts) else draft
        if draft := draft.removeprefix(thought_in(draft)):
            exchange.parts.append(Part("draft", draft))
        return exchange

    def _reply(self, number: int) -> StepState | None:
        chat = self._chat and self._report.tree.latest[self._chat.started.path]
        runs = chat.by_pass.get(number) if chat else None
        return runs[0].state if runs else None


def _parts(entries: list[TranscriptEntry]) -> list[Part]:
    parts: list[Part] = []
    calls: dict[str, Call] = {}
    for entry in (entry for entry in entries if not entry.depth):
        if entry.kind == "call":
            title = call_line(ToolCall("", entry.tool, entry.arguments or {}))
            calls[entry.part] = Call(title, entry.text)
            if not (parts and parts[-1].calls):
                parts.append(Part("calls"))
            parts[-1].calls.append(calls[entry.part])
        elif entry.kind == "result" and entry.part in calls:
            calls[entry.part].result = entry.text
        elif entry.kind in ("reply", "report") and entry.text.strip():
            parts.append(Part("text", entry.text))
        elif entry.kind == "message":
            parts.append(Part("message", entry.text))
        elif entry.kind == "summary":
            parts.append(Part("note", "It summarised the chat so far, to make room."))
    return parts


def first_message(folder: RunFolder) -> str:
    """From the ledger's first lines alone, for a list of many chats."""
    try:
        for record in islice(LedgerReader(folder), 30):
            if isinstance(record, RunOpened) and (prompt := record.knobs.get("prompt")):
                return str(prompt)
            if isinstance(record, Effect) and record.kind == effect_kinds.MESSAGE:
                return effect_kinds.MESSAGE.read(record).text
    except (UsageError, OSError):  # damaged, or pruned meanwhile
        pass
    return ""
