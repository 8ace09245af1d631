"""A run's folder: the paths of its files, and the lock that gives it one owner."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from saage.config import saage_home
from saage.errors import UsageError, did_you_mean
from saage.files import sync
from saage.runs.inbox import Inbox

_RUN_ID = re.compile(r"[A-Za-z0-9][\w.-]{0,99}", re.ASCII)
# Long enough to outlast another process that is only checking the lock.
_LOCK_PATIENCE = 0.5


class _Child:
    """A path inside the run's folder. It is built on use, since listing runs needs few of them."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: RunFolder, owner: type) -> Path:
        return folder.path / self._name


class RunFolder:
    ledger = _Child("ledger.jsonl")
    logs = _Child("logs")  # masked output that is too long for the ledger
    definition = _Child("definition")  # copies of the flow's files
    spares = _Child("spares")  # closed worktrees, which only the same engine can reuse
    heartbeat = _Child("heartbeat")  # its mtime is when an engine was last alive
    remote = _Child("remote")  # exists if the run is on another machine; the ledger is then a copy
    # These may contain secrets, so they are never served.
    spool = _Child("spool")  # unmasked output of running commands, until there is a masked copy
    protected = _Child("protected")  # copies of protected files, while a step needs them
    snapshots = _Child("snapshots")  # the workspace's files over time

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = path.name

    @property
    def inbox(self) -> Inbox:
        return Inbox(self.path / "inbox")

    @property
    def is_remote(self) -> bool:
        return os.path.exists(os.path.join(self.path, "remote"))

    @classmethod
    def create(cls, run_id: str | None = None, root: Path | None = None) -> RunFolder:
        if run_id is not None and not _RUN_ID.fullmatch(run_id):
            raise UsageError(f"run id {run_id!r} must be up to 100 letters, digits, '.', '_', '-'")
        root = root or runs_root()
        folder = cls(root / (run_id or os.urandom(5).hex()))
        try:
            root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            root.mkdir(mode=0o700, exist_ok=True)
            folder.create_subfolders()
        except OSError as error:
            raise UsageError(
                f"cannot create the run's folder: {error}. Set SAAGE_HOME to a folder with space."
            ) from None
        return folder

    def create_subfolders(self) -> None:
        """Create any missing folders, since copying a run often drops the empty ones."""
        for path in (self.path, self.logs, self.spool, self.inbox.path):
            path.mkdir(mode=0o700, exist_ok=True)

    @classmethod
    def find(cls, prefix: str) -> RunFolder:
        """The run with this id, or the only one whose id starts so."""
        if _RUN_ID.fullmatch(prefix) and (runs_root() / prefix).is_dir():
            return cls(runs_root() / prefix)
        everything = cls.all()
        found = [folder for folder in everything if prefix and folder.id.startswith(prefix)]
        if len(found) == 1:
            return found[0]
        if found:
            some = ", ".join(sorted(folder.id for folder in found)[:5])
            raise UsageError(f"'{prefix}' matches {len(found)} runs ({some}); give more of the id")
        hint = did_you_mean(prefix, (folder.id for folder in everything))
        raise UsageError(
            f"there is no run '{prefix}'{hint}", cli="" if hint else "; `saage runs` lists them"
        )

    @classmethod
    def all(cls) -> list[RunFolder]:
        if not runs_root().is_dir():
            return []
        with os.scandir(runs_root()) as entries:
            return [cls(Path(entry)) for entry in entries if entry.is_dir()]

    @contextmanager
    def owned(self, patience: float = _LOCK_PATIENCE) -> Iterator[None]:
        """Lock the run. The system releases the lock if this process dies."""
        lock = filelock.FileLock(self.path / "lock", thread_local=False)
        try:
            lock.acquire(timeout=patience, poll_interval=0.02)
        except filelock.Timeout:
            raise RunIsLive(
                f"run {self.id} is running in another process. ",
                cli=f"Follow it with `saage logs -f {self.id}`, "
                f"or stop it with `saage cancel {self.id}`.",
                web="Wait for it to stop, or cancel it.",
            ) from None
        try:
            yield
        finally:
            lock.release()

    def is_live(self) -> bool:
        if self.is_remote:
            return (self.remote / "live").exists()  # as of the last contact with its machine
        if sys.platform != "win32":
            import fcntl

            # A shared lock, so that two concurrent checks do not mistake each other for an engine.
            with suppress(OSError), open(self.path / "lock", "rb") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return True
                return False
        try:
            with self.owned(patience=0):
                return False
        except RunIsLive:
            return True

    def copy_of(self, path: Path, flow_dir: Path) -> Path:
        """Where the run keeps a file of its definition."""
        if path.is_relative_to(flow_dir):
            return self.definition / path.relative_to(flow_dir)
        return self.definition.joinpath("_outside", *path.parts[1:])

    def save_definition(self, files: Mapping[Path, bytes], flow_dir: Path) -> None:
        for path, content in files.items():
            copy = self.copy_of(path, flow_dir)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)


class RunIsLive(UsageError):
    pass


def runs_root() -> Path:
    return saage_home() / "runs"


def sync_folder(path: Path) -> None:
    """Make a new or renamed entry durable. Windows has no such call, and needs none."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
