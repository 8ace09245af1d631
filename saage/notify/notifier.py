"""One engine's notifications about its run."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from saage.config import Notify
from saage.errors import Halt
from saage.notify import messages
from saage.notify.addresses import Addresses, server_url
from saage.notify.send import Delivery
from saage.runs.recorder import Recorder
from saage.runs.records import RunEnded

_GATHER_SECONDS = 0.2  # the gates of a fan-out ask together, and share one message


class Notifier:
    def __init__(self, notify: Notify, recorder: Recorder) -> None:
        addresses = Addresses(notify)
        self._notify, self._urls, self._recorder = notify, addresses.urls, recorder
        self._asked: dict[str, str] = {}  # gate: the subject of its answer
        self._timer: asyncio.TimerHandle | None = None
        self._watchers: set[asyncio.Task[None]] = set()
        for problem in addresses.unset:
            self._warn(f"nothing can be sent to a `notify` URL: {problem}")

    def asked(self, gate: str, subject: str) -> None:
        """Called by each engine that waits at the gate; only the first tells of it."""
        if (
            "waiting" in self._notify.events
            and self._recorder.folder.message(_told(subject)) is None
        ):
            self._asked[gate] = subject
            loop = asyncio.get_running_loop()
            self._timer = self._timer or loop.call_later(_GATHER_SECONDS, self._tell_gates)

    async def close(self, ended: RunEnded) -> None:
        """Comes before the ledger's last line, so that the ledger can hold its warnings."""
        recorder = self._recorder
        if self._timer is not None:
            self._timer.cancel()
        event = "finished" if ended.status == "completed" else ended.status
        if event == "waiting":
            self._tell_gates()
        elif event in self._notify.events:
            server = server_url(self._notify)
            self._send(messages.about_ending(recorder.history, ended, recorder.masker, server), [])
        try:
            if self._watchers and event not in ("interrupted", "cancelled"):
                await asyncio.wait(self._watchers)
        finally:
            for watcher in self._watchers:
                watcher.cancel()

    def _tell_gates(self) -> None:
        history, folder = self._recorder.history, self._recorder.folder
        asked, self._asked, self._timer = self._asked, {}, None
        prompts = {
            gate: prompt
            for gate, prompt in history.gate_prompts().items()
            if gate in asked and folder.message(asked[gate]) is None
        }
        if prompts:
            message = messages.about_gates(history, prompts, server_url(self._notify))
            self._send(message, [_told(asked[gate]) for gate in prompts])

    def _send(self, message: messages.Message, notes: list[str]) -> None:
        if self._urls:
            delivery = Delivery(self._urls, message)
            with suppress(OSError):
                for note in notes:
                    self._recorder.folder.leave_message(note)
            watcher = asyncio.create_task(self._watch(delivery, notes))
            self._watchers.add(watcher)
            watcher.add_done_callback(self._watchers.discard)

    async def _watch(self, delivery: Delivery, notes: list[str]) -> None:
        for problem in await delivery.problems():
            self._warn(problem)
        for note in notes if delivery.is_lost else ():  # so that a resume tries again
            self._recorder.folder.discard_message(note)

    def _warn(self, text: str) -> None:
        with suppress(Halt):  # a full disk has halted the run already
            self._recorder.warn(text)


def _told(subject: str) -> str:
    return f"told {subject}"
