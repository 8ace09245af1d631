"""Which files are a run's own, and which are its user's. It reads only what the run has on disk."""

from __future__ import annotations

import ctypes
import json
import os
import struct
import sys
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from saage.files import write_whole
from saage.runs.effect_kinds import ANSWER
from saage.runs.folder import RunFolder
from saage.runs.ledger import LedgerReader
from saage.runs.records import Effect, RunOpened
from saage.workspace.git import GitError, UserGit
from saage.workspace.scan import Entry
from saage.workspace.snapshots import Cause, Edit, Snapshots
from saage.workspace.walk import folders_above

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800


class Ownership:
    """Paths are absolute, with no link before their last name."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._noted_in = folder.path / "uncommitted.json"
        self._waits: list[tuple[float, float]] = []  # times when the run was stopped or paused
        last = 0.0
        for record in LedgerReader(folder):
            if isinstance(record, RunOpened):
                self.workspace = Path(record.settings.workspace).resolve()
            is_answer = isinstance(record, Effect) and record.kind == ANSWER
            if is_answer or isinstance(record, RunOpened):
                self._waits.append((last, record.at))
            last = record.at
        self._began = self._waits[0][1]

    @cached_property
    def snapshots(self) -> Snapshots:
        return Snapshots(self._folder.snapshots, self.workspace)

    def name(self, path: Path) -> str:
        """The path as the snapshots and the model name it."""
        inside = path.is_relative_to(self.workspace)
        return (path.relative_to(self.workspace) if inside else path).as_posix()

    def is_copy(self, path: Path) -> bool:
        """Whether it is in a step's worktree. That of `--worktree` counts as the workspace."""
        own = self._real_folder
        return path.is_relative_to(own) and not path.is_relative_to(own / "worktree")

    def is_in_snapshot(self, path: Path) -> bool:
        entry = self.snapshots.files.get(self.name(path))
        if not (entry and entry.digest):
            return False
        return not self.snapshots.too_large or self.snapshots.read(entry) == content_of(path)

    def timeline(self, path: Path) -> list[tuple[Cause, Edit]] | None:
        """The changes to this file. None if the snapshots do not have its content."""
        snapshots, name = self.snapshots, self.name(path)
        if not (snapshots.all and path.is_relative_to(self.workspace)) or snapshots.too_large:
            return None
        entries = (snapshots.files.get(each) for each in (name, *folders_above(name)))
        changes = self._changes.get(name, [])
        versions = [version for _, edit in changes for version in edit]
        return None if any(e and e.left_out for e in (*entries, *versions)) else changes

    def read(self, entry: Entry | None) -> bytes | None:
        return self.snapshots.read(entry) if entry and entry.digest else None

    def moved_from(self, content: bytes | None) -> Path | None:
        """A file that had this content, and is gone."""
        return self._gone.get(hash(content)) if content else None

    def is_new(self, path: Path) -> bool:
        """Whether it was created while the run was working."""
        return os.path.lexists(path) and not self._is_users_time(_birth(path))

    def is_made_by_run(self, path: Path) -> bool:
        """Whether the run made this file, and the user has not changed it since."""
        name, status = self.name(path), path.lstat()
        if str(path) in self._noted or self._is_in_a_wait(status.st_mtime):
            return False
        if status.st_nlink > 1 and not self._is_users_time(status.st_ctime):
            return True  # a new link to an old file, as `git clone` and installers make
        changes = () if self.snapshots.too_large else self._changes.get(name, ())
        makers = [cause for cause, edit in changes if edit.old is None]
        if not makers:
            return self.is_new(path)
        # To a snapshot, a file that was only moved is new.
        return makers[-1] != "user" and _birth(path) > self._began

    def may_have_users_edit(self, path: Path, top: Path) -> bool:
        """For a changed file of the repository at `top` that has no `timeline`."""
        if self.is_new(top / (".git/objects/info" if (top / ".git").is_dir() else ".git")):
            return os.path.lexists(path) and not self.is_made_by_run(path)
        return str(top) not in self._noted or str(path) in self._noted or self._user_wrote(path)

    def note_uncommitted(self) -> None:
        """Without full snapshots, list the user's changed files before the run edits them too."""
        git = UserGit(self.workspace)
        with suppress(GitError):
            top = Path(git("rev-parse", "--show-toplevel")).resolve()
            changed = [top / line[3:] for line in git.names("status", "-uall", "--no-renames")]
            theirs = filter(self._user_wrote, changed) if self._noted else changed
            noted = sorted({*self._noted, str(top), *map(str, theirs)})
            write_whole(self._noted_in, json.dumps(noted).encode())

    def _user_wrote(self, path: Path) -> bool:
        return os.path.lexists(path) and self._is_users_time(path.lstat().st_ctime)

    def _is_users_time(self, time: float) -> bool:
        return time <= self._began or self._is_in_a_wait(time)

    def _is_in_a_wait(self, time: float) -> bool:
        return any(start < time <= end for start, end in self._waits)

    @cached_property
    def _real_folder(self) -> Path:
        return self._folder.path.resolve()

    @cached_property
    def _noted(self) -> set[str]:
        """The files of `note_uncommitted`, and the top of their repository."""
        return set(json.loads(self._noted_in.read_bytes())) if self._noted_in.exists() else set()

    @cached_property
    def _gone(self) -> dict[int, Path]:
        """The user's files that are no longer there, by the hash of each content that they had."""
        gone: dict[int, Path] = {}
        for name, changes in self._changes.items():
            if changes[0][0] == "user" and not os.path.lexists(self.workspace / name):
                gone |= {hash(self.read(edit.new)): self.workspace / name for _, edit in changes}
        return gone

    @cached_property
    def _changes(self) -> dict[str, list[tuple[Cause, Edit]]]:
        found: dict[str, list[tuple[Cause, Edit]]] = {}
        for snapshot in self.snapshots.all:
            for name, edit in snapshot.edits.items():
                found.setdefault(name, []).append((snapshot.cause, edit))
        return found


def content_of(path: Path) -> bytes | None:
    """A file's bytes, or a link's target."""
    if path.is_symlink():
        return os.fsencode(os.readlink(path))
    return path.read_bytes() if path.is_file() else None


def _birth(path: Path) -> float:
    """When a file was made, which no move or edit changes. Where that is not kept, its ctime."""
    if sys.platform == "linux" and (statx := getattr(_libc(), "statx", None)):
        answer = ctypes.create_string_buffer(256)  # Python's `stat` lacks this field on Linux
        statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, answer)
        mask, seconds, nanoseconds = struct.unpack_from("I76xqI", answer)
        if mask & _STATX_BTIME:
            return float(seconds + nanoseconds / 1e9)
    status = path.lstat()
    return getattr(status, "st_birthtime", status.st_ctime)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
