"""Handles the clicks and messages of the allowed users."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException

from saage import api
from saage.errors import UsageError
from saage.server import plain_words
from saage.server.chat_apps import cards
from saage.server.chat_apps.interface import Click, Event, Message
from saage.server.chat_apps.store import Post, Store, key_for
from saage.server.chat_apps.watcher import Watcher
from saage.server.jobs import Jobs
from saage.server.replies import Conflict, NotFound


class Actions:
    def __init__(
        self,
        store: Store,
        words: cards.Cards,
        watcher: Watcher,
        jobs: Jobs,
        log: Callable[[str], None],
    ) -> None:
        self._store, self._cards, self._watcher = store, words, watcher
        self._jobs, self._runs, self._log = jobs, jobs.runs, log
        self._workers: dict[str, threading.Thread] = {}

    def start_pending(self) -> None:
        """Events for one card or thread are handled in order. Different threads run in parallel."""
        self._workers = {place: one for place, one in self._workers.items() if one.is_alive()}
        for event in self._store.pending():
            place = event.key if isinstance(event, Click) else event.thread
            if place not in self._workers:
                work = partial(self._act, event, self._store.begin(event))
                self._workers[place] = threading.Thread(target=work, daemon=True)
                self._workers[place].start()

    def _act(self, event: Event, is_first_try: bool) -> None:
        try:
            if isinstance(event, Click):
                self._click(event)
            elif posts := self._store.in_thread(event.thread):
                self._reply(event, posts, is_first_try)
            elif event.is_mention:
                self._propose(event)
        except (UsageError, HTTPException) as error:
            reason = error.detail if isinstance(error, HTTPException) else error.web
            self._tell(event, "Nothing was done:", reason)
        except Exception as error:
            self._log(f"error: {error!r}")
            self._tell(event, "It failed, and may be half done. The server's log says why.")
        self._store.finish(event)

    def _tell(self, event: Event, text: str, quote: str = "") -> None:
        about = self._store.get(event.key) if isinstance(event, Click) else None
        thread = event.thread if isinstance(event, Message) else about.replies_to if about else ""
        card = self._cards.note(text, quote)
        self._store.add(Post(key_for("outcome", event.id), "note", card, thread))

    def _click(self, click: Click) -> None:
        """Safe to repeat after a crash, since a click names one question or one run to start."""
        if (post := self._store.get(click.key)) is None:
            self._log("ignored a click on a card that a server with another home posted")
        elif post.kind != "proposal":
            self._answer(click, post)
        elif not post.is_open:
            if post.user != click.user:
                self._tell(click, "Nothing was done: this proposal is closed.")
        elif click.button == cards.LAUNCH:
            self._launch(click, post)
        else:
            self._store.set_actor(post.key, click.user, "")
            receipt = self._cards.receipt(post.card, "Dismissed", user=click.user)
            self._store.change(post.key, receipt)

    def _answer(self, click: Click, post: Post) -> None:
        if all(gate.id != post.subject for gate in self._runs.get(post.run).summary().gates):
            if post.user != click.user:  # else it is a double click
                self._tell(click, "Nothing was done: the run no longer waits for this answer.")
        elif post.kind == "question" and not click.text.strip():
            self._tell(click, "Type the answer into the card's box, or reply in this thread.")
        else:
            self._send_answer(post, click.user, click.text, click.button == cards.APPROVE)

    def _send_answer(self, post: Post, user: str, text: str, approved: bool = True) -> None:
        self._store.set_actor(post.key, user, post.run)  # first, since the receipt may come at once
        try:
            if post.kind == "gate":
                self._jobs.steer(
                    api.answer_gate, post.run, approved=approved, gate=post.subject, note=text
                )
            else:
                self._jobs.steer(api.say, post.run, text=text, to=post.subject)
        except Exception:
            self._store.set_actor(post.key, "", post.run)
            raise

    def _reply(self, message: Message, posts: list[Post], is_first_try: bool) -> None:
        """A reply answers only a question that was already in its thread when it was written."""
        seen = [post for post in posts if post.message and post.posted_at < message.at]
        run_id = (seen or posts)[-1].run
        job = self._runs.get(run_id).summary()
        waiting = {gate.id for gate in job.gates if gate.kind == "question"}
        asked = [post for post in seen if post.run == run_id and post.subject in waiting]
        if not is_first_try:
            self._tell(message, "The server stopped while passing this on. See if the run has it.")
        elif not message.text:
            self._tell(message, "Nothing was done: only text can be passed on.")
        elif job.status in ("completed", "cancelled"):
            hint = "For a new run, mention me outside this thread."
            self._tell(message, f"Nothing was done: run {run_id} is {job.status}. {hint}")
        elif len(asked) > 1:
            self._tell(message, "Nothing was done: several questions wait. Answer in a card's box.")
        elif asked:
            self._send_answer(asked[0], message.user, message.text)
            self._tell(message, "Sent as the answer.")
        elif idle := next((gate for gate in job.gates if gate.kind == "message"), None):
            self._jobs.steer(api.say, run_id, text=message.text, to=idle.id)  # the chat replies
        else:
            self._jobs.steer(api.say, run_id, text=message.text, answers=False)
            outcome = f"Passed on to the agents of run {run_id}."
            if job.gates:
                outcome += " It is not an answer: the run still waits for one, on its open card."
            elif job.status != "running":
                outcome += " They get it once the run is resumed."
            self._tell(message, outcome)

    def _propose(self, message: Message) -> None:
        flows = [each.info for each in self._jobs.flows.all()]
        if not message.text:
            names = ", ".join(flow.name for flow in flows if not flow.errors)
            self._tell(message, "Mention me, and say in plain words what to run. There are:", names)
            return
        proposal = plain_words.propose(message.text, flows, self._jobs.settings.parser_provider)
        key = key_for("proposal", message.id)
        doubts = [proposal.note, *(f"{name}: {why}" for name, why in proposal.doubts.items())]
        self._offer(key, message.thread, proposal.flow, proposal.overrides, *doubts)

    def _offer(self, key: str, thread: str, flow: str, given: dict[str, Any], *doubts: str) -> None:
        values = self._values(flow, given)
        subject = json.dumps([flow, given, values])
        card = self._cards.proposal(flow, values, *doubts)
        self._store.add(Post(key, "proposal", card, thread, subject=subject, is_open=True))

    def _values(self, flow: str, given: dict[str, Any]) -> dict[str, Any]:
        knobs = self._jobs.flows.named(flow).info.knobs
        if lacking := [knob.name for knob in knobs if knob.required and knob.name not in given]:
            raise UsageError(f"{flow} needs {', '.join(lacking)}. Mention me again, with a value.")
        return {knob.name: knob.default for knob in knobs} | given

    def _launch(self, click: Click, post: Post) -> None:
        store, run_id = self._store, post.key[:10]
        flow, given, shown = json.loads(post.subject)
        if not self._has_begun(run_id):
            if json.dumps([flow, given, self._values(flow, given)]) != post.subject:
                doubt = "The flow's defaults have changed, so check the values again."
                self._offer(key_for("again", post.key), post.thread, flow, given, doubt)
                receipt = self._cards.receipt(post.card, "Not launched: the flow changed")
                store.change(post.key, receipt)
                return
            sets = self._jobs.flows.named(flow).script_sets or {}
            given |= {name: shown[name] for name in sets if shown.get(name) is not None}
            store.set_actor(post.key, click.user, run_id)  # first, so its gates use this thread
            try:
                self._jobs.launch(flow, given, run_id=run_id)
            except UsageError:
                store.set_actor(post.key, "", "")
                raise
        store.change(post.key, self._cards.launched(post.card, flow, run_id, click.user))
        self._watcher.follow(run_id)

    def _has_begun(self, run_id: str) -> bool:
        """A server that was killed in a launch may have made the run, and not yet started it."""
        try:
            status = self._runs.get(run_id).summary().status
        except NotFound:
            return False
        if status == "interrupted":
            with suppress(Conflict):
                self._jobs.steer(api.resume_run, run_id)
        return True
