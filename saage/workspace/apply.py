"""Writes a merge into the workspace's files. Doing it again completes it, and changes no more."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from saage.files import remove
from saage.runs.folder import sync_folder
from saage.workspace.git import LINK, Change, TreeEntry
from saage.workspace.protect.files import copy_durably
from saage.workspace.snapshots import Repository
from saage.workspace.walk import files_under, folders_above


class Landing(Struct, frozen=True):
    top: str  # the folder that it changes
    old: str
    new: str
    source: str  # where the kept files are
    kept: list[str]
    replaced: str  # where the files that they replace go


class Landed(Struct, frozen=True, omit_defaults=True):
    blocked: list[str]  # paths at which something else was found, and left alone


def obstacles(repository: Repository, top: Path, old: str, new: str) -> list[str]:
    """The paths that are neither as they were nor as they are to be."""
    changes = repository.git.changes(old, new)
    return [path for path in changes if _is_blocked(top, path, changes)]


def apply(repository: Repository, landing: Landing) -> Landed:
    top, blocked = Path(landing.top), []
    with repository.git.scratch(repository.folder) as (git, scratch):
        changes = git.changes(landing.old, landing.new)
        files = git.extract(landing.new, (p for p in changes if changes[p].new), scratch)
        # Deletions first: a file may be giving way to a folder.
        for path in sorted(changes, key=lambda path: changes[path].new is not None):
            old, new = changes[path]
            if _is_blocked(top, path, changes):
                blocked.append(path)
            elif new is not None:
                if not _holds(top / path, new) or (old and old.mode != new.mode):
                    _put(files / path, top / path, _permissions(top / path, old, new))
            elif _holds(top / path, old) and not _obstructed(top, path, {}):
                _unlink(top, path, repository.prefix)
    if not blocked:
        blocked = [path for path in landing.kept if not _bring_back(landing, path)]
    for folder in {(top / path).parent for path in (*changes, *landing.kept)}:
        with suppress(OSError):
            sync_folder(folder)
    return Landed(blocked)


def _is_blocked(top: Path, path: str, changes: Mapping[str, Change]) -> bool:
    (old, new), place = changes[path], top / path
    if _obstructed(top, path, changes):
        return new is not None
    if _is_folder(place):
        # A folder may give way to a file only if all that it holds is to be deleted.
        return new is not None and any(f"{path}/{n}" not in changes for n in files_under(place))
    return not (_holds(place, old) or _holds(place, new))


def _obstructed(top: Path, path: str, changes: Mapping[str, Change]) -> bool:
    """Whether a file or a link that is not about to go stands where a folder must."""
    for folder in folders_above(path):
        place = top / folder
        if place.is_symlink() or place.is_file():
            change = changes.get(folder)
            if not (change and change.new is None and _holds(place, change.old)):
                return True
    return False


def _is_folder(place: Path) -> bool:
    return place.is_dir() and not place.is_symlink()


def _holds(place: Path, entry: TreeEntry | None) -> bool:
    if entry is None:
        return not os.path.lexists(place)
    digest = hashlib.sha1() if len(entry.blob) == 40 else hashlib.sha256()
    if place.is_symlink():
        target = os.fsencode(os.readlink(place))
        digest.update(b"blob %d\0%s" % (len(target), target))
    elif place.is_file():
        digest.update(b"blob %d\0" % place.stat().st_size)
        with place.open("rb") as file:
            while chunk := file.read(2**20):
                digest.update(chunk)
    return digest.hexdigest() == entry.blob and place.is_symlink() == (entry.mode == LINK)


def _permissions(place: Path, old: TreeEntry | None, new: TreeEntry) -> int | None:
    """A file keeps its own, of which git knows only whether it may be run."""
    if old is None or LINK in (old.mode, new.mode) or not place.is_file():
        return None
    mode = stat.S_IMODE(place.stat().st_mode)
    if old.mode == new.mode:
        return mode
    return mode | (mode & 0o444) >> 2 if new.mode == "100755" else mode & ~0o111


def _put(source: Path, place: Path, mode: int | None = None) -> None:
    """The draft's name is fixed, so that a second try clears what a killed one left."""
    place.parent.mkdir(parents=True, exist_ok=True)
    draft = place.with_name(".saage-landing")
    draft.unlink(missing_ok=True)
    if source.is_symlink():
        draft.symlink_to(os.readlink(source))
    else:
        draft.touch(0o600)
        copy_durably(source, draft)
        draft.chmod(stat.S_IMODE(source.stat().st_mode) if mode is None else mode)
    if _is_folder(place) and next(files_under(place), None) is None:
        remove(place)
    draft.replace(place)


def _unlink(top: Path, path: str, workspace: Path) -> None:
    (top / path).unlink()
    with suppress(OSError):
        for folder in folders_above(path):
            if Path(folder) == workspace:
                break
            (top / folder).rmdir()


def _bring_back(landing: Landing, path: str) -> bool:
    source, place = Path(landing.source, path), Path(landing.top, path)
    if not (source.is_symlink() or source.is_file()):
        return True  # an earlier try moved it
    if _obstructed(Path(landing.top), path, {}):
        return False
    if os.path.lexists(place) and not os.path.lexists(aside := Path(landing.replaced, path)):
        if _is_folder(place):
            return False
        _put(place, aside)
    _put(source, place)
    source.unlink()
    return True
