"""Merges a worktree's commit with the workspace's, and writes the result into the workspace."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from saage.files import read_chunks, remove, write_whole
from saage.workspace.disk import (
    is_file_or_link,
    is_folder,
    is_obstructed,
    remove_empty_parents,
    sync_parents,
    write_link,
)
from saage.workspace.git import LINK, Change, TreeEntry, new_files
from saage.workspace.modes import changed_modes, merged_modes, with_executable, write_modes
from saage.workspace.run_repository import Repository
from saage.workspace.walk import files_under, folders_above

_DRAFT, _EXECUTABLE = ".saage-landing", "100755"


class Landing(Struct, frozen=True):
    """The plan for writing a merge into a folder. It is saved in the ledger first."""

    top: str  # the folder that it changes
    old: str  # the commit that the folder is at
    new: str  # the commit that it is to be at
    source: str  # where the kept files are
    kept: list[str]  # uncommitted files that match `keep`
    replaced: str  # where the files that they replace go


class Landed(Struct, frozen=True, omit_defaults=True):
    blocked: list[str]  # paths that were skipped because they had changed


def merge(repository: Repository, base: str, ours: str, theirs: str) -> tuple[str, list[str]]:
    """A commit on `ours` with what `theirs` changed since `base`, or the paths in conflict.

    It needs no checkout, and works with old versions of git.
    """
    if ours == base:
        return theirs, []
    here, there = repository.changes(base, ours), repository.changes(base, theirs)
    old_modes, our_modes, their_modes = map(repository.modes, (base, ours, theirs))
    if not here and our_modes == old_modes:
        return theirs, []
    files = {path for path, change in here.items() if change.new}
    folders = {folder for path in files for folder in folders_above(path)}
    entries, conflicts = {}, []
    for path, (old, new) in there.items():
        if path in here:
            if (own := here[path].new) == new:
                continue
            new = repository.git.merge_file(own, old, new) if old and own and new else None
            if new is None:
                conflicts.append(path)
        elif new and (path in folders or not files.isdisjoint(folders_above(path))):
            conflicts.append(path)  # a file on one side, and a folder on the other
        entries[path] = new
    made = (path for path in their_modes.keys() - old_modes.keys() if path.endswith("/"))
    conflicts += sorted(path for path in made if not files.isdisjoint(folders_above(path)))
    if conflicts:
        return "", conflicts
    return repository.edited(ours, entries, merged_modes(old_modes, our_modes, their_modes)), []


def obstacles(repository: Repository, top: Path, old: str, new: str) -> list[str]:
    """The changed paths whose files match neither commit, which `apply` would skip."""
    changes = repository.git.changes(old, new)
    return [path for path in changes if _is_blocked(top, path, changes)]


def missing(repository: Repository, top: Path, old: str, new: str) -> list[str]:
    """The changed paths whose files do not match `new`."""
    changes = repository.git.changes(old, new)
    return [path for path, change in changes.items() if not _matches(top / path, change.new)]


def touched(repository: Repository, landing: Landing) -> set[str]:
    chmods = changed_modes(repository.modes(landing.old), repository.modes(landing.new))
    changes = repository.git.changes(landing.old, landing.new)
    return {*changes, *landing.kept, *(path.rstrip("/") for path in chmods)}


def apply(repository: Repository, landing: Landing) -> Landed:
    """Write a merge into the files. After a kill, a second call completes it."""
    top, modes, usual = Path(landing.top), repository.modes(landing.new), repository.usual_mode
    chmods = changed_modes(repository.modes(landing.old), modes)
    folders = {path for path in chmods if path.endswith("/")}
    staying, blocked = {f"{repository.prefix.as_posix()}/", *modes}, []
    with repository.git.scratch(repository.folder) as (git, scratch):
        changes = git.changes(landing.old, landing.new)
        files = git.extract(new_files(changes), scratch)
        # Delete first, since a folder may be replacing a file.
        for path, (old, new) in changes.items():
            if new is None and _matches(top / path, old) and not is_obstructed(top, path):
                (top / path).unlink()
                remove_empty_parents(top, path, staying)
        for folder in sorted(folders - modes.keys(), reverse=True):
            if not is_obstructed(top, folder):
                remove_empty_parents(top, folder, staying)
        write_modes(top, folders, modes, usual)  # make a folder private before filling it
        for path, (old, new) in changes.items():
            if _is_blocked(top, path, changes):
                blocked.append(path)
            elif new and (not _matches(top / path, new) or (old and old.mode != new.mode)):
                mode = modes.get(path, usual)
                if old and old.mode != LINK and path not in chmods and (top / path).is_file():
                    mode = stat.S_IMODE((top / path).stat().st_mode)
                _put(files / path, top / path, with_executable(mode, new.mode == _EXECUTABLE))
    write_modes(top, chmods.difference(blocked), modes, usual)
    if not blocked:
        blocked = [path for path in landing.kept if not _move_kept_file(landing, path)]
    sync_parents(top, (*changes, *folders, *landing.kept))
    return Landed(blocked)


def _is_blocked(top: Path, path: str, changes: Mapping[str, Change]) -> bool:
    (old, new), place = changes[path], top / path
    for folder in folders_above(path):
        # A file in the place of a parent folder is in the way, unless the merge deletes it.
        if is_file_or_link(top / folder):
            change = changes.get(folder)
            if not (change and change.new is None and _matches(top / folder, change.old)):
                return new is not None
    if is_folder(place):
        # A file may replace a folder only if the merge deletes everything in that folder.
        return new is not None and any(f"{path}/{n}" not in changes for n in files_under(place))
    return not (_matches(place, old) or _matches(place, new))


def _matches(place: Path, entry: TreeEntry | None) -> bool:
    if entry is None:
        return not os.path.lexists(place)
    digest = hashlib.sha1() if len(entry.blob) == 40 else hashlib.sha256()
    if place.is_symlink():
        target = os.fsencode(os.readlink(place))
        digest.update(b"blob %d\0%s" % (len(target), target))
    elif place.is_file():
        digest.update(b"blob %d\0" % place.stat().st_size)
        for chunk in read_chunks(place):
            digest.update(chunk)
    return digest.hexdigest() == entry.blob and place.is_symlink() == (entry.mode == LINK)


def _put(source: Path, place: Path, mode: int | None = None) -> None:
    """Replace `place` with a copy of a file or a link."""
    place.parent.mkdir(parents=True, exist_ok=True)
    if is_folder(place) and next(files_under(place), None) is None:
        remove(place)
    if source.is_symlink():
        write_link(place, os.readlink(source), _DRAFT)
    else:
        mode = stat.S_IMODE(source.stat().st_mode) if mode is None else mode
        write_whole(place, read_chunks(source), mode=mode, draft_name=_DRAFT)


def move_aside(top: Path, path: str, aside: Path) -> None:
    """Move a file or a link, if it is there, to the same path under `aside`."""
    place = top / path
    if is_file_or_link(place) and not is_obstructed(top, path):
        _put(place, aside / path)
        place.unlink()


def _move_kept_file(landing: Landing, path: str) -> bool:
    source, place = Path(landing.source, path), Path(landing.top, path)
    if not is_file_or_link(source):
        return True  # an earlier try moved it
    if is_obstructed(Path(landing.top), path):
        return False
    if os.path.lexists(place) and not os.path.lexists(aside := Path(landing.replaced, path)):
        if is_folder(place):
            return False
        _put(place, aside)
    _put(source, place)
    source.unlink()
    return True
