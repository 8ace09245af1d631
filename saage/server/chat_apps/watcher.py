"""Watches the runs, and posts a card for each gate, each answer and each run's end."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

from saage.errors import UsageError
from saage.runs.folder import RunFolder
from saage.runs.inbox import question_id
from saage.server.chat_apps.cards import Cards
from saage.server.chat_apps.store import Post, Store, key_for
from saage.server.jobs import Jobs
from saage.server.run_cache import CachedRun, RunSummary
from saage.server.run_list import ListedRun
from saage.values import counted
from saage.views.gates import answers_given

_MOST_CARDS = 5  # open at once for one run, so that a fan-out cannot flood the channel
_HANDOVER_SECONDS = 10  # a run looks interrupted while it passes from one process to another
_REMOTE_SECONDS = 60  # each look at a remote run is an ssh login
_UNFINISHED = ("running", "waiting")


class Watcher:
    def __init__(self, store: Store, cards: Cards, jobs: Jobs, log: Callable[[str], None]) -> None:
        self._store, self._cards, self._log = store, cards, log
        self._listing, self._runs = jobs.listing, jobs.runs
        # The runs being watched, and the state of each when it was last read.
        self._seen: dict[str, object] = {}
        self._live: dict[str, CachedRun] = {}  # held, or the cache might drop them between looks
        self._remote_at = 0.0
        self._has_looked = False

    def follow(self, run_id: str) -> None:
        self._seen[run_id] = None

    def look(self) -> None:
        followed, infos = list(self._seen), self._listing.scanned()
        for run_id in set(followed) - {info.run_id for info in infos}:
            self._forget(run_id)
        if not self._has_looked:
            self._count_old_runs(infos)
            self._has_looked = True
        self._ask_remote_runs(infos)
        for info in reversed(infos):
            is_new = info.status in _UNFINISHED and info.updated_at >= self._store.first_start
            if not (is_new or info.run_id in self._seen):
                continue
            if info.status == "interrupted" and time.time() - info.updated_at < _HANDOVER_SECONDS:
                continue
            size = info.status == "running" and self._listing.ledger_bytes(info.run_id)
            state = info.status, info.updated_at, info.waits_for, size
            if self._seen.get(info.run_id) != state:
                try:
                    self._read(info)
                except (UsageError, FileNotFoundError) as error:
                    self._log(f"run {info.run_id} cannot be read: {error}")
                self._seen[info.run_id] = state

    def _read(self, info: ListedRun) -> None:
        store, run_id = self._store, info.run_id
        opened, launch = store.open_posts(run_id), store.launch_of(run_id)
        last, end_key = launch or store.latest_of(run_id), key_for("end", run_id, info.updated_at)
        ends = info.status not in _UNFINISHED and not store.get(end_key)
        asks = info.waits_for == "answer" or (info.waits_for and launch)
        if not (opened or asks or (ends and last)):
            self._live.pop(run_id, None)
            return
        cached = self._live[run_id] = self._runs.get(run_id)
        if info.status != "running":
            del self._live[run_id]
        with cached.view() as view:
            job, intents = view.summary(), view.report.history.intents
            waiting = {question_id(intents[gate.path]) for gate in view.report.gates}
        asked = [post for post in opened if post.kind in ("gate", "question")]
        self._close([post for post in asked if post.subject not in waiting], job, view.folder)
        room = _MOST_CARDS - sum(post.subject in waiting for post in asked)
        more = next((post for post in opened if post.kind == "more"), None)
        self._open(job, launch, room, more)
        if ends and last and job.status == info.status:
            store.add(Post(end_key, "note", self._cards.ending(job), last.replies_to, run_id))

    def _open(self, job: RunSummary, launch: Post | None, room: int, more: Post | None) -> None:
        store, run_id, thread = self._store, job.job_id, launch.thread if launch else ""
        left_out = []
        for gate in job.gates:
            key, is_open = key_for(run_id, gate.id), gate.kind != "message"
            if not (is_open or launch) or store.get(key):
                continue
            if is_open and room <= 0:
                left_out.append(key)
                continue
            if is_open:
                room -= 1
            card = self._cards.gate(job, gate)
            store.add(Post(key, gate.kind, card, thread, run_id, gate.id, is_open))
        card = self._cards.more(job, len(left_out))
        if more and not left_out:
            store.change(more.key, self._cards.receipt(card, f"{job.flow}: no more gates to show"))
        elif more and more.card != card:
            store.change(more.key, card, is_open=True)
        elif left_out and not more:
            store.add(
                Post(key_for("more", left_out[0]), "more", card, thread, run_id, is_open=True)
            )

    def _close(self, posts: list[Post], job: RunSummary, folder: RunFolder) -> None:
        answers = answers_given(folder) if posts else {}
        for post in posts:
            if answer := answers.get(post.subject):
                card = self._cards.answered(post.card, job.flow, answer, post.user)
            else:
                card = self._cards.receipt(post.card, f"{job.flow}: no longer waits for this")
            self._store.change(post.key, card)

    def _forget(self, run_id: str) -> None:
        for post in self._store.open_posts(run_id):
            if post.kind != "proposal":
                self._store.change(post.key, self._cards.receipt(post.card, "This run was deleted"))
        self._seen.pop(run_id)
        self._live.pop(run_id, None)

    def _count_old_runs(self, infos: list[ListedRun]) -> None:
        """Runs that were waiting before the app first connected get no cards until they change."""
        since = self._store.first_start
        if old := sum(info.waits_for == "answer" and info.updated_at < since for info in infos):
            text = f"saage is connected. Waiting from before, with no card: {counted(old, 'run')}."
            self._store.add(Post(key_for("old runs"), "note", self._cards.note(text, page="/")))

    def _ask_remote_runs(self, infos: list[ListedRun]) -> None:
        if abs(time.time() - self._remote_at) > _REMOTE_SECONDS:
            self._remote_at = time.time()
            for info in infos:
                if info.target and info.status == "running":
                    with suppress(UsageError):
                        self._listing.info(info.run_id)  # triggers a refresh
