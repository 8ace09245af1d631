"""What a run waits for, as a page or a chat app shows it."""

from __future__ import annotations

from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct

from saage.runs import effect_kinds, paths
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.inbox import Answer, answer_to_id, question_id
from saage.runs.ledger import LedgerReader
from saage.runs.records import Effect, Intent
from saage.runs.result import OpenGate, OpenMessage, OpenQuestion

Kind = Literal["gate", "question", "message"]  # the last is a chat's wait for the next one

_KINDS: dict[type, Kind] = {OpenGate: "gate", OpenQuestion: "question", OpenMessage: "message"}
_ASKS_CHARS = 250
_IF_REFUSED = "If you reject, the program is denied this, gets your note, and continues."


class GateCard(Struct, frozen=True, omit_defaults=True):
    id: str  # new each time the gate asks, so an old card cannot answer a newer question
    kind: Kind
    path: str
    step: str
    prompt: str
    asked_at: float
    if_rejected: str = ""  # what rejecting a gate will do, as a sentence
    has_changes: bool = False  # the run had changed files when it asked
    command: str = ""  # that answers a question in a terminal

    @property
    def parts(self) -> tuple[str, str]:
        """Split a long prompt from its final question, so that the page can keep that visible."""
        lines = self.prompt.rstrip().split("\n")
        for start in range(max(len(lines) - 2, 3), len(lines)):
            if lines[start].endswith("?") and len(last := "\n".join(lines[start:])) <= _ASKS_CHARS:
                return "\n".join(lines[:start]), last
        return self.prompt, ""


def gate_card(history: History, gate: OpenGate) -> GateCard:
    asked = history.intents[gate.path]
    return GateCard(
        id=question_id(asked),
        kind=_KINDS[type(gate)],
        path=gate.path,
        step=asked.step,
        prompt=gate.prompt,
        asked_at=asked.at,
        if_rejected=_IF_REFUSED if paths.PERMISSION in asked.part else asked.if_rejected,
        has_changes=asked.has_changes,
        command=getattr(gate, "command", ""),
    )


def answers_given(folder: RunFolder) -> dict[str, Answer]:
    """By card id. Read from the ledger, since `History` drops the answers of redone steps."""
    asked, answers = {}, {}
    for record in LedgerReader(folder):
        match record:
            case Intent(kind=effect_kinds.QUESTION):
                asked[record.path] = question_id(record)
            case Effect(kind=effect_kinds.ANSWER) if record.path in asked:
                answers[asked.pop(record.path)] = effect_kinds.ANSWER.read(record)
    return answers


def was_approved(folder: RunFolder, card_id: str) -> bool | None:
    """None if it was not answered. An answer that is still in the inbox counts."""
    # Read the inbox first, since the engine removes an answer from it once it is in the ledger.
    unread = folder.inbox.read(answer_to_id(card_id))
    with suppress(msgspec.DecodeError):
        given = answers_given(folder).get(card_id)
        return (given or msgspec.json.decode(unread or b"", type=Answer)).approved
    return None
