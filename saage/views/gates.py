"""What a run waits for, as a page or a chat app shows it."""

from __future__ import annotations

from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct

from saage.runs import paths
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.inbox import Answer, answer_to, question_id
from saage.runs.ledger import LedgerReader
from saage.runs.records import Effect, EffectRecord, Intent
from saage.runs.result import OpenGate, OpenMessage, OpenQuestion

Kind = Literal["gate", "question", "message"]  # the last is a chat's wait for the next one

_KINDS: dict[type, Kind] = {OpenGate: "gate", OpenQuestion: "question", OpenMessage: "message"}
_IF_REFUSED = "If you reject, the program is refused this, gets your note, and goes on."


class GateCard(Struct, frozen=True, omit_defaults=True):
    id: str  # of this asking, so that an old card cannot answer a newer one
    kind: Kind
    path: str
    step: str
    prompt: str
    asked_at: float
    if_rejected: str = ""  # what rejecting a gate will do, as a sentence
    has_changes: bool = False  # the run had changed files when it asked
    command: str = ""  # that answers a question in a terminal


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


def was_approved(folder: RunFolder, card_id: str) -> bool | None:
    """How that asking was answered, or None if it was not. The fold forgets earlier askings."""
    reader = LedgerReader(folder)
    asked = next((r for r in reader if isinstance(r, Intent) and question_id(r) == card_id), None)
    if asked is None:
        return None
    unread = folder.inbox.read(answer_to(asked))  # first, since it goes once it is on record
    end = next((r for r in reader if isinstance(r, EffectRecord) and r.path == asked.path), None)
    given = end.value if isinstance(end, Effect) else None if end else unread
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(given or b"", type=Answer).approved
    return None
