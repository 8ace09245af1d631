"""Posts and updates the cards that are due, as fast as the service allows."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable

from saage.server.chat_apps.interface import ChatApp, Posted, RateLimited, Refused
from saage.server.chat_apps.store import Post, Store

_LONGEST_PAUSE_SECONDS = 600
_MOST_REFUSALS = 12  # over about half an hour


class Sender:
    def __init__(self, app: ChatApp, store: Store, log: Callable[[str], None]) -> None:
        self._app, self._store, self._log = app, store, log
        self._posts: deque[float] = deque(maxlen=app.rate[0])  # when the latest ones were sent
        self._updates: deque[float] = deque(maxlen=app.rate[0])
        self._refusals: Counter[str] = Counter()
        self._not_before: dict[str, float] = {}
        self._outages = 0

    def send_due(self) -> None:
        while post := next(filter(self._may_go, self._store.due()), None):
            try:
                self._send(post)
                self._outages = 0
            except RateLimited as limit:
                time.sleep(limit.seconds)
            except Refused as refusal:
                self._put_off(post, refusal)
            except Exception as error:
                if not self._outages:
                    self._log(f"a card was not sent, and will be tried again: {error}")
                time.sleep(min(2**self._outages, 60))
                self._outages += 1

    def _may_go(self, post: Post) -> bool:
        now, (most, seconds) = time.monotonic(), self._app.rate
        latest = self._updates if post.message else self._posts
        has_room = len(latest) < most or now - latest[0] > seconds
        return has_room and now >= self._not_before.get(post.key, now)

    def _send(self, post: Post) -> None:
        (self._updates if post.message else self._posts).append(time.monotonic())
        if post.message:
            self._app.update(post.key, post.card, post.message)
            self._store.sent(post.key, Posted(post.message, post.posted_at), post.card)
        else:
            self._store.trying(post.key)
            posted = self._app.post(post.key, post.card, post.thread, post.tried_at)
            # An earlier try may have got through, with an earlier card.
            self._store.sent(post.key, posted, None if post.tried_at else post.card)

    def _put_off(self, post: Post, refusal: Refused) -> None:
        """Retry later, so that it blocks no other post. An open gate's card is never dropped."""
        count = self._refusals[post.key] = self._refusals[post.key] + 1
        self._not_before[post.key] = time.monotonic() + min(2**count, _LONGEST_PAUSE_SECONDS)
        if count == 1:
            self._log(f"error: {refusal}; it will be tried again")
        elif count >= _MOST_REFUSALS and not post.is_open:
            self._store.give_up(post.key)
            self._log(f"error: {refusal}; it is dropped")
