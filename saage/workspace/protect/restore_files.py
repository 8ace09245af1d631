"""Puts protected paths back, and keeps what had taken their place."""

from __future__ import annotations

import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from saage.errors import is_exhaustion
from saage.files import sync
from saage.runs.folder import sync_folder
from saage.workspace.protect import files
from saage.workspace.protect.globs import Globs
from saage.workspace.protect.scan import folders_above, target_of, walk

_JOURNAL = ".saage-changed.jsonl"


class Restorer:
    def __init__(self, workspace: Path, before: Mapping[str, str], keep: Path, replaced: Path):
        self.workspace, self.before, self.keep, self.replaced = workspace, before, keep, replaced
        self.links = {path for path, state in before.items() if state.startswith("link:")}
        self.lost: set[str] = set()

    def mend_known(self) -> None:
        # Parents first, and a link's target before all that is reached through the link.
        above = {path: self.links.intersection(folders_above(path)) for path in self.before}
        for path in sorted(self.before, key=lambda path: (len(above[path]), path)):
            if not all(map(self._leads_where_it_did, above[path])):
                self.lost.add(path)
                continue
            try:
                if (state := files.state(self.workspace / path)) != self.before[path]:
                    self._note(path)
                    self._mend(path, state)
            except OSError as error:
                if is_exhaustion(error):
                    raise
                self.lost.add(path)  # the others can still be put back

    def remove_new(self, globs: Globs) -> None:
        others = [self.keep, self.replaced]
        found = walk(self.workspace, globs, self._leads_where_it_did, others)
        new = [path for path in found if path not in self.before]
        folders = {path for path in new if stat.S_ISDIR((self.workspace / path).lstat().st_mode)}
        for path in new:
            # A file that is also reached through a link may have gone already.
            if path not in folders and os.path.lexists(self.workspace / path):
                self._note(path)
                self._move_aside(path)
        _remove_bytecode(self.workspace / path for path in (*self.before, *new))
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # it holds files that are not protected
                (self.workspace / folder).rmdir()

    def changed(self) -> list[str]:
        journal = self.replaced / _JOURNAL
        lines = journal.read_text().split("\n") if journal.exists() else []
        return sorted({json.loads(line)[0] for line in lines if line.endswith('"]')})

    def _leads_where_it_did(self, link: str) -> bool:
        return link in self.links and target_of(self.workspace, link) in self.before

    def _note(self, path: str) -> None:
        self.replaced.mkdir(parents=True, exist_ok=True)
        with (self.replaced / _JOURNAL).open("a") as journal:
            journal.write("\n" + json.dumps([path]))  # a torn line before it stays on its own
            journal.flush()
            sync(journal.fileno())
        sync_folder(self.replaced)

    def _mend(self, path: str, state: str) -> None:
        place = self.workspace / path
        kind, _, detail = self.before[path].partition(":")
        mode, _, digest = detail.partition(":")
        if kind == "special" or (kind == "file" and files.digest(self.keep / digest) != digest):
            self.lost.add(path)
            return
        if state and not (kind == "folder" and state.startswith("folder:")):
            self._move_aside(path)
        place.parent.mkdir(parents=True, exist_ok=True)
        with _writable(place.parent):
            if kind == "link":
                place.symlink_to(detail)
            elif kind == "folder":
                place.mkdir(exist_ok=True)
            else:
                place.touch(0o600, exist_ok=False)
                files.copy_durably(self.keep / digest, place)
            if kind != "link":
                place.chmod(int(mode, 8))
            sync_folder(place.parent)

    def _move_aside(self, path: str) -> None:
        """Move it under `replaced`, never over or through something that is already there."""
        place, relative = self.workspace / path, Path(path).relative_to(Path(path).anchor)
        for attempt in count():
            target = self.replaced.resolve() / (f"again-{attempt}" if attempt else "") / relative
            if not os.path.lexists(target) and os.path.realpath(target) == str(target):
                with suppress(FileExistsError, NotADirectoryError):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    break
        mode = place.lstat().st_mode
        if stat.S_ISDIR(mode) or (stat.S_ISREG(mode) and not os.access(place, os.R_OK | os.W_OK)):
            place.chmod(mode | (0o700 if stat.S_ISDIR(mode) else 0o600))
        with _writable(place.parent):
            if stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode):
                shutil.move(place, target)
            else:  # a pipe or a socket holds nothing, and cannot be copied
                place.unlink()


def _remove_bytecode(paths: Iterable[Path]) -> None:
    """Python trusts a cached module whose stamp fits, and a stamp is easy to forge."""
    modules: dict[Path, set[str]] = {}
    for path in paths:
        if path.suffix == ".py":
            modules.setdefault(path.parent / "__pycache__", set()).add(path.name.partition(".")[0])
    for cache, names in modules.items():
        if cache.is_symlink():
            with _writable(cache.parent):
                cache.unlink()
        elif cache.is_dir():
            with _writable(cache):
                for compiled in cache.glob("*.pyc"):
                    if compiled.name.partition(".")[0] in names and not compiled.is_dir():
                        compiled.unlink(missing_ok=True)
            with suppress(OSError):  # it caches other modules too
                cache.rmdir()


@contextmanager
def _writable(folder: Path) -> Iterator[None]:
    if os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        yield
        return
    mode = folder.stat().st_mode
    folder.chmod(mode | 0o700)
    try:
        yield
    finally:
        folder.chmod(mode)
