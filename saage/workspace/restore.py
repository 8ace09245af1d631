"""Applies or undoes recorded edits in a folder, and keeps any other changes there."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from saage.errors import UsageError
from saage.files import remove, writable_folder, write_whole
from saage.workspace.disk import sync_parents, write_link
from saage.workspace.git import merge_text
from saage.workspace.scan import Entries, Entry
from saage.workspace.snapshots import Edit, Snapshot, Snapshots, edits_in
from saage.workspace.walk import CACHES, folders_above, walk_all

_DRAFT = ".saage-restoring"


class Conflict(UsageError):
    def __init__(self, paths: Sequence[str]) -> None:
        super().__init__(", ".join(paths))
        self.paths = tuple(paths)


def inverse(snapshots: Iterable[Snapshot]) -> tuple[dict[str, list[Edit]], list[str]]:
    """The edits that undo these snapshots, and the files that cannot be undone."""
    edits, left_out = {}, []
    for path, made in edits_in(snapshots).items():
        if all(map(_can_be_undone, made)):
            edits[path] = [Edit(new, old) for old, new in reversed(made)]
        elif not (made[-1].new or made[-1].old or Entry(0)).is_folder:
            left_out.append(path)
    return edits, left_out


def _can_be_undone(edit: Edit) -> bool:
    """An ignored file can be restored only if a file tool replaced or deleted it."""
    if edit.old is None:
        return not (edit.new and edit.new.left_out)
    return all(entry.digest or not entry.left_out for entry in edit if entry)


def merged(snapshots: Snapshots, edits: Mapping[str, Sequence[Edit]], line: int) -> Entries:
    """Merge the edits with the current files, without writing them. Raises `Conflict`.

    It records the current files first, so that writing the result can be undone.
    """
    snapshots.add("user", (), line, snapshots.scanner.look(edits))
    result: Entries = {}
    conflicts = []
    for path in edits:
        try:
            entry = now = snapshots.files.get(path)
            for edit in edits[path]:
                entry = with_edit(snapshots, entry, edit)
        except Conflict:
            conflicts.append(path)
        else:
            if _content(entry) != _content(now):
                result[path] = entry
    for path in sorted(result, reverse=True):
        entry, now = result[path], snapshots.files.get(path)
        if now and now.is_folder and not (entry and entry.is_folder):
            if _has_other_files(snapshots.top, path, result):
                del result[path]
                conflicts += [path] if entry else []
        elif entry and _is_under_a_file(snapshots, path, result):
            conflicts.append(path)
    if conflicts:
        raise Conflict(sorted(conflicts))
    return result


def with_edit(snapshots: Snapshots, entry: Entry | None, edit: Edit) -> Entry | None:
    """A three-way merge of one path."""
    old, new = edit
    if _content(entry) in (_content(old), _content(new)):
        return new
    if not (entry and old and new):
        if all(each.is_folder for each in (entry, old, new) if each):
            return new and (entry or (None if old else new))
        raise Conflict(())
    mode = new.mode if entry.mode == old.mode else entry.mode
    if entry.is_folder and old.is_folder and new.is_folder:
        return entry._replace(mode=mode)
    if not all(stat.S_ISREG(each.mode) and each.digest for each in (entry, old, new)):
        raise Conflict(())
    if entry.digest in (old.digest, new.digest) or old.digest == new.digest:
        digest = new.digest if entry.digest == old.digest else entry.digest
        return entry._replace(mode=mode, digest=digest)
    if (text := merge_text(*map(snapshots.read, (entry, old, new)))) is None:
        raise Conflict(())
    return entry._replace(mode=mode, digest=snapshots.store(text))


def _content(entry: Entry | None) -> tuple[int, str] | None:
    return entry and (entry.mode, "" if entry.is_folder else entry.digest or entry.stamp)


def _has_other_files(top: Path, folder: str, result: Entries) -> bool:
    inside = (f"{folder}/{name}" for name, _ in walk_all(top / folder, CACHES))
    return any(path not in result for path in inside)


def _is_under_a_file(snapshots: Snapshots, path: str, result: Entries) -> bool:
    above = (result.get(folder, snapshots.files.get(folder)) for folder in folders_above(path))
    return any(entry and not entry.is_folder for entry in above)


def write_planned(snapshots: Snapshots) -> list[str]:
    """Write the planned snapshot to the files. After a kill, a second call completes it.

    Returns the paths that were skipped because someone changed them after the plan was made.
    """
    edits = snapshots.unwritten.edits if snapshots.unwritten else {}
    now = {**snapshots.files, **snapshots.scanner.look(edits)}
    todo, blocked = {}, []
    for path, (old, new) in edits.items():
        # A change of type deletes the old entry first, so a kill may have left neither.
        is_between = now.get(path) is None and old and new and old.is_folder != new.is_folder
        if _content(now.get(path)) == _content(old) or is_between:
            todo[path] = new
        elif _content(now.get(path)) != _content(new) and not (new and new.is_folder):
            blocked.append(path)
        elif new and new.is_folder and (found := now.get(path)) and found.is_folder:
            todo[path] = new  # its mode is set last
    write_files(snapshots, snapshots.top, todo)
    snapshots.settle(is_written=True)
    return blocked


def write_files(snapshots: Snapshots, top: Path, files: Entries, *, durable: bool = True) -> None:
    """Make these paths under `top` what their entries say."""
    for path in sorted(files, reverse=True):
        entry, place = files[path], top / path
        if _has_no_link_above(top, place) and os.path.lexists(place):
            is_folder = stat.S_ISDIR(place.lstat().st_mode)
            if entry is None or entry.is_folder != is_folder:
                with writable_folder(place.parent):
                    _remove_folder(place) if is_folder else place.unlink()
    for path in sorted(files):
        if (entry := files[path]) and _has_no_link_above(top, place := top / path):
            place.parent.mkdir(parents=True, exist_ok=True)
            with writable_folder(place.parent):
                _write(snapshots, place, entry, durable)
    for path in sorted(files, reverse=True):
        if (entry := files[path]) and entry.is_folder and _has_no_link_above(top, top / path):
            (top / path).chmod(stat.S_IMODE(entry.mode))
    if durable:
        sync_parents(top, files)


def _has_no_link_above(top: Path, place: Path) -> bool:
    """False if a parent is a link, which could lead a write out of the workspace."""
    return place.parent == top or Path(os.path.realpath(place.parent)) == place.parent


def _remove_folder(place: Path) -> None:
    names = set(os.listdir(place)) - {_DRAFT}
    if names <= CACHES:
        remove(place)


def _write(snapshots: Snapshots, place: Path, entry: Entry, durable: bool) -> None:
    if entry.is_folder:
        place.mkdir(exist_ok=True)
    elif stat.S_ISLNK(entry.mode):
        write_link(place, os.fsdecode(snapshots.read(entry)), _DRAFT)
    else:
        like = (place if os.path.lexists(place) else place.parent).lstat()
        write_whole(
            place,
            snapshots.read(entry),
            mode=stat.S_IMODE(entry.mode),
            owner=(like.st_uid, like.st_gid),
            durable=durable,
            draft_name=_DRAFT,
        )
