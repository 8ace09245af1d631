"""The list of runs, cached so that listing ten thousand reads only the few that changed."""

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
from saage.runs.run_list import RunInfo, read_info
from saage.server.replies import NotFound
from saage.spec.catalog import list_folder

SWEEP_SECONDS = 2.0


class _Row(NamedTuple):
    stamp: tuple[int, int] | None  # of its ledger
    info: RunInfo | None  # None until the run has begun

    @property
    def may_change(self) -> bool:
        """Whether it can change with no new line in its ledger."""
        return self.info is None or self.info.status == "running" or bool(self.info.target)


class RunList:
    """Its methods block. Rows are replaced whole, so threads may share it."""

    def __init__(self) -> None:
        self._root = runs_root()
        self._rows: dict[str, _Row] = {}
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
        """New and unfinished runs are up to date. An ended run's resume shows within seconds."""
        self._is_wanted = True
        infos = self.scanned()
        self._away.update(i.run_id for i in infos if i.target and i.status == "running")
        return infos

    def scanned(self) -> list[RunInfo]:
        """The same, for the server's own use: it does not count as someone asking."""
        self._scan()
        infos = [row.info for row in list(self._rows.values()) if row.info]
        return sorted(infos, key=lambda info: info.started_at, reverse=True)

    def sweep_if_wanted(self) -> None:
        """Look for ended runs that have changed, for as long as someone is asking."""
        if self._is_wanted:
            self._is_wanted = False
            self._sweep(list(self._rows))

    def take_away(self) -> set[str]:
        """The running remote runs that were asked about since the last call."""
        away, self._away = self._away, set()
        return away

    def ledger_bytes(self, run_id: str) -> int:
        return (self._stamp(run_id) or (0, 0))[0]

    @contextmanager
    def handing_over(self, run_id: str) -> Iterator[None]:
        """Show the run as running while it passes to its own process and has no owner."""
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

    def _read(self, run_id: str) -> RunInfo | None:
        row, stamp = self._rows.get(run_id), self._stamp(run_id)
        if row is None or row.stamp != stamp or row.may_change:
            is_handed_over = self.is_handed_over(run_id)
            info = read_info(self.folder(run_id)) if stamp else None
            if info and info.status == "interrupted" and is_handed_over:
                info = replace(info, status="running")
            row = self._rows[run_id] = _Row(stamp, info)
        return row.info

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
