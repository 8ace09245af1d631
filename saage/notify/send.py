"""Hands a message to a courier, and waits a short while to hear how it went."""

from __future__ import annotations

import asyncio
import json
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from saage.notify.messages import Message
from saage.shell.detached import start_detached

PATIENCE_SECONDS = 5


class Delivery:
    """Under way once it is made, and carried on even if this process dies."""

    def __init__(self, urls: Mapping[str, str], message: Message) -> None:
        self._outcomes: dict[str, str | None] = dict.fromkeys(urls)  # None until it is known
        order = json.dumps({"urls": urls, "message": message._asdict()}).encode()
        try:
            courier = start_detached(
                "saage.notify.apprise_process",
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        except OSError as error:
            self._settle(f"its sender could not start: {error.strerror}")
        else:
            threading.Thread(target=self._read, args=(courier, order), daemon=True).start()

    @property
    def is_lost(self) -> bool:
        """Whether it is known to have reached nobody."""
        return all(self._outcomes.values())

    async def problems(self, patience: float = PATIENCE_SECONDS) -> list[str]:
        give_up = time.monotonic() + patience
        while None in self._outcomes.values() and time.monotonic() < give_up:
            await asyncio.sleep(0.01)
        slow = f"has had no answer in {patience:g} s; it may still arrive"
        return [
            f"the notification to {name} {f'failed: {problem}' if problem else slow}"
            for name, problem in self._outcomes.items()
            if problem != ""
        ]

    def _read(self, courier: subprocess.Popen[bytes], order: bytes) -> None:
        assert courier.stdin and courier.stdout
        with suppress(OSError, ValueError), courier:
            courier.stdin.write(order)
            courier.stdin.close()
            for line in courier.stdout:
                name, problem = json.loads(line)
                self._outcomes[name] = problem
        self._settle("its sender stopped without an answer")

    def _settle(self, problem: str) -> None:
        for name, outcome in self._outcomes.items():
            if outcome is None:
                self._outcomes[name] = problem
