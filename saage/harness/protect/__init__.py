"""`protect`: remember the matching files before a step, and put them back after it.

A snapshot maps each path to its state: the matching files and folders, the folders above them, and
what a protected symlink points at (by its absolute path if that is outside the workspace).
"""

from __future__ import annotations

import json
import os
import posixpath
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, count
from pathlib import Path

from saage.config import saage_home
from saage.errors import StepError
from saage.harness.protect import files
from saage.harness.protect.globs import Globs

_JOURNAL = ".saage-changed.jsonl"


def matches(globs: Sequence[str], relative_path: str | os.PathLike[str]) -> bool:
    path, spec = posixpath.normpath(Path(relative_path).as_posix()), Globs(globs)
    return spec.match(path) and not any(map(spec.skips, _folders_above(path)))


def snapshot(workspace: Path, globs: Sequence[str], keep: Path) -> dict[str, str]:
    """The state of the protected paths. Their contents are durable under `keep` on return."""
    workspace, before = workspace.resolve(), dict[str, str]()
    for glob in globs:
        if glob.startswith(f"{workspace}/") and not (workspace / glob.split("/")[1]).exists():
            raise StepError(
                "protected", f"write the `protect` glob {glob} relative to the workspace"
            )
    waiting = list(_walk(workspace, Globs(globs), lambda link: True, [keep]))
    while waiting:
        path = waiting.pop()
        if path in before or not (state := files.state(workspace / path)):
            continue
        before[path] = state
        waiting += _folders_above(path)[-1:]
        if state.startswith("link:") and os.path.exists(workspace / path):
            waiting += filter(None, [_target(workspace, path)])
    _save_contents(workspace, before, keep)
    return dict(sorted(before.items()))


def _save_contents(workspace: Path, before: Mapping[str, str], keep: Path) -> None:
    from concurrent.futures import ThreadPoolExecutor

    sources = {
        state.rpartition(":")[2]: workspace / path
        for path, state in before.items()
        if state.startswith("file:") and not state.endswith("unreadable")
    }
    keep.mkdir(parents=True, exist_ok=True)
    missing = [path for digest, path in sources.items() if not (keep / digest).exists()]
    with ThreadPoolExecutor(16) as pool:  # syncs made together share the disk's wait
        list(pool.map(lambda path: files.save(path, keep), missing))
    files.sync_folder(keep)
    files.sync_folder(keep.parent)


def restore(
    workspace: Path, globs: Sequence[str], before: Mapping[str, str], keep: Path, replaced: Path
) -> list[str]:
    """Undo every change since `snapshot`, and return the changed paths.

    `replaced` must be this snapshot's own folder: it also remembers what was changed, so that a
    second call after a crash reports the same. Raises `StepError` if a file cannot be put back.
    """
    restorer = _Restorer(workspace.resolve(), before, keep, replaced)
    restorer.mend_known()
    restorer.remove_new(Globs(globs))
    if restorer.lost:
        lost = ", ".join(sorted(restorer.lost))
        raise StepError("protected", f"protected files changed and cannot be restored: {lost}")
    return restorer.changed()


class _Restorer:
    def __init__(self, workspace: Path, before: Mapping[str, str], keep: Path, replaced: Path):
        self.workspace, self.before, self.keep, self.replaced = workspace, before, keep, replaced
        self.links = {path for path, state in before.items() if state.startswith("link:")}
        self.lost: set[str] = set()

    def mend_known(self) -> None:
        # Parents first, and a link's target before all that is reached through the link.
        above = {path: self.links.intersection(_folders_above(path)) for path in self.before}
        for path in sorted(self.before, key=lambda path: (len(above[path]), path)):
            if not all(map(self._leads_where_it_did, above[path])):
                self.lost.add(path)
            elif (state := files.state(self.workspace / path)) != self.before[path]:
                self._note(path)
                self._mend(path, state)

    def remove_new(self, globs: Globs) -> None:
        others = [self.keep, self.replaced]
        found = _walk(self.workspace, globs, self._leads_where_it_did, others)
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
        return link in self.links and _target(self.workspace, link) in self.before

    def _note(self, path: str) -> None:
        self.replaced.mkdir(parents=True, exist_ok=True)
        with (self.replaced / _JOURNAL).open("a") as journal:
            journal.write("\n" + json.dumps([path]))  # a torn line before it stays on its own
            journal.flush()
            os.fsync(journal.fileno())
        files.sync_folder(self.replaced)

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
            files.sync_folder(place.parent)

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


def _walk(
    workspace: Path, globs: Globs, may_follow: Callable[[str], bool], others: Sequence[Path]
) -> Iterator[str]:
    """The matching files, links and folders, and the links that a glob passes through."""
    ours = {os.path.realpath(path) for path in (*others, saage_home())}
    # With each folder go the real folders that links were followed from, to stop at a circle.
    waiting: list[tuple[str, str, tuple[str, ...]]] = [("", str(workspace), (str(workspace),))]
    while waiting:
        prefix, real_folder, trail = waiting.pop()
        for entry in _entries(real_folder):
            path = prefix + entry.name
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            if not is_folder:
                if globs.match(path) and entry.name != ".git":
                    yield path
            elif globs.skips(path) or entry.path in ours:
                continue
            elif not entry.is_symlink():
                if globs.match(f"{path}/"):
                    yield path
                if globs.may_hold(path):
                    waiting.append((f"{path}/", entry.path, trail))
            elif globs.points_into(path):
                yield path
                real = os.path.realpath(entry)
                circles = any(Path(seen).is_relative_to(real) for seen in (*trail, real_folder))
                if may_follow(path) and not circles:
                    waiting.append((f"{path}/", real, (*trail, real_folder)))


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except (PermissionError, FileNotFoundError):
        return []


def _folders_above(path: str) -> list[str]:
    return [] if os.path.isabs(path) else list(accumulate(path.split("/")[:-1], "{}/{}".format))


def _target(workspace: Path, link: str) -> str:
    real = Path(os.path.realpath(workspace / link))
    if real == workspace:
        return ""
    return (real.relative_to(workspace) if real.is_relative_to(workspace) else real).as_posix()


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
