"""Checks the triggers when the server starts, then runs them and the digest in the background."""

from __future__ import annotations

import asyncio
import os
import re
import sqlite3
import time
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from saage.api.flows import typed_values
from saage.config import load_config, load_credentials, secret_value, variable_in
from saage.errors import UsageError
from saage.notify.addresses import Addresses, address_file
from saage.server.background import PeriodicTask, log
from saage.server.flow_list import FlowList
from saage.server.settings import (
    Cron,
    GitHubIssues,
    Mistake,
    Settings,
    Trigger,
    report_mistakes,
    secret_problem,
)
from saage.server.triggers import event_store
from saage.server.triggers.dispatch import Dispatcher
from saage.server.triggers.schedule import Digest, Schedule
from saage.server.triggers.webhooks import signing_key
from saage.spec import knobs
from saage.spec.loader import load_flow
from saage.values import seconds

_TICK_SECONDS = 0.5

_SHORTEST_SECRET = 16


class TriggerRunner:
    """The constructor checks the triggers, so that a mistake stops the server from starting."""

    def __init__(self, settings: Settings, flows: FlowList) -> None:
        report_mistakes(
            (("triggers", name, *keys), f"trigger {name!r}: {message}")
            for name, trigger in settings.triggers.items()
            for keys, message in _mistakes(name, trigger, flows)
        )
        self._settings, self._notify = settings, load_config().notify
        self.dispatchers = {n: Dispatcher(n, one, flows) for n, one in settings.triggers.items()}
        written = {n: s for n, t in settings.triggers.items() if (s := getattr(t, "secret", None))}
        self.secrets = {name: secret_value(s, load_credentials) for name, s in written.items()}
        try:
            self._tasks = list(self._plan_tasks())
        except (OSError, sqlite3.Error) as error:
            raise UsageError(
                f"cannot keep events in {event_store.triggers_folder()}: {error}"
            ) from None
        for variable in filter(None, map(variable_in, written.values())):
            os.environ.pop(variable, None)  # a run that inherited it could forge events

    def background(self) -> list[Coroutine[Any, Any, None]]:
        return [self._publish_address(), *(task.repeat() for task in self._tasks)]

    def _plan_tasks(self) -> Iterator[PeriodicTask]:
        notify = self._notify
        if self.dispatchers or (notify and notify.digest):
            event_store.prepare()
            event_store.retry_now()  # the restart may have supplied a key that was missing
        for problem in Addresses(notify).unset if notify else ():
            log(f"warning: nothing can be sent to a `notify` URL: {problem}")
        if notify and notify.digest:
            yield PeriodicTask("digest", partial(_send_digest, Digest(notify)), _TICK_SECONDS)
        for name, dispatcher in self.dispatchers.items():
            label, trigger = f"trigger {name}", dispatcher.trigger
            yield PeriodicTask(label, partial(_dispatch, dispatcher), _TICK_SECONDS)
            if isinstance(trigger, Cron):
                yield _ticking(label, Schedule(dispatcher, trigger))
            elif isinstance(trigger, GitHubIssues) and trigger.poll:
                from saage.server.triggers.github_poller import Poller

                yield PeriodicTask(label, Poller(dispatcher, trigger).poll, seconds(trigger.poll))

    async def _publish_address(self) -> None:
        """Keep the server's address in a file, for the links in runs' notifications."""
        address, file = self._settings.address, address_file()
        with suppress(OSError):
            file.write_text(address)
        try:
            await asyncio.Future()
        finally:
            with suppress(OSError):
                if file.read_text() == address:
                    file.unlink()


async def _dispatch(dispatcher: Dispatcher) -> None:
    while await asyncio.to_thread(dispatcher.dispatch_one):
        pass


def _ticking(label: str, schedule: Schedule) -> PeriodicTask:
    return PeriodicTask.blocking(label, lambda: schedule.tick(time.time()), _TICK_SECONDS)


async def _send_digest(digest: Digest) -> None:
    if delivery := await asyncio.to_thread(digest.tick, time.time()):
        for problem in await delivery.problems(patience=90):
            log(f"digest: {problem}")


def _mistakes(name: str, trigger: Trigger, flows: FlowList) -> Iterator[Mistake]:
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,39}", name, re.ASCII):
        yield (), "its name must be up to 40 letters, digits, _ and -"
    if isinstance(trigger, GitHubIssues) and not (trigger.secret or trigger.poll):
        yield (), "it needs `secret`, to take GitHub's webhook, or `poll`, such as 5m"
    for key in ("secret", "token"):
        if (written := getattr(trigger, key, None)) and (problem := _secret_problem(key, written)):
            yield (key,), problem
    try:
        yield from _flow_mistakes(trigger, flows)
    except UsageError as error:
        yield ("flow",), str(error)


def _secret_problem(key: str, written: str) -> str | None:
    if problem := secret_problem(key, written):
        return problem
    value = secret_value(written, load_credentials)
    try:
        if key == "secret" and len(signing_key(value)) < _SHORTEST_SECRET:
            return f"its secret needs {_SHORTEST_SECRET} characters; try: openssl rand -hex 24"
    except ValueError:
        return "its secret starts with whsec_, so the rest must be Base64"
    return None


def _flow_mistakes(trigger: Trigger, flows: FlowList) -> Iterator[Mistake]:
    info = flows.for_trigger(trigger.flow)
    flow = load_flow(info.path, given=list(trigger.knobs))
    for key in knobs.required_inputs(flow):
        if key not in trigger.knobs:
            yield ("with",), f"flow {flow.name} requires {key!r}; give it under `with`"
    for key, value in trigger.knobs.items():
        try:
            if key not in flow.mentions:
                yield ("with", key), knobs.unknown_knob(flow, key)
            elif not re.search(r"\{[{%]", str(value)):
                typed = typed_values(info, {key: value})[key]
                if declared := flow.spec.inputs.get(key):
                    declared.accept(typed)
        except UsageError as error:
            yield ("with", key), str(error)
        except ValueError as error:
            yield ("with", key), f"input {key!r} {error}"
