"""The calls of api/runs.py for a run that was handed off. It loads only for such a run."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from saage.engine.local_runs import read_result
from saage.engine.options import ResumeOptions
from saage.errors import UsageError
from saage.remote import control
from saage.remote.auto_terminate import say_billing
from saage.remote.protocol import Action, Say, Unreachable
from saage.remote.remote_run import RemoteRun, refresh
from saage.runs.folder import RunFolder
from saage.runs.messages import Usage
from saage.runs.result import RunResult
from saage.threads import in_daemon_thread
from saage.values import plain

_PYTHON_OBJECTS: tuple[str, ...] = ("tools", "person", "on_event", "on_open")


class RemoteControl:
    def __init__(self, folder: RunFolder, say: Say) -> None:
        self._run, self._say = RemoteRun(folder), say

    def get(self) -> RunResult:
        outcome = refresh(self._run, self._say, with_logs=True)
        result = self._last_seen()
        if isinstance(outcome, Unreachable):
            warning = f"showing the last known state of the run: {outcome}"
            return replace(result, warnings=[*result.warnings, warning])
        return result

    async def resume(self, options: ResumeOptions) -> RunResult:
        sent, size = self._sendable(options), self._run.ledger_size()
        await in_daemon_thread(lambda: control.resume(self._run, self._say, **sent))
        return self._last_seen() if options.get("detach") else await self.wait(after=size)

    async def tell(
        self, action: Action, words: dict[str, Any], options: ResumeOptions
    ) -> RunResult:
        sent, size = self._sendable(options), self._run.ledger_size()
        was_live = await in_daemon_thread(
            partial(control.tell, self._run, action, words, sent, self._say)
        )
        if options.get("detach"):
            return self._last_seen()
        return await (in_daemon_thread(self.get) if was_live else self.wait(after=size))

    async def cancel(self) -> RunResult:
        state = await in_daemon_thread(lambda: control.cancel(self._run, self._say))
        say_billing(self._run.handoff.target, self._say, state)
        if state.info is None:  # it was stopped in its --ws-setup
            return replace(self._not_begun(), status="cancelled")
        return await in_daemon_thread(self.get)

    async def wait(self, *, or_gate: bool = False, after: int = 0) -> RunResult:
        stop = threading.Event()
        wait = partial(control.wait, self._run, self._say, stop, or_gate=or_gate, after=after)
        try:
            await in_daemon_thread(wait)
        finally:
            stop.set()
        return self._last_seen()

    def _last_seen(self) -> RunResult:
        folder = self._run.folder
        is_setting_up = folder.is_live() and not folder.ledger.exists()
        return self._not_begun() if is_setting_up else read_result(folder)

    def _not_begun(self) -> RunResult:
        return RunResult(self._run.id, "running", {}, {}, Usage(), [], None, [], [])

    def _sendable(self, options: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in options.items() if value not in (None, (), [])}
        local = [name for name in _PYTHON_OBJECTS if name in given]
        if not isinstance(given.get("provider", ""), (str, Mapping)):
            local.append("provider")
        if local:
            raise UsageError(
                f"run {self._run.id} is on {self._run.handoff.target}, which cannot use this "
                f"process's Python objects; leave out {', '.join(local)}"
            )
        return {
            name: plain(value) if isinstance(value, Mapping) else value
            for name, value in given.items()
            if name != "detach"
        }
