"""Adds to a file in place, durably and exactly once, at a cost that does not grow with the file.

The intent says which bytes go where, so after a crash the file shows whether they arrived. It shows
that only until the next change, so every change of a file first settles its open appends.
"""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct, structs

from saage.files import sync
from saage.harness.tools.text import SAMPLE_BYTES
from saage.runs.effect_kinds import Kind
from saage.runs.effects import Effects


class _Planned(Struct, frozen=True):
    file: str  # a digest, since a path could come back masked
    offset: int
    size: int
    digest: str
    has_arrived: bool = False


_APPEND = Kind("append", _Planned)


def is_in_place(effects: Effects, target: Path) -> bool:
    """If not, the file is to be replaced: it is new, read-only, or has other names (hard links)."""
    if effects.intent(_APPEND):
        return True
    if not os.access(target, os.W_OK):
        return False
    status = target.stat()
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 1


def append(effects: Effects, target: Path, encode: Callable[[bytes, int], bytes]) -> int:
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
        settle(effects, target)
        effects.intend_now(_APPEND, _Planned(_name(target), start, len(data), _digest(data)))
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


def settle(effects: Effects, target: Path) -> None:
    """Record whether other calls' open appends to `target` arrived. Call it before an intent."""
    for intent in list(effects.recorder.history.intents.values()):
        if intent.kind != _APPEND or intent.path == effects.path:
            continue
        other = structs.replace(effects, step=intent.step, part=intent.part)
        planned = other.intent(_APPEND)
        if planned is None or planned.has_arrived or planned.file != _name(target):
            continue
        if _has_arrived(planned, target):
            other.intend_now(_APPEND, structs.replace(planned, has_arrived=True))
        else:
            other.abandon()


def _has_arrived(planned: _Planned, target: Path) -> bool:
    if planned.has_arrived or not target.is_file():
        return planned.has_arrived
    with target.open("rb") as file:
        file.seek(planned.offset)
        return _digest(file.read(planned.size)) == planned.digest


def _name(target: Path) -> str:
    return _digest(os.fsencode(target))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
