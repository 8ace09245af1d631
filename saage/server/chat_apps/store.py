"""A database of one channel's incoming events and saage's posts. It survives restarts."""

from __future__ import annotations

import hashlib
import sqlite3
import threading
import time
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from saage.server.chat_apps.interface import Card, Event, Posted

Kind = Literal["gate", "question", "message", "more", "proposal", "note"]

# Feishu undoes an update of a card that comes before the click's acknowledgement.
_ACKNOWLEDGED_SECONDS = 0.1

_SCHEMA = """
CREATE TABLE IF NOT EXISTS events (id TEXT PRIMARY KEY, body BLOB, at REAL, is_begun DEFAULT 0);
CREATE INDEX IF NOT EXISTS pending ON events (at) WHERE body IS NOT NULL;
CREATE TABLE IF NOT EXISTS posts (
    key TEXT PRIMARY KEY, kind TEXT, card BLOB, thread TEXT, run TEXT, subject TEXT, is_open,
    user TEXT, message TEXT, posted_at REAL, tried_at REAL, is_due DEFAULT 1
);
CREATE INDEX IF NOT EXISTS by_run ON posts (run);
CREATE INDEX IF NOT EXISTS by_thread ON posts (thread);
CREATE INDEX IF NOT EXISTS by_message ON posts (message);
CREATE INDEX IF NOT EXISTS due ON posts (is_due);
CREATE TABLE IF NOT EXISTS first_start (at REAL);
"""


class Post(Struct):
    """A message that saage has posted, or is about to post."""

    key: str
    kind: Kind
    card: Card  # what it should show
    thread: str = ""
    run: str = ""
    subject: str = ""  # a gate's or question's id, or a proposed launch as JSON
    is_open: bool = False  # it is still waiting for an answer
    user: str = ""  # who has answered it from here
    message: str = ""  # its id, once it is known to be posted
    posted_at: float = 0
    tried_at: float | None = None  # the first try to post it

    @property
    def replies_to(self) -> str:
        return self.thread or self.message


def key_for(*parts: object) -> str:
    """A stable key, so that a restart never posts the same message twice."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Store:
    """Threads may share it."""

    def __init__(self, file: Path) -> None:
        self._lock = threading.Lock()
        self._database = sqlite3.connect(file, 30, isolation_level=None, check_same_thread=False)
        self._database.row_factory = sqlite3.Row
        self._database.executescript(_SCHEMA)
        self._rows("INSERT OR IGNORE INTO first_start (rowid, at) VALUES (1, ?)", time.time())
        self.first_start: float = self._rows("SELECT at FROM first_start")[0]["at"]

    def receive(self, event: Event) -> None:
        row = event.id, msgspec.json.encode(event), time.time()
        self._rows("INSERT OR IGNORE INTO events (id, body, at) VALUES (?, ?, ?)", *row)

    def pending(self) -> list[Event]:
        query = "SELECT body FROM events WHERE body IS NOT NULL AND at NOT BETWEEN ? AND ?"
        now = time.time()  # the clock may have been set back since
        rows = self._rows(f"{query} ORDER BY at", now - _ACKNOWLEDGED_SECONDS, now + 1)
        return [msgspec.json.decode(row["body"], type=Event) for row in rows]

    def begin(self, event: Event) -> bool:
        """Mark the event as begun. Returns False if a server began it before, and then stopped."""
        is_begun = self._rows("SELECT is_begun FROM events WHERE id = ?", event.id)[0][0]
        self._rows("UPDATE events SET is_begun = 1 WHERE id = ?", event.id)
        return not is_begun

    def finish(self, event: Event) -> None:
        self._rows("UPDATE events SET body = NULL WHERE id = ?", event.id)

    def add(self, post: Post) -> None:
        """Does nothing if the key exists already."""
        row = msgspec.structs.asdict(post) | {"card": msgspec.json.encode(post.card)}
        marks = ", ".join("?" * len(row))
        query = f"INSERT OR IGNORE INTO posts ({', '.join(row)}) VALUES ({marks})"
        self._rows(query, *row.values())

    def change(self, key: str, card: Card, *, is_open: bool = False) -> None:
        """Replace a post's card. A post that is closed before it was sent is never sent."""
        self._rows(
            "UPDATE posts SET card = ?, is_open = ?, is_due = ? OR tried_at IS NOT NULL"
            " WHERE key = ?",
            *(msgspec.json.encode(card), is_open, is_open, key),
        )

    def set_actor(self, key: str, user: str, run: str) -> None:
        self._rows("UPDATE posts SET user = ?, run = ? WHERE key = ?", user, run, key)

    def get(self, key: str) -> Post | None:
        return next(iter(self._posts("key = ?", key)), None)

    def open_posts(self, run: str) -> list[Post]:
        return self._posts("run = ? AND is_open", run)

    def launch_of(self, run: str) -> Post | None:
        return next(iter(self._posts("run = ? AND kind = 'proposal'", run)), None)

    def latest_of(self, run: str) -> Post | None:
        where = "run = ? AND message != '' ORDER BY posted_at DESC LIMIT 1"
        return next(iter(self._posts(where, run)), None)

    def in_thread(self, thread: str) -> list[Post]:
        """The thread's posts that belong to a run, oldest first."""
        where = "(thread = ? OR message = ?) AND +run != '' ORDER BY rowid"
        return self._posts(where, thread, thread)

    def runs(self) -> set[str]:
        return {row["run"] for row in self._rows("SELECT DISTINCT run FROM posts WHERE run != ''")}

    def due(self) -> list[Post]:
        """Receipts and replies come before new threads, since someone is looking at them."""
        return self._posts("is_due = 1 ORDER BY message = '' AND thread = '', rowid")

    def trying(self, key: str) -> None:
        query = "UPDATE posts SET tried_at = ? WHERE key = ? AND tried_at IS NULL"
        self._rows(query, time.time(), key)

    def sent(self, key: str, posted: Posted, shown: Card | None) -> None:
        """It stays due if its card has changed meanwhile, or if what it shows is unknown."""
        query = "UPDATE posts SET message = ?, posted_at = ?, is_due = card != ? WHERE key = ?"
        self._rows(query, *posted, msgspec.json.encode(shown), key)

    def give_up(self, key: str) -> None:
        self._rows("UPDATE posts SET is_due = 0 WHERE key = ?", key)

    def _posts(self, where: str, *values: object) -> list[Post]:
        rows = self._rows(f"SELECT * FROM posts WHERE {where}", *values)
        fields = ({**row, "card": msgspec.json.decode(row["card"])} for row in rows)
        return [msgspec.convert(each, Post, strict=False) for each in fields]

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._database.execute(query, values).fetchall()
