"""A database of all trigger events and their outcomes, shared by all of a user's servers.

Events are kept when their runs are pruned, so they are never run twice.
"""

from __future__ import annotations

import hashlib
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from saage.config import saage_home

State = Literal["pending", "started", "skipped", "dropped"]

_SCHEMA = """
CREATE TABLE IF NOT EXISTS events (
    run_id TEXT PRIMARY KEY, source TEXT, state TEXT, knobs BLOB,
    failures INTEGER DEFAULT 0, not_before REAL DEFAULT 0
);
CREATE INDEX IF NOT EXISTS by_state ON events (source, state);
CREATE TABLE IF NOT EXISTS marks (name TEXT PRIMARY KEY, value REAL);
"""


class Pending(NamedTuple):
    run_id: str
    knobs: bytes  # JSON
    failures: int


def triggers_folder() -> Path:
    return saage_home() / "triggers"


def run_id_for(trigger: str, key: str) -> str:
    """The same event always names the same run, and the engine makes a run only once."""
    return f"{trigger}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"


def prepare() -> None:
    saage_home().mkdir(mode=0o700, parents=True, exist_ok=True)
    triggers_folder().mkdir(mode=0o700, exist_ok=True)
    with _transaction() as database:
        database.executescript(_SCHEMA)


def add(trigger: str, run_id: str, knobs: bytes | None, *, replaces: bool = False) -> bool:
    """Returns whether the event is new. With no knobs, it is recorded as skipped."""
    with _transaction() as database:
        row = (run_id, trigger, "skipped" if knobs is None else "pending", knobs)
        insert = "INSERT OR IGNORE INTO events (run_id, source, state, knobs) VALUES (?, ?, ?, ?)"
        is_new = database.execute(insert, row).rowcount == 1
        if is_new and replaces:
            database.execute(
                "UPDATE events SET state = 'skipped', knobs = NULL"
                " WHERE source = ? AND state = 'pending' AND failures > 0",
                (trigger,),
            )
        return is_new


def next_pending(trigger: str) -> Pending | None:
    rows = _rows(
        "SELECT run_id, knobs, failures FROM events"
        " WHERE source = ? AND state = 'pending' AND not_before <= ? ORDER BY rowid LIMIT 1",
        trigger,
        time.time(),
    )
    return Pending(*rows[0]) if rows else None


def has_waiting(trigger: str) -> bool:
    query = "SELECT 1 FROM events WHERE source = ? AND state = 'pending' AND failures = 0 LIMIT 1"
    return bool(_rows(query, trigger))


def latest_runs(trigger: str, most: int) -> list[str]:
    query = "SELECT run_id FROM events WHERE source = ? AND state = 'started' ORDER BY rowid DESC"
    return [run_id for (run_id,) in _rows(f"{query} LIMIT ?", trigger, most)]


def is_pending(run_id: str) -> bool:
    return bool(_rows("SELECT 1 FROM events WHERE run_id = ? AND state = 'pending'", run_id))


def settle(run_id: str, state: State) -> None:
    """An event that has started its run keeps that state."""
    query = "UPDATE events SET state = ?, knobs = NULL WHERE run_id = ? AND state != 'started'"
    _rows(query, state, run_id)


def postpone(run_id: str, seconds: float) -> None:
    query = "UPDATE events SET failures = failures + 1, not_before = ? WHERE run_id = ?"
    _rows(query, time.time() + seconds, run_id)


def retry_now() -> None:
    _rows("UPDATE events SET not_before = 0 WHERE state = 'pending' AND not_before > 0")


def mark(name: str, first: float) -> float:
    """A time that is kept across restarts; `first` if it has none yet."""
    _rows("INSERT OR IGNORE INTO marks VALUES (?, ?)", name, first)
    return float(_rows("SELECT value FROM marks WHERE name = ?", name)[0][0])


def advance(name: str, value: float) -> bool:
    """Move the mark forward. If two servers try, only one gets True."""
    with _transaction() as database:
        query = "UPDATE marks SET value = ? WHERE name = ? AND value < ?"
        return database.execute(query, (value, name, value)).rowcount == 1


def _rows(query: str, *values: object) -> list[Any]:
    with _transaction() as database:
        return database.execute(query, values).fetchall()


@contextmanager
def _transaction() -> Iterator[sqlite3.Connection]:
    path = triggers_folder() / "events.sqlite"
    with (
        closing(sqlite3.connect(path, timeout=30, isolation_level="IMMEDIATE")) as database,
        database,
    ):
        yield database
