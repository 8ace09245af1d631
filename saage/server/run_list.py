"""Every run's one line, kept so that listing ten thousand runs reads only the few that moved."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from saage.runs.folder import RunFolder, runs_root
from saage.runs.run_info import RunInfo, read_info
from saage.server.replies import NotFound
from saage.spec.catalog import list_folder

SWEEP_SECONDS = 2.0


class _Entry(NamedTuple):
    stamp: tuple[int, int] | None  # of its ledger
    info: RunInfo | None  # None until the run has begun

    @property
    def may_change(self) -> bool:
        """Whether it can change with no new line in its ledger."""
        return self.info is None or self.info.status == "running" or bool(self.info.target)


class Listing:
    """Its methods block. Entries are replaced whole, so threads may share it."""

    def __init__(self) -> None:
        self._root = runs_root()
        self._entries: dict[str, _Entry] = {}
        self._handed_over: list[str] = []
        self._scanning = threading.Lock()
        self._is_wanted = False
        self._away: set[str] = set()
        self._swept_at = -math.inf

    def folder(self, run_id: str) -> RunFolder:
        return RunFolder(self._root / run_id)

    def info(self, run_id: str) -> RunInfo:
        """As the run stands now."""
        is_name = os.path.basename(run_id) == run_id and not run_id.startswith(".")
        info = self._read(run_id) if is_name and self._stamp(run_id) else None
        if is_name and (folder := self.folder(run_id)).is_remote and folder.is_live():
            self._away.add(run_id)
            if info is None:
                raise NotFound(f"run {run_id} was still being set up when last seen; try again")
        if info is None:
            raise NotFound(f"there is no run {run_id[:100]!r}")
        return info

    def newest_first(self) -> list[RunInfo]:
        """New and unfinished runs as they stand now; an ended one that was resumed, in seconds."""
        self._is_wanted = True
        infos = self.scanned()
        self._away.update(i.run_id for i in infos if i.target and i.status == "running")
        return infos

    def scanned(self) -> list[RunInfo]:
        """The same, for the server's own use: it does not count as someone asking."""
        self._scan()
        infos = [entry.info for entry in list(self._entries.values()) if entry.info]
        return sorted(infos, key=lambda info: info.started_at, reverse=True)

    def sweep_if_wanted(self) -> None:
        """Look for ended runs that have moved, for as long as someone is asking."""
        if self._is_wanted:
            self._is_wanted = False
            self._sweep(list(self._entries))

    def take_away(self) -> set[str]:
        """The runs at work on other machines that were asked about since the last call."""
        away, self._away = self._away, set()
        return away

    def ledger_bytes(self, run_id: str) -> int:
        return (self._stamp(run_id) or (0, 0))[0]

    @contextmanager
    def handing_over(self, run_id: str) -> Iterator[None]:
        """Between this process and the job's own, a run has no owner; it is not interrupted."""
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
            names, entries = set(list_folder(self._root)), self._entries
            for name in set(entries) - names:
                del entries[name]
            if time.monotonic() - self._swept_at > 3 * SWEEP_SECONDS:
                self._sweep(names)
                return
            unfinished = [
                name
                for name, (_, info) in list(entries.items())
                if info is None or info.status in ("running", "waiting")
            ]
            for name in (*unfinished, *names.difference(entries)):
                self._read(name)

    def _sweep(self, names: Iterable[str]) -> None:
        for name in names:
            self._read(name)
        self._swept_at = time.monotonic()

    def _read(self, run_id: str) -> RunInfo | None:
        entry, stamp = self._entries.get(run_id), self._stamp(run_id)
        if entry is None or entry.stamp != stamp or entry.may_change:
            is_handed_over = self.is_handed_over(run_id)
            info = read_info(self.folder(run_id)) if stamp else None
            if info and info.status == "interrupted" and is_handed_over:
                info = replace(info, status="running")
            entry = self._entries[run_id] = _Entry(stamp, info)
        return entry.info

    def _stamp(self, run_id: str) -> tuple[int, int] | None:
        try:
            found = os.stat(f"{self._root}/{run_id}/ledger.jsonl")
        except (OSError, ValueError):
            return None
        return found.st_size, found.st_mtime_ns


def matching(infos: list[RunInfo], status: str = "", flow: str = "", q: str = "") -> list[RunInfo]:
    """`q` is searched for in the id, the flow's name and the position."""
    if status:
        infos = [info for info in infos if info.status == status]
    if flow:
        infos = [info for info in infos if info.flow == flow]
    for word in q.lower().split()[:10]:
        infos = [i for i in infos if word in f"{i.run_id} {i.flow} {i.position}".lower()]
    return infos
