"""Where a run's files are on a box, and what state the run is in."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import msgspec

from saage.config import saage_home
from saage.errors import UsageError
from saage.files import remove, write_whole
from saage.remote.checkpoint_mirror import RUN, SNAPSHOT_LOG, Manifest, Mirror, Snapshot
from saage.remote.protocol import OVER, Placement, RunState
from saage.runs import effect_kinds, paths
from saage.runs.folder import RunFolder, runs_root
from saage.runs.history import History
from saage.runs.ledger import LedgerReader
from saage.runs.records import Effect, Retired, RunOpened, StepFinished
from saage.runs.run_list import read_info

_WORK = (
    effect_kinds.COMMAND,
    effect_kinds.MODEL,
    effect_kinds.TOOL,
    effect_kinds.ANSWER,
    effect_kinds.SAID,
    effect_kinds.ORDER,
)
_UNDOS = (b'{"cause":"undo"', b'{"cause":"redo"', b'{"written":')  # in the snapshots' log


def box_root() -> Path:
    return saage_home().parent


class HostedRun:
    """A run as the box has it: its files, its mirror, and the lock that its daemon holds."""

    def __init__(self, run_id: str) -> None:
        self.path = box_root() / "work" / run_id
        self.run = RunFolder(runs_root() / run_id)
        self.files = self.path / "files"
        self.config = self.path / "config.json"
        self.setup_log = self.path / "setup.log"
        self.set_up = self.path / "set-up"
        self.carried = self.path / "carried.json"  # the files that came with it from another box
        self._problem = self.path / "problem"
        self.mirrored = self.path / "mirrored"
        self._safe = self.path / "safe"  # holds the size of the ledger that is safe elsewhere
        self._lock_file = self.path / "keeper"  # locked by the daemon
        self._lock: int | None = None

    @classmethod
    def all(cls) -> list[HostedRun]:
        return [cls(file.parent.name) for file in sorted(box_root().glob("work/*/job.json"))]

    def placement(self) -> Placement | None:
        with suppress(FileNotFoundError):
            return msgspec.json.decode((self.path / "job.json").read_bytes(), type=Placement)
        return None

    def save(self, placement: Placement) -> None:
        write_whole(self.path / "job.json", msgspec.json.encode(placement))

    def path_of(self, name: str) -> Path:
        """Where a path of the mirror's listing is."""
        return self.run.path / name[len(RUN) :] if name.startswith(RUN) else self.path / name

    def mirror(self) -> Mirror:
        return Mirror(self.path / "mirror")

    def claim(self, *, wait: bool) -> None:
        """Lock the run for this process. A forked child keeps the lock."""
        if self._lock is not None:
            return
        self.path.mkdir(parents=True, exist_ok=True)
        if not wait and self.is_claimed():
            raise UsageError(f"run {self.run.id} is running on the remote machine")
        self._lock = os.open(self._lock_file, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def is_claimed(self) -> bool:
        with (
            suppress(FileNotFoundError),
            locked(self._lock_file, fcntl.LOCK_SH) as is_free,
        ):
            return not is_free
        return False

    def is_at_work(self) -> bool:
        """It has a daemon, or a command that outlived one."""
        return self.is_claimed() or bool(self.commands_running())

    def commands_running(self) -> list[str]:
        if not any(self.run.spool.glob("*")):
            return []
        from saage.engine.local_runs import commands_running

        return commands_running(self.run)

    def has_begun(self) -> bool:
        return any(isinstance(record, RunOpened) for record in LedgerReader(self.run))

    def is_ahead_of(self, checkpoint: Snapshot) -> bool:
        """Whether resuming from that checkpoint would repeat finished work or lose an undo."""
        if self._has_undone_since(checkpoint):
            return True
        history, lines = History(), self.mirror().ledger(checkpoint).count(b"\n")
        since = []
        for record in islice(history.follow(LedgerReader(self.run)), lines, None):
            if isinstance(record, Retired) and (record.since is not None or record.then):
                return True  # it would not know of a `--from` or a `--more`
            if isinstance(record, StepFinished) or (
                isinstance(record, Effect) and record.kind in _WORK
            ):
                since.append(record.path)
        if history.ended and history.ended.status == "cancelled":  # a resume wants no `finally`
            since = [path for path in since if paths.FINALLY not in path]
        return bool(since) or any(intent.kind == "command" for intent in history.intents.values())

    def _has_undone_since(self, checkpoint: Snapshot) -> bool:
        with suppress(FileNotFoundError), self.path_of(SNAPSHOT_LOG).open("rb") as log:
            held = self.mirror().listing(checkpoint).get(SNAPSHOT_LOG)
            log.seek(held.size if held else 0)
            return any(line.startswith(_UNDOS) for line in log)
        return False

    def record_last_changes(self) -> None:
        """Record a killed engine's last changes, while the files' times still show them."""
        if self.run.snapshots.exists():
            from saage.workspace.run_changes import recorded

            with suppress(OSError, UsageError):  # a full disk must not keep the results here
                recorded(self.run)

    @contextmanager
    def using_mirror(self) -> Iterator[Mirror]:
        """No object is pruned meanwhile."""
        with (self.path / "mirror.lock").open("a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            yield self.mirror()

    def prune_mirror(self) -> None:
        with suppress(OSError), locked(self.path / "mirror.lock", fcntl.LOCK_EX) as is_free:
            if is_free:
                self.mirror().prune()

    def note(self, problem: str) -> None:
        """Save a problem for `saage remote status` to show."""
        with suppress(OSError):
            write_whole(self._problem, problem.encode(errors="replace"))

    def forget_note(self, about: str = "") -> None:
        if text_of(self._problem).startswith(about):
            self._problem.unlink(missing_ok=True)

    def mark_copied(self, manifest: Manifest) -> None:
        """A copy of `manifest` is off the box. If it has all the run's work, the run is safe."""
        later, info = manifest.later, read_info(self.run)
        is_over = info is not None and info.status in OVER
        if later and not later.unsaved and is_over and not self.is_ahead_of(manifest.checkpoint):
            write_whole(self._safe, str(later.ledger_size).encode())

    def mark_uncopied(self) -> None:
        self._safe.unlink(missing_ok=True)

    def state(self) -> RunState:
        is_live, placement = self.is_claimed() or self.run.is_live(), self.placement()
        info, manifest = read_info(self.run), self.mirror().manifest()
        if info and info.status in ("interrupted", "failed"):
            info.commands_running = self.commands_running()
        size = self.run.ledger.stat().st_size if info else 0
        is_over = info is not None and info.status in OVER and not info.commands_running
        return RunState(
            run_id=self.run.id,
            placement_id=placement.placement_id if placement else "",
            info=info,
            is_live=is_live,
            is_safe=is_over and text_of(self._safe) == str(size),
            ledger_size=size,
            checkpoint_at=manifest.checkpoint.at if manifest else None,
            mirrored_at=float(text_of(self.mirrored) or 0) or None,
            problem=text_of(self._problem),
        )

    def clear(self) -> None:
        """Remove all of the run but the claim on it."""
        for path in (self.run.path, *self.path.iterdir()):
            if path != self._lock_file:
                remove(path, must=True)


@contextmanager
def locked(path: Path, how: int) -> Iterator[bool]:
    """Whether the lock could be had at once."""
    with path.open("r+") as file:
        try:
            fcntl.flock(file, how | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True


def text_of(path: Path) -> str:
    with suppress(FileNotFoundError):
        return path.read_text(errors="replace")
    return ""
