"""A run that was handed off, as this machine knows it: where it is, and a copy of its ledger."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import filelock
import msgspec
from msgspec import Struct

from saage.errors import UsageError
from saage.files import write_whole
from saage.remote.checkpoint_mirror import (
    LOGS,
    SNAPSHOT_LOG,
    Manifest,
    Mirror,
    Wanted,
    files_under,
    is_in_place,
    stays_inside,
)
from saage.remote.protocol import (
    TAIL_BYTES,
    Connection,
    Gone,
    Placement,
    RunState,
    Say,
    Sync,
    Unreachable,
)
from saage.remote.s3 import Bucket, StorageError, storage_settings
from saage.remote.secrets import Needs
from saage.remote.ssh import connect
from saage.remote.targets import Target, all_targets
from saage.runs.folder import RunFolder

_HANDOFF_FILE = "handoff.json"

A = TypeVar("A")
T = TypeVar("T")

QUICK_SECONDS = 5


class Handoff(Struct, frozen=True):
    placement: Placement = msgspec.field(name="job")
    target: str
    needs: Needs
    at: float
    arrived_ns: int = 0  # on the box's clock; a file modified after this is the run's work
    repository: str | None = None  # on this machine
    refs: dict[str, str] = {}  # as they were sent, with HEAD
    sent_head: str | None = None  # which differs from HEAD under `--dirty commit`


def is_log(name: str) -> bool:
    """Whether this path of the mirror is one that a report needs."""
    return name.startswith(LOGS) or name == SNAPSHOT_LOG


class RemoteRun:
    def __init__(self, folder: RunFolder, handoff: Handoff | None = None) -> None:
        self.folder, self.id = folder, folder.id
        try:
            file = folder.remote / _HANDOFF_FILE
            self.handoff = handoff or msgspec.json.decode(file.read_bytes(), type=Handoff)
        except (OSError, msgspec.DecodeError) as error:
            raise UsageError(f"the record of run {self.id}'s handoff is damaged: {error}") from None

    @classmethod
    def all(cls) -> list[RemoteRun]:
        """Newest first."""
        runs = (cls(folder) for folder in RunFolder.all() if folder.is_remote)
        return sorted(runs, key=lambda run: run.handoff.at, reverse=True)

    @classmethod
    def find(cls, prefix: str | None) -> RemoteRun:
        if prefix is None:
            if runs := cls.all():
                return runs[0]
            raise UsageError("no run has been handed off yet; see `saage remote handoff --help`")
        if not (folder := RunFolder.find(prefix)).is_remote:
            raise UsageError(f"run {folder.id} ran on this machine; leave out `remote`")
        return cls(folder)

    @property
    def placement(self) -> Placement:
        return self.handoff.placement

    def save(self, handoff: Handoff) -> None:
        self.handoff = handoff
        is_new = not self.folder.is_remote
        place = self.folder.path / "remote-draft" if is_new else self.folder.remote
        place.mkdir(exist_ok=True)
        write_whole(place / _HANDOFF_FILE, msgspec.json.encode(handoff))
        write_whole(place / "target", handoff.target.encode())
        if is_new:
            place.rename(self.folder.remote)

    def mark_live(self, is_live: bool) -> None:
        if is_live:
            (self.folder.remote / "live").touch()
        else:
            (self.folder.remote / "live").unlink(missing_ok=True)

    def ledger_size(self) -> int:
        return _end_of(self.folder.ledger)[0]

    def target(self) -> Target:
        if (target := all_targets().get(self.handoff.target)) is None:
            self.mark_live(False)
            raise Gone(f"its target, {self.handoff.target}, is gone")
        return target

    def connect(self, say: Say, patience: int | None = None) -> AbstractContextManager[Connection]:
        return connect(self.target(), say, patience=patience)

    @contextmanager
    def mirror(self) -> Iterator[Mirror]:
        with filelock.FileLock(self.folder.remote / "mirror.lock"):
            yield Mirror(self.folder.remote / "mirror")

    def sync(self, connection: Connection, *, with_logs: bool = False) -> RunState:
        """Bring the copy of the ledger up to date."""
        logs = self._log_sizes() if with_logs else None
        with filelock.FileLock(self.folder.remote / "ledger.lock"):
            size, tail = _end_of(self.folder.ledger)
            request = Sync(self.placement, size, hashlib.sha256(tail).hexdigest(), logs)
            try:
                state = connection.ask(request, RunState)
            except Gone:
                self.mark_live(False)
                raise
            if state.info is not None:
                with self.folder.ledger.open("ab") as ledger:
                    ledger.truncate(connection.receive(int))
                    ledger.writelines(connection.receive_stream())
                while name := connection.receive(str):
                    if not (is_log(name) and stays_inside(name)):
                        raise UsageError(f"the remote machine sent a log with the name {name!r}")
                    write_whole(self._log_file(name), connection.receive_stream(), durable=False)
        self.mark_live(state.status in ("running", "preparing"))
        return state

    def _log_file(self, name: str) -> Path:
        place = self.folder.remote if name == SNAPSHOT_LOG else self.folder.logs
        return place / name.split("/", 2)[2]

    def _log_sizes(self) -> dict[str, int]:
        names = (SNAPSHOT_LOG, *(LOGS + name for name in os.listdir(self.folder.logs)))
        return {
            name: file.stat().st_size for name in names if (file := self._log_file(name)).exists()
        }

    def recover(self, mirror: Mirror, say: Say, *, only: Wanted | None = is_log) -> Manifest | None:
        """For an unreachable machine: use the newer of the bucket's mirror and the last fetch."""
        manifest = mirror.manifest()
        if settings := storage_settings():
            manifest = (
                self._download(Bucket(settings, self.placement), mirror, say, only) or manifest
            )
        if manifest is not None:
            self.copy_from(mirror, manifest)
        return manifest

    def _download(
        self, bucket: Bucket, mirror: Mirror, say: Say, only: Wanted | None
    ) -> Manifest | None:
        here = mirror.manifest()
        while (manifest := bucket.manifest()) is not None:
            if here and here.placement_id == manifest.placement_id and _age(here) >= _age(manifest):
                break
            try:
                mirror.pull(manifest, bucket.objects, only)
            except StorageError:
                if bucket.manifest() == manifest:
                    raise
                say("the mirror changed while it was being read; reading it again")
                continue
            if only is None:
                mirror.publish(manifest)
                mirror.prune()
            return manifest
        return None

    def copy_from(self, mirror: Mirror, manifest: Manifest) -> None:
        """Copy a mirror's ledger and logs into the run's folder, unless its ledger is later."""
        with filelock.FileLock(self.folder.remote / "ledger.lock"):
            is_later = manifest.latest.ledger_size > self.ledger_size()
            if is_later and manifest.placement_id == self.placement.placement_id:
                write_whole(self.folder.ledger, mirror.ledger(manifest.latest))
            for name, entry in files_under(mirror.listing(manifest.latest), "").items():
                if is_log(name) and not is_in_place(entry, self._log_file(name)):
                    mirror.write_file(entry, self._log_file(name))


