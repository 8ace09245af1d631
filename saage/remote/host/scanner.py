"""Takes a snapshot of a run into its mirror, reading only the files that have changed."""

from __future__ import annotations

import json
import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from saage.files import PRIVATE_MODE
from saage.remote.checkpoint_mirror import (
    FILES,
    RUN,
    SNAPSHOT_CONTENTS,
    SNAPSHOT_LOG,
    FileEntry,
    Listing,
    Mirror,
    Snapshot,
)
from saage.remote.host.layout import HostedRun, text_of
from saage.remote.protocol import Placement
from saage.workspace.protect import Globs
from saage.workspace.walk import Found, GitWalker, is_venv
from saage.workspace.worktree import SHELF

# What git ignores is mostly data and build output, and is mirrored only while it is small.
IGNORED_BYTES, IGNORED_FILES = 100_000_000, 2000
_FILE_CHUNK, _CONTENTS_CHUNK, _LINES_CHUNK = 4 * 1024 * 1024, 1024 * 1024, 128 * 1024
# The spool holds unmasked output. The rest means something on this box only.
_STAYS = ("spool", "spares", "inbox", "lock", "heartbeat", "reserve", "engine.log")
_GROWS = ("ledger.jsonl", "snapshots")


class _GrowingFile:
    """A file that is only appended to, so that its whole chunks are read once."""

    def __init__(self, path: Path, mirror: Mirror, chunk_size: int) -> None:
        self._path, self._mirror, self._chunk_size = path, mirror, chunk_size
        self._chunks: list[str] = []
        self.size = 0

    def new_lines(self) -> bytes:
        """Those past `size`, less any that a crash tore: the next writer replaces that."""
        with self._path.open("rb") as file:
            file.seek(self.size)
            data = file.read()
        return data[: data.rfind(b"\n") + 1]

    def take(self, size: int) -> FileEntry:
        """Put its first `size` bytes in the mirror."""
        if size > self.size:
            chunks, step = self._chunks, self._chunk_size
            del chunks[self.size // step :]
            with self._path.open("rb") as file:
                for at in range(file.seek(len(chunks) * step), size, step):
                    chunks.append(self._mirror.put(file.read(min(step, size - at))))
            self.size = size
        return FileEntry(stat.S_IFREG | PRIVATE_MODE, self.size, 0, tuple(self._chunks))


class Scanner:
    def __init__(self, hosted: HostedRun, placement: Placement, *, whole: bool = False) -> None:
        """With `whole`, a snapshot also has the large ignored files that the run made."""
        self._is_whole = whole
        self._hosted, self._mirror = hosted, hosted.mirror()
        self._workspace = str(hosted.files / placement.workspace)
        self._top = str(hosted.files / (placement.repository or placement.workspace))
        run, mirror = hosted.run, self._mirror
        self._walker = GitWalker({self._top, *(str(run.path / name) for name in _STAYS + _GROWS)})
        self._shelf = f"{run.path / SHELF}/"
        self._wanted = [Globs(globs) for globs in (placement.artifacts, placement.keep) if globs]
        self._ledger = _GrowingFile(run.ledger, mirror, _LINES_CHUNK)
        self._log = _GrowingFile(hosted.path_of(SNAPSHOT_LOG), mirror, _LINES_CHUNK)
        self._contents = _GrowingFile(hosted.path_of(SNAPSHOT_CONTENTS), mirror, _CONTENTS_CHUNK)
        self._listing: Listing = {}
        self._too_large: list[os.DirEntry[str]] = []  # at the last snapshot
        self._carried = set(json.loads(text_of(hosted.carried) or "[]"))
        with suppress(OSError, ValueError):
            if manifest := self._mirror.manifest():
                self._listing = self._mirror.listing(manifest.checkpoint)

    def snapshot(self, same_files_as: Snapshot | None = None) -> Snapshot:
        at = time.time()
        size = self._ledger.size + len(self._ledger.new_lines())
        ledger = tuple(self._ledger.take(size).chunks)  # first, so that each log it names is found
        listing = self._read_snapshots()
        if same_files_as and listing.get(SNAPSHOT_LOG) == self._listing.get(SNAPSHOT_LOG):
            return Snapshot(at, ledger, size, same_files_as.shards, same_files_as.left_out)
        left_out: list[str] = []
        self._too_large = []
        for prefix, root, top in self._roots():
            for found in self._chosen(top, left_out):
                name = prefix + found.path[len(root) + 1 :]
                try:
                    if entry := self._read(found, self._listing.get(name)):
                        listing[name] = entry
                except PermissionError:
                    left_out.append(found.path)
                except FileNotFoundError:
                    pass
        listing[FILES + os.path.relpath(self._top, self._hosted.files)] = FileEntry(
            stat.S_IFDIR | 0o755
        )
        self._listing = listing
        return Snapshot(at, ledger, size, self._mirror.put_listing(listing), self._shown(left_out))

    def results(self) -> Snapshot:
        """A snapshot that also says which of the run's own files it lacks."""
        snapshot = self.snapshot()
        unsaved = (e.path for e in self._too_large if any(map(self._lacks, self._made_in(e))))
        return replace(snapshot, unsaved=self._shown(unsaved))

    def close(self) -> None:
        self._walker.close()

    def _roots(self) -> Iterator[tuple[str, str, str]]:
        files, run = str(self._hosted.files), str(self._hosted.run.path)
        yield FILES, files, self._top  # by itself, since a folder above it may ignore it
        yield FILES, files, files
        yield RUN, run, run

    def _chosen(self, top: str, left_out: list[str]) -> Iterator[os.DirEntry[str]]:
        for found in self._walker.walk(top, with_git=True):
            if not found.is_ignored:
                yield found.entry
            elif is_venv(found.entry.path):
                left_out.append(found.entry.path)
            elif found.entry.path.startswith(self._shelf):  # a kept folder may ignore itself
                yield from self._with_contents(found.entry)
            elif (small := self._if_small(found.entry)) is not None:
                yield from small
            else:
                wanted = list(self._wanted_in(found))
                if self._is_whole:
                    wanted += self._made_in(found.entry)
                if found.entry not in wanted:
                    left_out.append(found.entry.path)
                    self._too_large.append(found.entry)
                yield from wanted

    def _made_in(self, entry: os.DirEntry[str]) -> Iterator[os.DirEntry[str]]:
        """The files in it that the run wrote. The set-up's and those in worktrees do not count."""
        if entry.path.startswith(f"{self._hosted.files}/") and self._hosted.set_up.exists():
            began = self._hosted.set_up.stat().st_mtime_ns
            for inner in self._with_contents(entry):
                with suppress(OSError):
                    if inner.is_file(follow_symlinks=False) and (
                        inner.stat().st_mtime_ns > began or self._name(inner) in self._carried
                    ):
                        yield inner

    def _lacks(self, entry: os.DirEntry[str]) -> bool:
        return self._name(entry) not in self._listing

    def _name(self, entry: os.DirEntry[str]) -> str:
        return FILES + entry.path.removeprefix(f"{self._hosted.files}/")

    def _shown(self, paths: Iterable[str]) -> tuple[str, ...]:
        names = (os.fsencode(os.path.relpath(path, self._workspace)) for path in paths)
        return tuple(sorted(name.decode(errors="replace") for name in names))

    def _with_contents(self, entry: os.DirEntry[str]) -> Iterator[os.DirEntry[str]]:
        yield entry
        if entry.is_dir(follow_symlinks=False):
            yield from self._walker.everything(entry.path)

    def _if_small(self, entry: os.DirEntry[str]) -> list[os.DirEntry[str]] | None:
        found, size = [], 0
        for inner in self._with_contents(entry):
            with suppress(OSError):
                size += inner.stat(follow_symlinks=False).st_size
                found.append(inner)
            if size > IGNORED_BYTES or len(found) > IGNORED_FILES:
                return None
        return found

    def _wanted_in(self, found: Found) -> Iterator[os.DirEntry[str]]:
        inside = os.path.relpath(self._workspace, self._top)  # the same in each worktree
        base = os.path.join(os.path.normpath(os.path.join(found.top, inside)), "")
        if found.entry.path.startswith(self._workspace + "/"):
            base = self._workspace + "/"
        relative = found.entry.path.removeprefix(base)
        if any(globs.may_contain(relative) for globs in self._wanted):
            for entry in self._with_contents(found.entry):
                path = entry.path.removeprefix(base)
                if entry.is_dir(follow_symlinks=False):
                    path += "/"
                if any(globs.match(path) for globs in self._wanted):
                    yield entry

    def _read(self, found: os.DirEntry[str], known: FileEntry | None) -> FileEntry | None:
        status = found.stat(follow_symlinks=False)
        mode, size, modified = status.st_mode, status.st_size, status.st_mtime_ns
        if stat.S_ISDIR(mode):
            return FileEntry(mode)
        if stat.S_ISLNK(mode):
            return FileEntry(mode, link=os.readlink(found))
        if not stat.S_ISREG(mode):
            return None
        if known and known[:3] == (mode, size, modified) and known.ctime_ns == status.st_ctime_ns:
            return known
        tick = 2 * 10**9 if status.st_ctime_ns % 10**9 == 0 else 2 * 10**7
        is_settled = time.time_ns() - status.st_ctime_ns > tick
        with open(found, "rb") as file:
            chunks = tuple(map(self._mirror.put, iter(partial(file.read, _FILE_CHUNK), b"")))
            size = file.tell()
        return FileEntry(
            mode, size, modified, chunks, ctime_ns=status.st_ctime_ns if is_settled else 0
        )

    def _read_snapshots(self) -> Listing:
        """The run's `snapshots/`: the lines of its log, and the contents that those name."""
        try:
            lines = self._log.new_lines()
        except FileNotFoundError:
            return {}
        lines = lines[: lines.partition(b"\0")[0].rfind(b"\n") + 1]  # a power cut leaves zeros
        stored = (json.loads(line).get("stored", {}) for line in lines.splitlines())
        end = max((sum(place) for places in stored for place in places.values()), default=0)
        return {
            SNAPSHOT_CONTENTS: self._contents.take(end),
            SNAPSHOT_LOG: self._log.take(self._log.size + len(lines)),
        }
