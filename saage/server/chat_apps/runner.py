"""Checks the chat apps' settings when the server starts, then keeps each app connected."""

from __future__ import annotations

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any

import filelock
from msgspec.structs import asdict, replace

from saage import extras
from saage.config import load_config, load_credentials, saage_home, secret_value, variable_in
from saage.errors import UsageError
from saage.masking import Masker
from saage.server.background import PeriodicTask, log
from saage.server.chat_apps.actions import Actions
from saage.server.chat_apps.cards import Cards
from saage.server.chat_apps.interface import ChatApp, Click, Event, RateLimited, Refused
from saage.server.chat_apps.sender import Sender
from saage.server.chat_apps.store import Store
from saage.server.chat_apps.watcher import Watcher
from saage.server.jobs import Jobs
from saage.server.settings import Feishu, Mistake, Slack, report_mistakes, secret_problem
from saage.threads import in_daemon_thread
from saage.workspace.secret_masker import WorkspaceMasker

_SECRETS = {"bot_token": "xoxb-", "app_token": "xapp-", "app_secret": ""}  # and how each starts
_REFUSED_SECONDS = 300
_LONGEST_PAUSE_SECONDS = 60


def chat_apps(jobs: Jobs) -> list[AppRunner]:
    """A runner for each configured app. Invalid settings stop the server from starting."""
    written = {name: own for name, own in asdict(jobs.settings.chat_apps).items() if own}
    if not written:
        return []
    report_mistakes(mistake for name, own in written.items() for mistake in _mistakes(name, own))
    apps: dict[str, Slack | Feishu] = {}
    secrets: dict[str, str] = {}
    for name, own in written.items():
        values = {key: secret_value(text, load_credentials) for key, text in _secrets(own).items()}
        apps[name] = replace(own, **values)
        secrets |= values
    for own in written.values():
        for variable in filter(None, map(variable_in, _secrets(own).values())):
            os.environ.pop(variable, None)  # a run that inherited it could take the app's events
    saved, notify = load_credentials(), load_config().notify
    masker = WorkspaceMasker(saved.keys | saved.secrets | secrets, os.environ, os.getcwd())
    cards = Cards(((notify and notify.server_url) or jobs.settings.address).rstrip("/"), masker)
    return [AppRunner(name, own, masker, cards, jobs) for name, own in apps.items()]


def _secrets(own: Slack | Feishu) -> dict[str, str]:
    return {key: text for key, text in asdict(own).items() if key in _SECRETS}


def _mistakes(name: str, own: Slack | Feishu) -> Iterator[Mistake]:
    place = ("chat_apps", name)
    if needed := extras.missing(name):
        yield place, f"{name}: it needs {needed}"
    for key, text in _secrets(own).items():
        if problem := secret_problem(key, text):
            yield (*place, key), f"{name}: {problem}"
        elif not secret_value(text, load_credentials).startswith(prefix := _SECRETS[key]):
            yield (*place, key), f"{name}: its {key} must be the one that starts with {prefix}"


class AppRunner:
    def __init__(
        self, name: str, own: Slack | Feishu, masker: Masker, cards: Cards, jobs: Jobs
    ) -> None:
        self._name, self._own, self._masker = name, own, masker
        folder = saage_home() / "chat_apps"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._store = store = Store(folder / f"{name}-{own.channel}.sqlite")
        except (OSError, sqlite3.Error) as error:
            raise UsageError(f"cannot keep the chat apps' state in {folder}: {error}") from None
        self._lock = filelock.FileLock(folder / f"{name}.lock", thread_local=False)
        self._watcher = Watcher(store, cards, jobs, self._log)
        self._actions = Actions(store, cards, self._watcher, jobs, self._log)
        self._logged = ""

    async def run(self) -> None:
        await in_daemon_thread(self._take_turn)
        app = await in_daemon_thread(self._load)
        await asyncio.gather(
            in_daemon_thread(partial(self._stay_connected, app)),
            self._repeat(self._watcher.look, 0.5),
            self._repeat(self._actions.start_pending, 0.1),
            self._repeat(Sender(app, self._store, self._log).send_due, 0.1),
        )

    def _repeat(self, work: Callable[[], None], pause: float) -> Coroutine[Any, Any, None]:
        # On daemon threads, so that a slow service cannot keep the server from stopping.
        return PeriodicTask(self._name, partial(in_daemon_thread, work), pause).repeat()

    def _take_turn(self) -> None:
        """A service gives each event to any one connection, so only one server may connect."""
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            self._log(
                "another saage server is connected to the app; this one takes over if it stops"
            )
            self._lock.acquire(poll_interval=0.5)
        for run_id in self._store.runs():
            self._watcher.follow(run_id)

    def _load(self) -> ChatApp:
        """Call it on a thread with no event loop: Feishu's SDK takes the one that it finds."""
        if isinstance(self._own, Slack):
            from saage.server.chat_apps import slack

            return slack.Slack(self._own)
        from saage.server.chat_apps import feishu

        return feishu.Feishu(self._own)

    def _stay_connected(self, app: ChatApp) -> None:
        pause = 0.5
        while True:
            began = time.monotonic()
            try:
                app.sign_in()
                app.listen(self._receive)
                wait, problem = 0.0, "the connection was lost, or did not open"
            except RateLimited as limit:
                wait, problem = limit.seconds, "it is rate limited"
            except Refused as refusal:
                wait, problem = _REFUSED_SECONDS, f"error: {refusal}. Check it in server.yaml"
            except Exception as error:
                wait, problem = 0.0, f"it cannot be reached: {error}"
            if time.monotonic() - began > _LONGEST_PAUSE_SECONDS:
                pause, self._logged = 0.5, ""
            self._log(f"{problem}; it will be tried again")
            time.sleep(max(wait, pause))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _receive(self, event: Event) -> None:
        """Store an event for later handling. It must be quick: the services wait three seconds."""
        is_ours = (
            isinstance(event, Click) or event.is_mention or self._store.in_thread(event.thread)
        )
        if event.channel != self._own.channel:
            if is_ours:
                self._log(f"ignored {event.user} in {event.channel}, which is not its `channel`")
        elif event.user not in self._own.users:
            if is_ours:
                self._log(f"ignored {event.user}, who is not one of its `users`")
        elif isinstance(event, Click) or is_ours or event.thread != event.id:
            self._store.receive(event)  # any reply, since its card may not be saved yet

    def _log(self, text: str) -> None:
        if text != self._logged:
            log(f"{self._name}: {self._masker.text(text)}")
        self._logged = text
