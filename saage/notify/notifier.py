"""Sends notifications: about a run's gates, outages and end, and for the server."""

from __future__ import annotations

import asyncio
import json
import math
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from saage.config import Notify
from saage.errors import Halt
from saage.notify import messages
from saage.notify.addresses import Addresses, server_url
from saage.notify.messages import Notification
from saage.runs.effect_kinds import PAUSE
from saage.runs.inbox import Subject, answer_to, notified_of
from saage.runs.recorder import Recorder
from saage.runs.records import Intent, Record, RunEnded
from saage.shell.processes import start_detached

_GATHER_SECONDS = 0.2  # the gates of a fan-out ask together, and share one message
_OUTAGE_SECONDS = 3600  # a provider that keeps going down is reported once in this time
_PATIENCE_SECONDS = 5


class Notifier:
    """One engine's notifications about its run."""

    def __init__(self, notify: Notify, recorder: Recorder) -> None:
        addresses = Addresses(notify)
        self._notify, self._urls, self._recorder = notify, addresses.urls, recorder
        self._inbox = recorder.folder.inbox
        self._asked: dict[str, Intent] = {}  # by gate
        self._timer: asyncio.TimerHandle | None = None
        self._watchers: set[asyncio.Task[None]] = set()
        self._outage_told_at = -math.inf
        recorder.listeners.append(self._hear)
        for problem in addresses.unset:
            self._warn(f"nothing can be sent to a `notify` URL: {problem}")

    def asked(self, question: Intent) -> None:
        """Called by each engine that waits at the gate; only the first notifies."""
        if "waiting" in self._notify.events and notified_of(question) not in self._inbox:
            self._asked[question.path] = question
            loop = asyncio.get_running_loop()
            self._timer = self._timer or loop.call_later(_GATHER_SECONDS, self._notify_gates)

    async def close(self, ended: RunEnded) -> None:
        """Call it before the ledger's last line is written, so that its warnings are recorded."""
        recorder = self._recorder
        if self._timer is not None:
            self._timer.cancel()
        event = "finished" if ended.status == "completed" else ended.status
        if event == "waiting":
            self._notify_gates()
        elif event in self._notify.events:
            server = server_url(self._notify)
            self._send(messages.about_ending(recorder.history, ended, recorder.masker, server), [])
        try:
            if self._watchers and event not in ("interrupted", "cancelled"):
                await asyncio.wait(self._watchers)
        finally:
            for watcher in self._watchers:
                watcher.cancel()

    def _hear(self, record: Record) -> None:
        if not (isinstance(record, Intent) and record.kind == PAUSE):
            return
        is_news = record.clock - self._outage_told_at > _OUTAGE_SECONDS
        if is_news and "waiting" in self._notify.events and (text := PAUSE.read(record)):
            self._outage_told_at, server = record.clock, server_url(self._notify)
            self._send(messages.about_outage(self._recorder.history, text, server), [])

    def _notify_gates(self) -> None:
        history = self._recorder.history
        asked, self._asked, self._timer = self._asked, {}, None
        prompts = {
            gate: prompt
            for gate, prompt in history.gate_prompts().items()
            if gate in asked and answer_to(asked[gate]) not in self._inbox
        }
        if prompts:
            message = messages.about_gates(history, prompts, server_url(self._notify))
            self._send(message, [notified_of(asked[gate]) for gate in prompts])

    def _send(self, message: messages.Notification, marks: list[Subject]) -> None:
        if self._urls:
            delivery = Delivery(self._urls, message)
            with suppress(OSError):
                for mark in marks:
                    self._inbox.send(mark)
            watcher = asyncio.create_task(self._watch(delivery, marks))
            self._watchers.add(watcher)
            watcher.add_done_callback(self._watchers.discard)

    async def _watch(self, delivery: Delivery, marks: list[Subject]) -> None:
        for problem in await delivery.problems():
            self._warn(problem)
        for mark in marks if delivery.is_lost else ():  # so that a resume tries again
            self._inbox.remove(mark)

    def _warn(self, text: str) -> None:
        with suppress(Halt):  # a full disk has halted the run already
            self._recorder.warn(text)


class Delivery:
    """One notification. A process of its own starts sending it at once, and outlives this one."""

    def __init__(self, urls: Mapping[str, str], message: Notification) -> None:
        self._outcomes: dict[str, str | None] = dict.fromkeys(urls)  # None until it is known
        request = json.dumps({"urls": urls, "message": message._asdict()}).encode()
        try:
            process = start_detached(
                "saage.notify.apprise_process",
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        except OSError as error:
            self._fail_the_rest(f"its sender could not start: {error.strerror}")
        else:
            threading.Thread(target=self._read, args=(process, request), daemon=True).start()

    @property
    def is_lost(self) -> bool:
        """Whether it is known to have reached nobody."""
        return all(self._outcomes.values())

    async def problems(self, patience: float = _PATIENCE_SECONDS) -> list[str]:
        give_up = time.monotonic() + patience
        while None in self._outcomes.values() and time.monotonic() < give_up:
            await asyncio.sleep(0.01)
        slow = f"has had no answer in {patience:g} s; it may still arrive"
        return [
            f"the notification to {name} {f'failed: {problem}' if problem else slow}"
            for name, problem in self._outcomes.items()
            if problem != ""
        ]

    def _read(self, process: subprocess.Popen[bytes], request: bytes) -> None:
        assert process.stdin and process.stdout
        with suppress(OSError, ValueError), process:
            process.stdin.write(request)
            process.stdin.close()
            for line in process.stdout:
                name, problem = json.loads(line)
                self._outcomes[name] = problem
        self._fail_the_rest("its sender stopped without an answer")

    def _fail_the_rest(self, problem: str) -> None:
        for name, outcome in self._outcomes.items():
            if outcome is None:
                self._outcomes[name] = problem
