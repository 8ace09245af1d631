"""A run's inbox. Only a run's engine writes its ledger; everyone else leaves it a message here."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock
import msgspec
from msgspec import Struct

from saage.files import write_whole
from saage.runs.records import Intent


class Answer(Struct, frozen=True):
    approved: bool
    note: str = ""


class Said(Struct, frozen=True, omit_defaults=True):
    """A person's message to the run's agents."""

    id: str
    text: str
    to: str = ""  # a step's id or path
    at_work: tuple[str, ...] = ()  # the agents and climbs running then; the engine fills it in


class Finish(Struct, frozen=True):
    """A person's request that these loops end as if they had reached their limits."""

    loops: tuple[str, ...]
    line: int  # the ledger's length, so that it cannot affect a later loop at the same path
    is_stopped: bool = False


class Subject(NamedTuple):
    """What a message is about. The inbox holds one message on a subject, so resending is safe."""

    name: str


CANCEL = Subject("cancel")
_FINISH = ".finish"  # ends the id of such a message in the queue


def answer_to(question: Intent) -> Subject:
    """Differs each time that a gate asks, so that an old answer cannot approve a new question."""
    return answer_to_id(question_id(question))


def answer_to_id(id_: str) -> Subject:
    return Subject(" ".join(id_.rsplit("@", 1)))


def question_id(question: Intent) -> str:
    """Identifies one asking of a gate or question. Its path alone would match a later one too."""
    return f"{question.path}@{question.clock}"


def notified_of(question: Intent) -> Subject:
    """Tells a later engine that the notification for this question has been sent."""
    return Subject(f"told {answer_to(question).name}")


class Inbox:
    """A message stays until it is removed, so a crash between reading and acting loses none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._queue = path / "queue"

    def send(self, subject: Subject, body: bytes = b"") -> None:
        self.path.mkdir(mode=0o700, exist_ok=True)
        write_whole(self._file(subject), body)

    @contextmanager
    def reserved(self, subject: Subject) -> Iterator[bool]:
        """Whether nobody else is sending on this subject. A sender that dies frees it."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        lock = filelock.FileLock(self._file(subject).with_suffix(".lock"), thread_local=False)
        with suppress(filelock.Timeout):
            lock.acquire(blocking=False)
        try:
            yield lock.is_locked
        finally:
            lock.release()

    def read(self, subject: Subject) -> bytes | None:
        try:
            return self._file(subject).read_bytes()
        except FileNotFoundError:
            return None

    def __contains__(self, subject: Subject) -> bool:
        return self._file(subject).exists()

    def remove(self, subject: Subject) -> None:
        self._file(subject).unlink(missing_ok=True)

    def queue(self, text: str, to: str) -> str:
        """Add a message for agents, behind those that wait already. Returns its id."""
        id_ = self._next_id()
        write_whole(self._queue / id_, msgspec.json.encode(Said(id_, text, to)))
        return id_

    def queue_finish(self, finish: Finish) -> str:
        id_ = self._next_id() + _FINISH
        write_whole(self._queue / id_, msgspec.json.encode(finish))
        return id_

    def _next_id(self) -> str:
        self._queue.mkdir(mode=0o700, parents=True, exist_ok=True)
        last = max((int(id_.partition("-")[0]) for id_ in self.queued()), default=0)
        return f"{max(time.time_ns(), last + 1):019}-{os.urandom(3).hex()}"

    def queued(self) -> list[str]:
        """The ids, oldest first. This is asked before every model call."""
        try:
            return sorted(name for name in os.listdir(self._queue) if name[:19].isdecimal())
        except FileNotFoundError:
            return []

    def read_queued(self, id_: str) -> Said | Finish | None:
        try:
            body = (self._queue / id_).read_bytes()
        except FileNotFoundError:
            return None
        if id_.endswith(_FINISH):
            return msgspec.json.decode(body, type=Finish)
        return msgspec.json.decode(body, type=Said)

    def dequeue(self, id_: str) -> None:
        (self._queue / id_).unlink(missing_ok=True)

    def _file(self, subject: Subject) -> Path:
        return self.path / hashlib.sha256(subject.name.encode()).hexdigest()[:32]
