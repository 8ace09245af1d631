"""Changes a file atomically, durably and exactly once.

The new bytes are staged beside the file, under a name that only this call uses. Then comes the
intent, then the rename. So after a crash, an intent whose staged file is gone has been applied,
whatever other branches have done to the file since.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from saage.files import read_chunks, write_new
from saage.harness.tools import allowed_paths, append
from saage.harness.tools.base import ToolError
from saage.harness.tools.text import CHUNK_BYTES
from saage.runs.effect_kinds import Kind
from saage.runs.effects import Effects
from saage.runs.folder import sync_folder
from saage.threads import in_daemon_thread

HEAD_BYTES = 16 * 1024 * 1024  # how much of a file is looked at; the largest that can be edited


class Change(NamedTuple):
    data: bytes
    result: str
    append: bool = False


class _Planned(Struct, frozen=True):
    before: str  # a fingerprint of the file
    result: str


_WRITE = Kind("file", _Planned)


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
        append.settle(effects, target)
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
    """Whether an earlier engine had set out to replace the file in this call."""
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
        raise ToolError(f"{path} is a folder that is not empty; delete what it holds first")
    planned = _Planned(before, f"Deleted {path}.")
    append.settle(effects, entry)
    effects.intend_now(_WRITE, planned)
    (os.rmdir if is_folder else os.unlink)(entry)
    _sync_folder(entry.parent)
    return planned.result


def _staged(effects: Effects, target: Path) -> Path:
    call = f"{effects.recorder.folder.id}/{effects.path}".encode(errors="replace")
    return target.with_name(f".saage-{hashlib.sha256(call).hexdigest()[:16]}.tmp")


async def _stage_while_unchanged(
    target: Path, staged: Path, path: str, plan: Callable[[bytes | None], Change]
) -> _Planned:
    def stage() -> _Planned:
        return _stage(target, staged, path, plan)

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
) -> _Planned:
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
        write_new(staged, content, mode=stat.S_IMODE(status.st_mode), owner=owner)
    return _Planned(_fingerprint(target, head), change.result)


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
