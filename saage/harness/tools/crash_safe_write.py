"""Replaces, removes or adds to a file, durably and exactly once.

To replace: the new bytes are staged beside the file, under a name that only this call uses. Then
comes the intent, then the rename. So after a crash, an intent whose staged file is gone has been
applied, whatever other branches have done to the file since.

To append in place, at a cost that does not grow with the file: the intent says which bytes go
where, so after a crash the file shows whether they arrived. It shows that only until the next
change, so every change of a file first settles its open appends.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, structs

from saage.files import read_chunks, sync, write_new
from saage.harness.tools import allowed_paths
from saage.harness.tools.base import ToolError
from saage.harness.tools.text import CHUNK_BYTES, SAMPLE_BYTES
from saage.runs.effect_kinds import Kind
from saage.runs.effects import Effects
from saage.runs.folder import sync_folder
from saage.threads import in_daemon_thread

HEAD_BYTES = 16 * 1024 * 1024  # how much of a file is looked at; the largest that can be edited


class Change(NamedTuple):
    data: bytes
    result: str
    append: bool = False


class _PlannedWrite(Struct, frozen=True):
    before: str  # a fingerprint of the file
    result: str


_WRITE = Kind("file", _PlannedWrite)


async def replace(
    effects: Effects, target: Path, path: str, plan: Callable[[bytes | None], Change]
) -> str:
    """`plan` gets the file's first HEAD_BYTES, or None if there is no such file."""
    staged = _staged(effects, target)
    if earlier := effects.intent(_WRITE):
        if not os.path.lexists(staged) and _fingerprint(target) != earlier.before:
            return earlier.result
        effects.abandon()
    try:
        planned = await _stage_while_unchanged(target, staged, path, plan)
        _settle_appends(effects, target)
        effects.intend_now(_WRITE, planned)
        os.replace(staged, target)
    except BaseException as error:
        # Under an intent that stays open, the staged file is the proof that nothing happened.
        if isinstance(error, OSError) or effects.intent(_WRITE) is None:
            with contextlib.suppress(OSError):
                staged.unlink()
        raise
    _sync_folder(target.parent)
    return planned.result


def has_begun(effects: Effects, target: Path) -> bool:
    """Whether this call had started to replace the file before a resume."""
    intent = effects.recorder.history.intents.get(effects.path)
    return intent.kind == _WRITE if intent else os.path.lexists(_staged(effects, target))


def remove(effects: Effects, entry: Path, path: str) -> str:
    earlier, before = effects.intent(_WRITE), _fingerprint(entry)
    if earlier and before != earlier.before:
        return earlier.result
    if not os.path.lexists(entry):
        raise allowed_paths.missing(entry, path)
    is_folder = stat.S_ISDIR(entry.lstat().st_mode)
    if is_folder and os.listdir(entry):
        raise ToolError(f"{path} is a folder that is not empty; delete its contents first")
    planned = _PlannedWrite(before, f"Deleted {path}.")
    _settle_appends(effects, entry)
    effects.intend_now(_WRITE, planned)
    (os.rmdir if is_folder else os.unlink)(entry)
    _sync_folder(entry.parent)
    return planned.result


def _staged(effects: Effects, target: Path) -> Path:
    call = f"{effects.recorder.folder.id}/{effects.path}".encode(errors="replace")
    return target.with_name(f".saage-{hashlib.sha256(call).hexdigest()[:16]}.tmp")


async def _stage_while_unchanged(
    target: Path, staged: Path, path: str, plan: Callable[[bytes | None], Change]
) -> _PlannedWrite:
    stage = partial(_stage, target, staged, path, plan)
    # A large file is copied in a thread. If the file changed meanwhile, the next tries block the
    # event loop, so that no other branch can change it again.
    for may_pause in (True, False, False):
        version = _version(target)
        is_large = version is not None and version[0] > 4 * CHUNK_BYTES
        planned = await in_daemon_thread(stage) if is_large and may_pause else stage()
        if _version(target) == version:
            return planned
    raise ToolError(f"{path} keeps changing; try again when nothing else is writing to it")


