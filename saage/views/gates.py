"""What a run waits for, as a page or a chat app shows it."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from saage.runs.history import History
from saage.runs.inbox import question_id
from saage.runs.result import OpenGate, OpenQuestion


class GateCard(Struct, frozen=True, omit_defaults=True):
    id: str  # of this asking, so that an old card cannot answer a newer one
    kind: Literal["gate", "question", "message"]  # the last is a chat's wait for the next one
    path: str
    step: str
    prompt: str
    asked_at: float
    if_rejected: str = ""  # what rejecting a gate will do, as a sentence
    has_changes: bool = False  # the run had changed files when it asked
    command: str = ""  # that answers a question in a terminal


def gate_card(history: History, gate: OpenGate) -> GateCard:
    asked, is_question = history.intents[gate.path], isinstance(gate, OpenQuestion)
    return GateCard(
        id=question_id(asked),
        kind="question" if is_question else "gate",
        path=gate.path,
        step=asked.step,
        prompt=gate.prompt,
        asked_at=asked.at,
        command=getattr(gate, "command", ""),
    )
