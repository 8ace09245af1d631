"""Turns a command's raw output into masked streams that the ledger may name."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from saage.files import sync
from saage.runs.folder import sync_folder
from saage.runs.output import INLINE_BYTES, Stream
from saage.runs.recorder import Recorder

LARGE_BYTES = 1024 * 1024
_EMPTY = Stream()


def size_of(raw: str) -> int:
    try:
        return os.stat(raw).st_size
    except FileNotFoundError:
        return 0


def keep(recorder: Recorder, raw: str, size: int, in_logs: bool) -> Stream:
    """The first `size` bytes of the file `raw`; a background child may go on writing to it."""
    if size == 0:
        return _EMPTY
    recorder.masker.refresh()
    if size <= INLINE_BYTES and not in_logs:
        with open(raw, "rb", buffering=0) as file, suppress(UnicodeDecodeError):
            return Stream(recorder.masker.text(file.read(size).decode()))
    return _keep_in_logs(recorder, raw, size)


def _keep_in_logs(recorder: Recorder, raw: str, size: int) -> Stream:
    log = recorder.logs / os.path.basename(raw)
    log.unlink(missing_ok=True)  # an earlier engine's attempt, which may be a link to `raw`
    try:
        is_linked = size > LARGE_BYTES and not recorder.masker and _link(raw, str(log))
        with open(raw, "rb") as source, log.open("ab") as file:
            if not is_linked:
                file.writelines(recorder.masker.chunks(_chunks(source, size)))
                file.flush()
                size = file.tell()
            sync(file.fileno())
        sync_folder(recorder.logs)
    except OSError:
        log.unlink(missing_ok=True)
        raise
    return Stream(log=log.name, size=size)


def _link(source: str, target: str) -> bool:
    try:
        os.link(source, target)
    except OSError:  # not every file system has links
        return False
    return True


def _chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    while chunk := file.read(min(size, LARGE_BYTES)):
        size -= len(chunk)
        yield chunk