def _stage(
    target: Path, staged: Path, path: str, plan: Callable[[bytes | None], Change]
) -> _PlannedWrite:
    status = allowed_paths.regular_file(target, path) if os.path.lexists(target) else None
    head = None if status is None else _head(target)
    change = plan(head)
    if not target.parent.exists():
        _make_folder(target.parent)
    staged.unlink(missing_ok=True)
    if status is None:
        write_new(staged, change.data)
    else:
        content = chain(read_chunks(target) if change.append else (), [change.data])
        owner = status.st_uid, status.st_gid
        mode = stat.S_IMODE(status.st_mode)
        write_new(staged, content, mode=mode, owner=owner, attributes_of=target)
    return _PlannedWrite(_fingerprint(target, head), change.result)


def _head(target: Path) -> bytes:
    with target.open("rb") as file:
        return file.read(min(os.fstat(file.fileno()).st_size, HEAD_BYTES))


def _version(target: Path) -> tuple[int, int, int] | None:
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_ino, status.st_mtime_ns


def _fingerprint(target: Path, head: bytes | None = None) -> str:
    if not os.path.lexists(target):
        return "absent"
    status = target.lstat()
    if not stat.S_ISREG(status.st_mode):
        return "other"
    digest = hashlib.sha256(_head(target) if head is None else head).hexdigest()
    return f"{status.st_size}:{digest[:32]}"


def _make_folder(folder: Path) -> None:
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in made:
        _sync_folder(each.parent)


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # the change is made, and some file systems cannot do this
        sync_folder(folder)


class _PlannedAppend(Struct, frozen=True):
    file: str  # a digest, since a path could come back masked
    offset: int
    size: int
    digest: str
    has_arrived: bool = False


_APPEND = Kind("append", _PlannedAppend)


def can_append_in_place(effects: Effects, target: Path) -> bool:
    """If not, the file is to be replaced: it is new, read-only, or has other names (hard links)."""
    if effects.intent(_APPEND):
        return True
    if not os.access(target, os.W_OK):
        return False
    status = target.stat()
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 1


def append_in_place(effects: Effects, target: Path, encode: Callable[[bytes, int], bytes]) -> int:
    """Returns the bytes added. `encode` makes them, given the file's start and its size."""
    earlier = effects.intent(_APPEND)
    if earlier and _has_arrived(earlier, target):
        return earlier.size
    with target.open("a+b", buffering=0) as file:
        end = file.seek(0, os.SEEK_END)
        start = min(earlier.offset, end) if earlier else end
        file.seek(0)
        data = encode(file.read(min(start, SAMPLE_BYTES)), start)
        file.seek(start)
        # A loss of power can leave the first part of an earlier try.
        if not data.startswith(file.read(len(data) + 1)):
            start = end
        _settle_appends(effects, target)
        effects.intend_now(
            _APPEND, _PlannedAppend(_path_digest(target), start, len(data), _digest(data))
        )
        rest, written = data[end - start :], 0
        try:
            while written < len(rest):
                written += file.write(rest[written:])
            sync(file.fileno())
        except OSError:
            if file.seek(0, os.SEEK_END) == end + written:  # else another program has added to it
                file.truncate(start)
            raise
    return len(data)


def _settle_appends(effects: Effects, target: Path) -> None:
    """Record whether other calls' open appends to `target` arrived. Call it before an intent."""
    for intent in list(effects.recorder.history.intents.values()):
        if intent.kind != _APPEND or intent.path == effects.path:
            continue
        other = structs.replace(effects, step=intent.step, part=intent.part)
        planned = other.intent(_APPEND)
        if planned is None or planned.has_arrived or planned.file != _path_digest(target):
            continue
        if _has_arrived(planned, target):
            other.intend_now(_APPEND, structs.replace(planned, has_arrived=True))
        else:
            other.abandon()


def _has_arrived(planned: _PlannedAppend, target: Path) -> bool:
    if planned.has_arrived or not target.is_file():
        return planned.has_arrived
    with target.open("rb") as file:
        file.seek(planned.offset)
        return _digest(file.read(planned.size)) == planned.digest


def _path_digest(target: Path) -> str:
    return _digest(os.fsencode(target))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
