"""Takes a trigger's events, and starts their runs in order. Every method blocks."""

from __future__ import annotations

import json
import tempfile
import threading
import time
from contextlib import suppress
from typing import Any

import filelock
import msgspec

from saage.api.flows import typed_values
from saage.config import load_config
from saage.engine.local_runs import commands_running
from saage.errors import UsageError
from saage.notify.addresses import Addresses
from saage.notify.messages import about_trigger
from saage.notify.notifier import Delivery
from saage.runs.folder import RunFolder, runs_root
from saage.runs.history import History
from saage.runs.run_list import read_info
from saage.server.background import log
from saage.server.flow_list import FlowList
from saage.server.settings import Cron, Trigger
from saage.server.triggers import event_store
from saage.server.triggers.run_process import StartRequest
from saage.shell.processes import start_detached
from saage.spec.templates import holds, render_value
from saage.values import plain

_RETRY_SECONDS = (30, 60, 300, 900, 3600, 4 * 3600, 18 * 3600)
_RUNS_WATCHED = 20  # the latest, for an overlap


class Dispatcher:
    def __init__(self, name: str, trigger: Trigger, flows: FlowList) -> None:
        self.name, self.trigger, self._flows = name, trigger, flows

    def log(self, text: str) -> None:
        log(f"trigger {self.name}: {text}")

    def offer(self, key: str, event: Any) -> dict[str, str]:
        """Keep the event durably, unless `key` is known. A template may raise `StepError`."""
        trigger, names = self.trigger, {"event": event}
        if trigger.when is not None and not holds(trigger.when, names, self.log):
            return {"status": "ignored", "reason": "`when` is false"}
        knobs = json.dumps(plain(render_value(trigger.knobs, names, self.log))).encode()
        run_id, is_cron = event_store.run_id_for(self.name, key), isinstance(trigger, Cron)
        if is_cron and trigger.overlap == "queue" and event_store.has_waiting(self.name):
            event_store.add(self.name, run_id, None)
            return {"status": "ignored", "reason": "an earlier time is waiting its turn"}
        is_new = event_store.add(self.name, run_id, knobs, replaces=is_cron)
        return {"status": "accepted" if is_new else "duplicate", "job_id": run_id}

    def skip(self, key: str) -> None:
        event_store.add(self.name, event_store.run_id_for(self.name, key), None)

    def dispatch_one(self) -> bool:
        """Handle the next event. Returns whether there was one that could be handled."""
        if event_store.next_pending(self.name) is None:
            return False
        lock = filelock.FileLock(event_store.triggers_folder() / f"{self.name}.lock", timeout=0)
        with suppress(filelock.Timeout), lock:
            # Read the event before looking at runs, so that no earlier run is missed.
            if (event := event_store.next_pending(self.name)) is None:
                return False
            if _has_begun(event.run_id):  # its process died before it could say so
                event_store.settle(event.run_id, "started")
            elif self.trigger.overlap == "allow" or not (busy := self._unfinished(event.run_id)):
                self._start(event)
            elif self.trigger.overlap == "skip":
                event_store.settle(event.run_id, "skipped")
                self.log(f"skipped an event, since run {busy} has not finished")
            else:
                return False
            return True
        return False

    def _unfinished(self, own: str) -> str | None:
        """Another run of this trigger that is still using the workspace."""
        for run_id in event_store.latest_runs(self.name, _RUNS_WATCHED):
            folder = RunFolder(runs_root() / run_id)
            info = read_info(folder) if run_id != own else None
            if info and (info.status in ("running", "waiting") or commands_running(folder)):
                return run_id
        return None

    def _start(self, event: event_store.Pending) -> None:
        try:
            flow = self._flows.for_trigger(self.trigger.flow)
            knobs = typed_values(flow, json.loads(event.knobs))
            _start_run(StartRequest(event.run_id, flow.path, plain(knobs), self.trigger.budget))
        except (UsageError, OSError, ValueError) as error:
            self._retry_later(event, str(error))
        else:
            self.log(f"started run {event.run_id}")

    def _retry_later(self, event: event_store.Pending, problem: str) -> None:
        if is_last := event.failures >= len(_RETRY_SECONDS):
            event_store.settle(event.run_id, "dropped")
        else:
            event_store.postpone(event.run_id, _RETRY_SECONDS[event.failures])
        what_next = "The event is dropped." if is_last else "It will be tried again."
        self.log(f"run {event.run_id} did not start. {what_next} {problem}")
        notify = load_config().notify
        if notify and "failed" in notify.events and (is_last or not event.failures):
            Delivery(Addresses(notify).urls, about_trigger(self.name, f"{what_next}\n{problem}"))


def _has_begun(run_id: str) -> bool:
    with suppress(UsageError):
        return History.read(RunFolder(runs_root() / run_id)).is_started
    return False


def _start_run(request: StartRequest) -> None:
    """Return once the run has begun, or raise with the reason why it has not."""
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output:
        given.write(msgspec.json.encode(request))
        given.seek(0)
        module = "saage.server.triggers.run_process"
        process = start_detached(module, stdin=given, stdout=output, stderr=output)
        threading.Thread(target=process.wait, daemon=True).start()  # leaves no zombie
        while process.returncode is None and event_store.is_pending(request.run_id):
            time.sleep(0.05)
        if event_store.is_pending(request.run_id) and not _has_begun(request.run_id):
            output.seek(0)
            said = output.read(4000).decode(errors="replace").strip()
            raise UsageError(said or f"its process ended with {process.returncode}")
