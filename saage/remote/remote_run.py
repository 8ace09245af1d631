"""A run that was handed off, as this machine knows it: where it is, and a copy of its ledger."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import filelock
import msgspec
from msgspec import Struct

from saage.errors import UsageError
from saage.files import write_whole
from saage.remote.connection import Gone, Say, Wire
from saage.remote.mirror import RUN, Manifest, Mirror, files_under, is_in_place, stays_inside
from saage.remote.protocol import TAIL_BYTES, Job, Look, Standing
from saage.remote.s3 import Bucket, StorageError, storage_settings
from saage.remote.secrets import Needs
from saage.remote.ssh import connect
from saage.remote.targets import Target, all_targets
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.result import RunResult

_STATE = "handoff.json"


class Handoff(Struct, frozen=True):
    job: Job
    target: str
    needs: Needs
    at: float
    arrived_ns: int = 0  # on the box's clock; a file modified after this is the run's work
    repository: str | None = None  # on this machine
    refs: dict[str, str] = {}  # as they were sent, with HEAD
    sent_head: str | None = None  # which differs from HEAD under `--dirty commit`


class RemoteRun:
    def __init__(self, folder: RunFolder, handoff: Handoff | None = None) -> None:
        self.folder, self.id = folder, folder.id
        try:
            state = folder.remote / _STATE
            self.handoff = handoff or msgspec.json.decode(state.read_bytes(), type=Handoff)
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
    def job(self) -> Job:
        return self.handoff.job

    def save(self, handoff: Handoff) -> None:
        self.handoff = handoff
        is_new = not self.folder.is_remote
        place = self.folder.path / "remote-draft" if is_new else self.folder.remote
        place.mkdir(exist_ok=True)
        write_whole(place / _STATE, msgspec.json.encode(handoff))
        write_whole(place / "target", handoff.target.encode())
        if is_new:
            place.rename(self.folder.remote)

    def mark_live(self, is_live: bool) -> None:
        if is_live:
            (self.folder.remote / "live").touch()
        else:
            (self.folder.remote / "live").unlink(missing_ok=True)

    def result(self) -> RunResult:
        """As it was last seen."""
        return RunResult.of(History.read(self.folder), live=self.folder.is_live())

    def target(self) -> Target:
        if (target := all_targets().get(self.handoff.target)) is None:
            self.mark_live(False)
            raise Gone(f"its target, {self.handoff.target}, is gone")
        return target

    def connect(self, say: Say, patience: int | None = None) -> AbstractContextManager[Wire]:
        return connect(self.target(), say, patience=patience)

    @contextmanager
    def mirror(self) -> Iterator[Mirror]:
        with filelock.FileLock(self.folder.remote / "mirror.lock"):
            yield Mirror(self.folder.remote / "mirror")

    def look(self, wire: Wire, *, with_logs: bool = False) -> Standing:
        """Bring the copy of the ledger up to date."""
        logs = {f.name: f.stat().st_size for f in self.folder.logs.iterdir()} if with_logs else None
        with filelock.FileLock(self.folder.remote / "ledger.lock"):
            size, tail = _end_of(self.folder.ledger)
            wire.send(Look(self.job, size, hashlib.sha256(tail).hexdigest(), logs))
            try:
                standing = wire.receive(Standing)
            except Gone:
                self.mark_live(False)
                raise
            if standing.info is not None:
                with self.folder.ledger.open("ab") as ledger:
                    ledger.truncate(wire.receive(int))
                    ledger.writelines(wire.inflow())
                while name := wire.receive(str):
                    if "/" in name or not stays_inside(name):
                        raise UsageError(f"the box sent a log with the name {name!r}")
                    with (self.folder.logs / name).open("wb") as log:
                        log.writelines(wire.inflow())
        self.mark_live(standing.status in ("running", "preparing"))
        return standing

    def recover(self, mirror: Mirror, say: Say, *, whole: bool) -> Manifest | None:
        """With no box to ask: the newer of the bucket's mirror and the last fetch."""
        manifest = mirror.manifest()
        if settings := storage_settings():
            manifest = self._download(Bucket(settings, self.job), mirror, say, whole) or manifest
        if manifest is not None:
            self.show(mirror, manifest)
        return manifest

    def _download(self, bucket: Bucket, mirror: Mirror, say: Say, whole: bool) -> Manifest | None:
        here = mirror.manifest()
        while (manifest := bucket.manifest()) is not None:
            if here and here.stint == manifest.stint and _age(here) >= _age(manifest):
                break
            try:
                mirror.pull(manifest, bucket.objects, "" if whole else f"{RUN}logs/")
            except StorageError:
                if bucket.manifest() == manifest:
                    raise
                say("the mirror moved on while it was being read; reading it again")
                continue
            if whole:
                mirror.publish(manifest)
                mirror.prune()
            return manifest
        return None

    def show(self, mirror: Mirror, manifest: Manifest) -> None:
        """Let `runs` and `report` see a mirror's ledger, unless they know a later one."""
        with filelock.FileLock(self.folder.remote / "ledger.lock"):
            is_later = manifest.latest.ledger_size > _end_of(self.folder.ledger)[0]
            if is_later and manifest.stint == self.job.stint:
                write_whole(self.folder.ledger, mirror.ledger(manifest.latest))
            for name, entry in files_under(mirror.listing(manifest.latest), f"{RUN}logs/").items():
                if not is_in_place(entry, self.folder.logs / name):
                    mirror.write_file(entry, self.folder.logs / name)


def _age(manifest: Manifest) -> tuple[float, float]:
    return manifest.checkpoint.at, manifest.latest.at


def _end_of(ledger: Path) -> tuple[int, bytes]:
    with suppress(FileNotFoundError), ledger.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - TAIL_BYTES, 0))
        return size, file.read()
    return 0, b""
