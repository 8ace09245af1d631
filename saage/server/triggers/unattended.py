"""All that a server does with nobody there."""

from __future__ import annotations

import asyncio
import os
import sqlite3
import time
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from saage.config import load_config, load_credentials, secret_value, variable_in
from saage.errors import UsageError
from saage.notify.addresses import Addresses, address_file
from saage.server.background import Duty, log
from saage.server.jobs import Jobs
from saage.server.settings import Settings
from saage.server.triggers import events
from saage.server.triggers.checks import check_triggers
from saage.server.triggers.clock import Digest, Schedule
from saage.server.triggers.dispatch import Dispatcher
from saage.server.triggers.spec import Cron, GitHubIssues
from saage.values import seconds

_TICK_SECONDS = 0.5


class Unattended:
    """Making it checks the triggers, so that a mistake stops the server before it serves."""

    def __init__(self, settings: Settings, jobs: Jobs) -> None:
        check_triggers(settings.triggers, jobs)
        self._settings, self._notify = settings, load_config().notify
        self.dispatchers = {n: Dispatcher(n, one, jobs) for n, one in settings.triggers.items()}
        written = {n: s for n, t in settings.triggers.items() if (s := getattr(t, "secret", None))}
        self.secrets = {name: secret_value(s, load_credentials) for name, s in written.items()}
        try:
            self._duties = list(self._plan())
        except (OSError, sqlite3.Error) as error:
            raise UsageError(f"cannot keep events in {events.triggers_folder()}: {error}") from None
        for variable in filter(None, map(variable_in, written.values())):
            os.environ.pop(variable, None)  # a run that inherited it could forge events

    def background(self) -> list[Coroutine[Any, Any, None]]:
        return [self._announce(), *(duty.repeat() for duty in self._duties)]

    def _plan(self) -> Iterator[Duty]:
        notify = self._notify
        if self.dispatchers or (notify and notify.digest):
            events.prepare()
            events.retry_now()  # a restart is how a missing key gets here
        for problem in Addresses(notify).unset if notify else ():
            log(f"warning: nothing can be sent to a `notify` URL: {problem}")
        if notify and notify.digest:
            yield Duty("digest", partial(_send_digest, Digest(notify)), _TICK_SECONDS)
        for name, dispatcher in self.dispatchers.items():
            label, trigger = f"trigger {name}", dispatcher.trigger
            yield Duty(label, partial(_dispatch, dispatcher), _TICK_SECONDS)
            if isinstance(trigger, Cron):
                yield Duty(label, partial(_tick, Schedule(dispatcher, trigger)), _TICK_SECONDS)
            elif isinstance(trigger, GitHubIssues) and trigger.poll:
                from saage.server.triggers.github_poller import Poller

                yield Duty(label, Poller(dispatcher, trigger).poll, seconds(trigger.poll))

    async def _announce(self) -> None:
        """Runs read the address from there, for the links in their notifications."""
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


async def _tick(schedule: Schedule) -> None:
    await asyncio.to_thread(schedule.tick, time.time())


async def _send_digest(digest: Digest) -> None:
    if delivery := await asyncio.to_thread(digest.tick, time.time()):
        for problem in await delivery.problems(patience=90):
            log(f"digest: {problem}")
