"""What a chat's engine shares with other processes: its state, its draft and a request to stop."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from saage.runs import effect_kinds, paths
from saage.runs.effects import Effects
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.inbox import Subject
from saage.runs.records import StepStarted

INTERRUPTED = "interrupted"  # the kind of failure of a reply that a person has stopped


def open_chats(history: History) -> list[str]:
    return list(filter(history.is_open, history.paths_of("chat")))


def open_replies(history: History) -> list[StepStarted]:
    """The agent steps that are replying in a chat."""
    chats = open_chats(history)
    unfinished = (state.started for state in history.steps.values() if not state.finished)
    return [step for step in unfinished if step.path and history.parent(step.path) in chats]


def waits_for_message(history: History) -> bool:
    return any(intent.part.startswith(paths.MESSAGE) for intent in history.intents.values())


def interruption(reply: StepStarted) -> Subject:
    """Differs each time that the step starts, so that it cannot stop a later reply."""
    return Subject(f"interrupt {reply.path} {reply.clock}")


class Draft:
    """The reply that a model is writing. It is not in the ledger yet, so it has its own file."""

    def __init__(self, step: Effects) -> None:
        self._recorder, self._step = step.recorder, step.step
        self._file = _draft_file(step.recorder.folder, step.step)
        self._pieces: list[str] = []
        self._line = 0  # how long the ledger was when the reply began
        self._is_saved = True

    def begin(self) -> None:
        self._pieces, self._line, self._is_saved = [], self._recorder.history.lines, False

    def add(self, piece: str) -> None:
        self._pieces.append(piece)
        self._is_saved = False

    @property
    def text(self) -> str:
        """Masked, and without a tail that may be the start of a secret."""
        if _is_on_record(self._recorder.history, self._step, self._line):
            return ""
        written = "".join(self._pieces).encode(errors="replace")
        return self._recorder.masker.split(written)[0].decode(errors="ignore")

    def save(self) -> None:
        if not self._is_saved:
            self._is_saved, new = True, self._file.with_suffix(".new")
            with suppress(OSError):  # failing to save a preview must not fail the reply
                new.write_bytes(f"{self._line}\n{self.text}".encode())
                os.replace(new, self._file)

    def remove(self) -> None:
        with suppress(OSError):
            self._file.unlink()


def read_draft(folder: RunFolder, history: History, step: str) -> str:
    try:
        line, _, text = _draft_file(folder, step).read_bytes().decode().partition("\n")
        return "" if _is_on_record(history, step, int(line)) else text
    except (OSError, ValueError):
        return ""


def _is_on_record(history: History, step: str, since: int) -> bool:
    effects = history.steps[step].effects.values()
    return any(line > since and effect.kind in effect_kinds.REPLIES for line, effect in effects)


def _draft_file(folder: RunFolder, step: str) -> Path:
    return folder.path / f"draft-{hashlib.sha256(step.encode()).hexdigest()[:12]}"
