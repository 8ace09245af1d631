"""The list of runs, cached so that listing ten thousand reads only the few that changed."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Literal, NamedTuple

from msgspec.structs import astuple, replace

from saage.runs import paths
from saage.runs.folder import RunFolder, runs_root
from saage.runs.records import Failure
from saage.runs.run_list import OpenQuestions, RunInfo, read_error, read_info, read_knobs
from saage.server.replies import NotFound
from saage.spec.catalog import list_folder
from saage.values import as_text, head_and_tail

SWEEP_SECONDS = 2.0
_SEARCHED_CHARS = 2000  # of an error, and of each knob


class ListedRun(RunInfo, dict=True):
    """A row of the list. Fields that only some pages need are read on first use."""

    waits_for: Literal["", "answer", "message"] = ""  # the last is a chat between two turns

    @cached_property
    def statuses(self) -> tuple[str, ...]:
        """The statuses that it is listed under. One branch may wait while the others run."""
        if self.waits_for == "message":
            return ("idle",)
        is_both = self.waits_for and self.status == "running"
        return ("running", "waiting") if is_both else (self.status,)

    @cached_property
    def error(self) -> Failure | None:
        with suppress(OSError, ValueError):  # it was pruned or resumed a moment ago
            if self.status == "failed" and (error := read_error(self._folder)):
                return replace(error, message=head_and_tail(error.message, _SEARCHED_CHARS))
        return None

    @cached_property
    def words(self) -> str:
        """The text that a search matches against."""
        words = [self.run_id, self.flow, self.position, *self.statuses]
        if self.error:
            words += self.error.kind, self.error.message
        with suppress(OSError, ValueError):
            for name, value in read_knobs(self._folder).items():
                words.append(f"{name}={as_text(value)[:_SEARCHED_CHARS]}")
        return " ".join(words).lower()

    @property
    def _folder(self) -> RunFolder:
        return RunFolder(runs_root() / self.run_id)


class _Row(NamedTuple):
    stamp: tuple[int, int] | None  # of its ledger
    info: ListedRun | None  # None until the run has begun

    @property
    def may_change(self) -> bool:
        """Whether it can change with no new line in its ledger."""
        return self.info is None or self.info.status == "running" or bool(self.info.target)


class RunList:
    """Its methods block. Rows are replaced, never changed, so threads can share it."""

    def __init__(self) -> None:
        self._root = runs_root()
        self._rows: dict[str, _Row] = {}
        self._handed_over: list[str] = []
        self._scanning = threading.Lock()
        self._following = threading.Lock()
        self._questions: dict[object, OpenQuestions] = {}  # of the unfinished runs
        self._is_wanted = False
        self._remote_ids: set[str] = set()
        self._swept_at = -math.inf

    def folder(self, run_id: str) -> RunFolder:
        return RunFolder(self._root / run_id)

    def info(self, run_id: str) -> ListedRun:
        """The run's current state. Raises `NotFound` if there is no such run."""
        is_name = os.path.basename(run_id) == run_id and not run_id.startswith(".")
        info = self._read(run_id) if is_name and self._stamp(run_id) else None
        if is_name and (folder := self.folder(run_id)).is_remote and folder.is_live():
            self._remote_ids.add(run_id)
            if info is None:
                raise NotFound(f"run {run_id} was still being set up when last seen; try again")
        if info is None:
            raise NotFound(f"there is no run {run_id[:100]!r}")
        return info

    def newest_first(self) -> list[ListedRun]:
        """New and unfinished runs are up to date. An ended run's resume shows within seconds."""
        self._is_wanted = True
        infos = self.scanned()
        self._remote_ids.update(i.run_id for i in infos if i.target and i.status == "running")
        return infos

    def scanned(self) -> list[ListedRun]:
        """Like `newest_first`, but for background tasks: it triggers no refresh."""
        self._scan()
        infos = [row.info for row in list(self._rows.values()) if row.info]
        return sorted(infos, key=lambda info: info.started_at, reverse=True)

    def sweep_if_wanted(self) -> None:
        """Check ended runs for changes, if the list was requested since the last call."""
        if self._is_wanted:
            self._is_wanted = False
            self._sweep(list(self._rows))
            matching([info for _, info in list(self._rows.values()) if info], q="?")  # read ahead

    def take_remote_ids(self) -> set[str]:
        """The running remote runs that were asked about since the last call."""
        ids, self._remote_ids = self._remote_ids, set()
        return ids

    def ledger_bytes(self, run_id: str) -> int:
        return (self._stamp(run_id) or (0, 0))[0]

    @contextmanager
    def handing_over(self, run_id: str) -> Iterator[None]:
        """Show the run as running while its background process is starting."""
        self._handed_over.append(run_id)
        try:
            yield
        finally:
            self._handed_over.remove(run_id)
            self._read(run_id)

    def is_handed_over(self, run_id: str) -> bool:
        return run_id in self._handed_over

    def _scan(self) -> None:
        with self._scanning:
            names, rows = set(list_folder(self._root)), self._rows
            for name in set(rows) - names:
                del rows[name]
            if time.monotonic() - self._swept_at > 3 * SWEEP_SECONDS:
                self._sweep(names)
                return
            unfinished = [
                name
                for name, (_, info) in list(rows.items())
                if info is None or info.status in ("running", "waiting")
            ]
            for name in (*unfinished, *names.difference(rows)):
                self._read(name)

    def _sweep(self, names: Iterable[str]) -> None:
        for name in names:
            self._read(name)
        self._swept_at = time.monotonic()

    def _read(self, run_id: str) -> ListedRun | None:
        row, stamp = self._rows.get(run_id), self._stamp(run_id)
        if row is None or row.stamp != stamp or row.may_change:
            is_handed_over = self.is_handed_over(run_id)
            info = read_info(self.folder(run_id)) if stamp else None
            if info and info.status == "interrupted" and is_handed_over:
                info.status = "running"
            row = self._rows[run_id] = _Row(stamp, self._listed(info) if info else None)
        return row.info

    def _listed(self, info: RunInfo) -> ListedRun:
        listed = ListedRun(*astuple(info))
        key = info.run_id, info.started_at, info.target  # a run that moves loses its last lines
        with self._following:
            questions = self._questions.pop(key, None)
            if info.status in ("running", "waiting"):
                questions = questions or OpenQuestions(self.folder(info.run_id))
                if parts := questions.parts():
                    is_idle = all(part.startswith(paths.MESSAGE) for part in parts)
                    listed.waits_for = "message" if is_idle else "answer"
                self._questions[key] = questions
        if info.status == "interrupted":
            with suppress(OSError):  # its engine lived on after its last record
                last_alive = self.folder(info.run_id).heartbeat.stat().st_mtime
                listed.updated_at = max(info.updated_at, last_alive)
        return listed

    def _stamp(self, run_id: str) -> tuple[int, int] | None:
        try:
            found = os.stat(f"{self._root}/{run_id}/ledger.jsonl")
        except (OSError, ValueError):
            return None
        return found.st_size, found.st_mtime_ns


def matching(
    infos: list[ListedRun], status: str = "", flow: str = "", q: str = ""
) -> list[ListedRun]:
    """Each word of `q` must be in the id, flow, position, status, error or knobs."""
    if status:
        infos = [info for info in infos if status in info.statuses]
    if flow:
        infos = [info for info in infos if info.flow == flow]
    for word in q.lower().split()[:10]:
        infos = [info for info in infos if word in info.words]
    return infos
