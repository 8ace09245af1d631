"""Finds what has changed in a folder since its last snapshot, reading only the files that have."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from saage.config import saage_home
from saage.errors import is_exhaustion
from saage.workspace.disk import Status, status_key, status_of
from saage.workspace.walk import CACHES, Ignores, Walk, folders_above, is_installed

MOST_FILES, MOST_BYTES = 50_000, 2**30  # in a folder that is recorded by default
LARGE_BYTES = 32 * 2**20
IGNORED, LARGE, UNREADABLE, SECRET = "ignored", "too large", "unreadable", "secret"

_MOST_IGNORED = 2000  # beyond this, only an ignored folder's own timestamp is checked
_DRAFT = ".saage-"  # the prefix of saage's temporary files
_NEVER_RECORDED = frozenset({".git", *CACHES})
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


class Entry(NamedTuple):
    """A file, a link or a folder in a snapshot."""

    mode: int  # its type and its permissions
    digest: str = ""  # of a file's bytes or a link's target, if the store has them
    left_out: str = ""  # why its content is not tracked
    stamp: str = ""  # size and mtime, to detect changes when it is left out

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


Entries = dict[str, Entry | None]  # by path; None for what is gone


class TooLarge(Exception):
    pass


class Scanner:
    """A path keeps its first ignored state, so that a new ignore rule is not seen as an edit."""

    def __init__(self, top: Path, files: Mapping[str, Entry], store: Callable[[bytes], str]):
        self.largest = LARGE_BYTES
        self.is_secret: Callable[[str, bytes], bool] | None = None  # such a file is left out
        self._top, self._files, self._store = os.path.join(top, ""), files, store
        self._ignores = Ignores(top)
        self._home = str(saage_home().resolve())
        self._own_output = _output_files()
        # By folder: the status of each entry when it was last read, or None to read it again.
        self._seen: dict[str, dict[str, Status | None]] = {}
        # By folder, if nothing in it changed recently: its path and its entries', with statuses.
        self._settled: dict[str, tuple[list[bytes], list[Status]]] = {}
        self._subfolders: dict[str, list[str]] = {}
        self.forget(files)

    def forget(self, paths: Iterable[str]) -> None:
        """Make the next scan read these paths again."""
        for path in paths:
            name = path.rpartition("/")[2]
            self._seen.setdefault(prefix := path.removesuffix(name), {})[name] = None
            self._settled.pop(prefix, None)

    def scan(self, *, limited: bool = True) -> Entries:
        """The entries that differ from `files`. With `limited`, it may raise `TooLarge`."""
        self._ignores.reload()
        began, ignored, total = time.time_ns(), 0, 0
        suspects: dict[str, tuple[Status, bool] | None] = {}  # each with whether it is ignored
        listings = {}
        tree = Walk(self._top, ("", False), lenient=True)
        for folder, (prefix, in_ignored), entries in tree:
            if not self._is_unchanged(prefix):
                own = status_of(folder)
                found = _statuses(list(islice(entries, _MOST_IGNORED if in_ignored else None)))
                if limited and total + len(found) > MOST_FILES:
                    raise TooLarge(f"over {MOST_FILES:,} files")
                is_complete = not in_ignored or len(found) < _MOST_IGNORED
                suspects |= self._compare(prefix, found, is_complete, ignored < _MOST_IGNORED)
                listings[prefix] = own, found
            size = len(listings[prefix][1] if prefix in listings else self._seen[prefix])
            ignored, total = (ignored + size, total) if in_ignored else (ignored, total + size)
            for path in self._subfolders.get(prefix, ()):
                suspect = suspects.get(path)
                is_ignored = suspect[1] if suspect else bool(self._files[path].left_out)
                tree.enter(self._top + path, (f"{path}/", is_ignored))
        if limited and sum(self._new_bytes(*each) for each in suspects.items()) > MOST_BYTES:
            raise TooLarge(f"over {MOST_BYTES >> 30} GiB")
        changed = self._changed({p: s and self._read(p, *s) for p, s in suspects.items()})
        for prefix, (own, found) in listings.items():
            self._remember(prefix, own, found, began)
        return changed

    def _is_unchanged(self, prefix: str) -> bool:
        """The fast path for most folders: one `lstat` for each entry, and no listing."""
        try:
            paths, statuses = self._settled[prefix]
            return list(map(status_key, map(os.lstat, paths))) == statuses
        except (KeyError, OSError):
            return False

    def _remember(
        self, prefix: str, own: Status | None, found: dict[str, Status], now: int
    ) -> None:
        seen = self._seen[prefix] = {n: s if is_settled(s, now) else None for n, s in found.items()}
        self._settled.pop(prefix, None)
        # With `> run.log`, the log changes at every step, and must not count as a change here.
        watched = {name: s for name, s in found.items() if s[4:] not in self._own_output}
        if own and is_settled(own, now) and all(map(seen.get, watched)):
            paths = [os.fsencode(self._top + prefix + name) for name in ("", *watched)]
            self._settled[prefix] = paths, [own, *watched.values()]

    def look(self, paths: Iterable[str]) -> Entries:
        """Like `scan`, for these paths and their parents only. It stores ignored files too."""
        self._ignores.reload()
        found: Entries = {}
        for path in sorted({each for one in paths for each in (one, *folders_above(one))}):
            folder, found[path] = path.rpartition("/")[0], None
            if not folder or ((above := found[folder]) and above.is_folder):
                with suppress(FileNotFoundError):
                    status = status_key(os.lstat(self._top + path))
                    is_ignored = self._is_ignored(path, status)
                    found[path] = self._read(path, status, is_ignored, keep=True)
        self.forget(found)
        return self._changed(found)

    def _changed(self, found: Entries) -> Entries:
        changed = {path: entry for path, entry in found.items() if entry != self._files.get(path)}
        for path, entry in list(changed.items()):
            if not (entry and entry.is_folder):
                changed |= dict.fromkeys(self._forget_inside(path))
        return changed

    def _forget_inside(self, folder: str) -> Iterator[str]:
        """Forget a deleted folder, and yield the paths that the snapshot had in it."""
        waiting = [folder]
        while waiting:
            prefix = f"{waiting.pop()}/"
            self._subfolders.pop(prefix, None)
            self._settled.pop(prefix, None)
            inside = [prefix + name for name in self._seen.pop(prefix, ())]
            yield from filter(self._files.__contains__, inside)
            waiting += inside

    def _compare(
        self, prefix: str, found: dict[str, Status], is_complete: bool, has_room: bool
    ) -> dict[str, tuple[Status, bool] | None]:
        """The entries of one folder that may have changed. It also notes which to walk into."""
        seen = self._seen.get(prefix, {})
        suspects: dict[str, tuple[Status, bool] | None] = {
            prefix + name: None for name in seen.keys() - found.keys() if is_complete
        }
        self._subfolders[prefix] = []
        for name, status in found.items():
            path = prefix + name
            if (
                name in _NEVER_RECORDED
                or name.startswith(_DRAFT)
                or self._belongs_to_saage(path, status)
            ):
                continue
            is_ignored = self._is_ignored(path, status)
            if status != seen.get(name):
                suspects[path] = status, is_ignored
            if stat.S_ISDIR(status[0]):
                is_watched = f"{path}/" in self._seen or (has_room and path not in self._files)
                if not is_ignored or (is_watched and not is_installed(self._top + path)):
                    self._subfolders[prefix].append(path)
        return suspects

    def _belongs_to_saage(self, path: str, status: Status) -> bool:
        return status[4:] in self._own_output or self._top + path == self._home

    def _is_ignored(self, path: str, status: Status) -> bool:
        is_folder, known = stat.S_ISDIR(status[0]), self._files.get(path)
        if known and known.is_folder == is_folder:
            return known.left_out == IGNORED
        return self._ignores(path, is_folder)

    def _new_bytes(self, path: str, suspect: tuple[Status, bool] | None) -> int:
        if suspect is None or suspect[1] or path in self._files:
            return 0
        return suspect[0][1] if suspect[0][1] <= self.largest else 0

    def _read(
        self, path: str, status: Status, is_ignored: bool, keep: bool = False
    ) -> Entry | None:
        mode, size, modified, *_ = status
        if stat.S_ISDIR(mode):
            return Entry(mode, "", IGNORED, str(modified)) if is_ignored else Entry(mode)
        stamp, known = f"{size} {modified}", self._files.get(path)
        if is_ignored and not keep:
            is_same = known and (known.mode, known.stamp) == (mode, stamp)
            return known if is_same else Entry(mode, "", IGNORED, stamp)
        try:
            if stat.S_ISLNK(mode):
                data = os.fsencode(os.readlink(self._top + path))
            elif not stat.S_ISREG(mode):
                return None  # a socket or a pipe has no content
            elif size > (LARGE_BYTES if keep else self.largest):
                return Entry(mode, "", IGNORED if is_ignored else LARGE, stamp)
            else:
                with open(self._top + path, "rb", buffering=0) as file:
                    data = file.readall()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            if is_exhaustion(error):
                raise
            return Entry(mode, "", IGNORED if is_ignored else UNREADABLE, stamp)
        if self.is_secret and self.is_secret(path, data):
            return Entry(mode, "", IGNORED if is_ignored else SECRET, stamp)
        digest = self._store(data)
        return Entry(mode, digest, IGNORED, stamp) if is_ignored else Entry(mode, digest)


def _output_files() -> set[tuple[int, ...]]:
    """The device and inode of this process's stdout and stderr, as after `> run.log`."""
    found = set()
    for descriptor in (1, 2):
        with suppress(OSError):
            if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                found.add(status_key(status)[4:])
    return found


def _statuses(entries: list[os.DirEntry[str]]) -> dict[str, Status]:
    found = {}
    for entry in entries:
        try:  # `suppress` would double the cost of a scan
            found[entry.name] = status_key(entry.stat(follow_symlinks=False))
        except OSError as error:  # it is gone, forbidden, or its path is too long
            if is_exhaustion(error):
                raise
    return found


def is_settled(status: Status, now: int) -> bool:
    """Whether the status is old enough to trust: two writes in one clock tick look the same."""
    changed = max(status[2:4])
    return now - changed > (_TICK_NS if changed % 10**9 else _COARSE_TICK_NS)