def _age(manifest: Manifest) -> tuple[float, float]:
    return manifest.checkpoint.at, manifest.latest.at


def _end_of(ledger: Path) -> tuple[int, bytes]:
    with suppress(FileNotFoundError), ledger.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - TAIL_BYTES, 0))
        return size, file.read()
    return 0, b""


def in_parallel(work: Callable[[A], T], items: Sequence[A]) -> list[T]:
    with ThreadPoolExecutor(8) as pool:  # sshd drops logins beyond ten at a time
        return list(pool.map(work, items))


def refresh(
    run: RemoteRun, say: Say, *, with_logs: bool = False, patience: int | None = None
) -> RunState | Unreachable:
    """Update the copy of the ledger: from the box, or else from the mirror."""
    try:
        with run.connect(say, patience) as connection:
            return run.sync(connection, with_logs=with_logs)
    except Unreachable as error:
        with run.mirror() as mirror:
            run.recover(mirror, say)
        return error


def refresh_quickly(run_ids: Iterable[str], say: Say) -> dict[str, UsageError | None]:
    """Refresh several runs at once, with a short timeout. Returns each run's error, if any."""

    def update(run_id: str) -> UsageError | None:
        try:
            outcome = refresh(RemoteRun.find(run_id), say, patience=QUICK_SECONDS)
        except UsageError as error:
            return error
        return outcome if isinstance(outcome, Unreachable) else None

    ids = list(run_ids)
    return dict(zip(ids, in_parallel(update, ids), strict=True))
