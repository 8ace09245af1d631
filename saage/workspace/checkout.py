"""Writes a commit's files into a folder, and later rewrites only those that differ.

It remembers the status of each file as it wrote it. Every write, link or chmod updates a file's
ctime, so one `lstat` shows that a file is untouched. Git's index cannot show that, since it uses
whole seconds. All this is in memory, so after a kill no file is trusted.
"""

from __future__ import annotations

import os
import shutil
import stat
import time
from collections import Counter
from collections.abc import Collection, Iterable, KeysView, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from saage.files import remove
from saage.workspace.disk import Status, is_folder, is_obstructed, status_key, status_of
from saage.workspace.git import Git, TreeEntry
from saage.workspace.modes import Modes, changed_modes, folders_of, write_modes
from saage.workspace.walk import CACHES, files_under

_CHANGE_TIME = 3  # its index in a `Status`
_TICK_MS = 20


class _Folder(NamedTuple):
    status: Status | None  # None: list it each time
    metadata: object


class Checkout:
    def __init__(self, git: Git, top: Path, index: Path, usual: int, varied: set[str]) -> None:
        """`git` is the run's repository. Each file whose content changes is added to `varied`."""
        self.top, self.index = top, index
        self.commit = ""
        self.entries: dict[str, TreeEntry] = {}
        self.is_reusable = True
        self.is_idle = False  # no process has used it since the last `look`
        self.indexed: set[str] | None = None  # the files in its index, if that is known
        self._git, self._usual, self._varied = git, usual, varied
        self._modes: Modes = {}
        self._files: dict[str, Status] = {}  # the files that are unchanged since they were written
        self._folders: dict[str, _Folder] = {}  # likewise; each ends in `/`, but for the top
        self._wanted: set[str] = set()  # the folders that it should have
        self._strays: set[str] = set()  # unexpected entries found in those folders
        self._counts: Counter[str] = Counter()  # by folder, of the commit's files
        self._indexed_commit = ""
        self._index_status: Status | None = None

    @property
    def untouched(self) -> KeysView[str]:
        return self._files.keys()

    @property
    def is_intact(self) -> bool:
        """Whether the last `look` found every written file unchanged. There may be extra files."""
        return len(self._files) == len(self.entries) and self._wanted <= self._folders.keys()

    def look(self) -> None:
        """Find what has been touched or added."""
        if self.is_idle:
            return
        if self._index_status != status_of(self.index):
            self._forget("")
            self.indexed, self._indexed_commit = None, ""
        for prefix in sorted(self._folders):
            folder, place = self._folders.get(prefix), os.path.join(self.top, prefix[:-1])
            if folder and (folder.status is None or folder.status != status_of(place)):
                if folder.metadata == _metadata(place):
                    self._list(prefix)
                else:
                    self._forget(prefix)
        if "" not in self._folders:
            self.is_reusable = False
            self._list("")
        for path in self._touched():
            del self._files[path]
            self._varied.add(path)

    def others(self) -> list[str]:
        """The files, links and folders that the last `look` found changed or added."""
        paths = (self._strays | self._lost()) - {".git"}
        known = {"", *self._folders}  # any other folder may be behind a link
        return [
            path
            for path in paths
            if path[: path.rfind("/") + 1] in known and os.path.lexists(self.top / path)
        ]

    def other_files(self, skipped: Collection[str] = ()) -> set[str]:
        """The files and links in `others`, except those at or under the names in `skipped`."""
        found: set[str] = set()
        for path in self.others():
            if set(path.split("/")).isdisjoint(skipped):
                if is_folder(place := self.top / path):
                    found.update(f"{path}/{name}" for name in files_under(place, skipped))
                else:
                    found.add(path)
        return found

    def may_have_empty_folders(self) -> bool:
        """Not counting the commit's own empty folders, or those in caches."""
        if not self._wanted <= folders_of([*+self._counts, *self._modes]):
            return True
        others = self.others()
        added = (self.top / path for path in others if path.split("/")[-1] not in CACHES)
        return not self._lost().issubset(others) or any(map(is_folder, added))

    def move_index(self, place: Path) -> None:
        self.index = self.index.replace(place)
        self._index_status = status_of(place)

    def note_index(self, names: set[str], commit: str) -> None:
        """Record that the index now has these files, as in that commit."""
        for path in self._files.keys() - names:
            del self._files[path]
        self.indexed, self._indexed_commit = names, commit
        self._index_status = status_of(self.index)

    def clear(self) -> None:
        """Delete everything that the last `look` found changed or added."""
        others, self._strays = self.others(), set()
        for path in others:
            try:
                remove(self.top / path, must=True)
            except OSError:  # another user's, such as a container's
                self._strays.add(path)
        self.is_reusable &= not self._strays

    def write(
        self, commit: str, modes: Modes, links: Mapping[str, str], workspace: Path, also: set[str]
    ) -> None:
        """Write what is missing or differs, and the files `also`. It deletes no strays."""
        self.is_idle = False
        self._index_status = None  # if this fails midway, nothing is trusted
        stale = self._take_entries(commit) | changed_modes(self._modes, modes) | also
        self._modes = modes
        for path in stale & self._files.keys():
            del self._files[path]
            os.unlink(self.top / path)
        paths = self._lost()
        linked = filter(links.get, links)  # a hidden path has no target
        self._wanted = folders_of([*+self._counts, *modes, *linked, f"{workspace.as_posix()}/"])
        self._wanted.discard("./")
        for prefix in sorted(self._folders.keys() - self._wanted - {""}, reverse=True):
            del self._folders[prefix]
            self._strays.add(prefix[:-1])
            with suppress(OSError):  # it contains an unexpected file
                os.rmdir(self.top / prefix)
        # Not through the worktree's own git folder, whose filters the step may have set.
        with self._git.on(self.top, self._git.folder).scratch(self.index.parent) as (git, scratch):
            if self.indexed is None:
                git("read-tree", commit)
            else:
                shutil.copy2(self.index, scratch / "index")
                if commit != self._indexed_commit:
                    listed = (*self.indexed.difference(self.entries), *paths)
                    git.stage({path: self.entries.get(path) for path in listed})
            git.feed("checkout-index", "--force", "--index", names=sorted(paths))
            os.replace(scratch / "index", self.index)
        for path, target in links.items():
            if not is_obstructed(self.top, path):
                remove(link := self.top / path)
                if target:
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(target, os.path.isdir(target))
        if not is_obstructed(self.top, f"{workspace.as_posix()}/"):
            (self.top / workspace).mkdir(parents=True, exist_ok=True)
        write_modes(self.top, paths | self._wanted, modes, self._usual)
        self._remember(paths, links)

    def _lost(self) -> set[str]:
        """The commit's files that were changed or deleted."""
        is_complete = len(self._files) == len(self.entries)
        return set() if is_complete else self.entries.keys() - self._files.keys()

    def _take_entries(self, commit: str) -> set[str]:
        """Returns the paths that differ from the last commit's."""
        if commit == self.commit:
            return set()
        changes = self._git.changes(self.commit or None, commit)
        if self.commit:
            self._varied.update(changes)
        for path, change in changes.items():
            self._counts[path[: path.rfind("/") + 1]] += bool(change.new) - bool(change.old)
            if change.new:
                self.entries[path] = change.new
            else:
                del self.entries[path]
        self.commit = commit
        return set(changes)

    def _remember(self, paths: set[str], links: Collection[str]) -> None:
        start, behind = os.path.join(self.top, ""), tuple(f"{path}/" for path in links)
        files = {p: status_of(start + p) for p in paths if not f"{p}/".startswith(behind)}
        folders = {}
        for prefix in ("", *sorted(self._wanted)):
            status, known = status_of(start + prefix[:-1]), self._folders.get(prefix)
            if not (known and known.status == status):
                folders[prefix] = status
        now = self._clock_after([*files.values(), *folders.values()])
        self._files |= {
            p: status for p, status in files.items() if status and status[_CHANGE_TIME] < now
        }
        for prefix, status in folders.items():
            self._folders.pop(prefix, None)
            is_reached = not prefix or prefix[: prefix.rfind("/", 0, -1) + 1] in self._folders
            if status and is_reached and (metadata := _metadata(start + prefix[:-1])):
                self._folders[prefix] = _Folder(
                    status if status[_CHANGE_TIME] < now else None, metadata
                )
        self._strays -= {p for p in self._strays if p in self._files or f"{p}/" in self._folders}
        for prefix in folders.keys() & self._folders.keys():
            self._list(prefix)
        self.note_index(set(self.entries), self.commit)

    def _clock_after(self, statuses: Iterable[Status | None]) -> int:
        """The file system's time, after waiting for it to pass these statuses' change times."""
        newest = max((status[_CHANGE_TIME] for status in statuses if status), default=0)
        for _ in range(_TICK_MS):
            os.utime(self.index.parent)
            if (now := self.index.parent.stat().st_mtime_ns) > newest:
                break
            time.sleep(0.001)
        return now

    def _touched(self) -> list[str]:
        """The changed files. This is most of the cost of `look`; relative paths save a third."""
        found, lstat = [], os.lstat
        with ExitStack() as stack:
            start, top = os.path.join(self.top, ""), None
            if self._files and os.stat in os.supports_dir_fd:
                start, top = "", os.open(self.top, os.O_RDONLY)
                stack.callback(os.close, top)
            for path, status in self._files.items():
                try:
                    if status_key(lstat(start + path, dir_fd=top)) != status:
                        found.append(path)
                except OSError:
                    found.append(path)
        return found

    def _list(self, prefix: str) -> None:
        paths = (prefix + name for name in os.listdir(self.top / prefix))
        self._strays.update(
            path for path in paths if path not in self._files and f"{path}/" not in self._folders
        )

    def _forget(self, prefix: str) -> None:
        self._varied.update(inside := [path for path in self._files if path.startswith(prefix)])
        for path in inside:
            del self._files[path]
        self._folders = {p: each for p, each in self._folders.items() if not p.startswith(prefix)}
        if prefix:
            self._strays.add(prefix[:-1])


def _metadata(folder: str) -> object:
    """A folder's mode, owner and extended attributes. None if it is not a folder."""
    try:
        status = os.lstat(folder.rstrip(os.sep))
    except OSError:
        return None
    if not stat.S_ISDIR(status.st_mode):
        return None
    attributes = {}
    if hasattr(os, "listxattr"):
        with suppress(OSError):
            attributes = {name: os.getxattr(folder, name) for name in os.listxattr(folder)}
    return status.st_mode, status.st_uid, status.st_gid, attributes
