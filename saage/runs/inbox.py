"""A run's inbox. Only a run's engine writes its ledger; everyone else leaves it a message here."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from saage.files import write_whole
from saage.runs.records import Intent


class Answer(Struct, frozen=True):
    approved: bool
    note: str = ""


class Subject(NamedTuple):
    """What a message is about. The inbox holds one message on a subject, so resending is safe."""

    name: str


CANCEL = Subject("cancel")


def answer_to(question: Intent) -> Subject:
    """Differs each time that a gate asks, so that an old answer cannot approve a new question."""
    return Subject(f"{question.path} {question.clock}")


def notified_of(question: Intent) -> Subject:
    """Tells a later engine that the notification for this question has been sent."""
    return Subject(f"told {answer_to(question).name}")


class Inbox:
    """A message stays until it is removed, so a crash between reading and acting loses none."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def send(self, subject: Subject, body: bytes = b"") -> None:
        self.path.mkdir(mode=0o700, exist_ok=True)
        write_whole(self._file(subject), body)

    def read(self, subject: Subject) -> bytes | None:
        try:
            return self._file(subject).read_bytes()
        except FileNotFoundError:
            return None

    def __contains__(self, subject: Subject) -> bool:
        return self._file(subject).exists()

    def remove(self, subject: Subject) -> None:
        self._file(subject).unlink(missing_ok=True)

    def _file(self, subject: Subject) -> Path:
        return self.path / hashlib.sha256(subject.name.encode()).hexdigest()[:32]
