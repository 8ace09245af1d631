"""Rewrites a user's settings file, so that only the text that was meant to change does."""

from __future__ import annotations

import json
import os
import stat
from pathlib import Path

from saage.errors import UsageError
from saage.files import PRIVATE_MODE, write_whole


class TextFile:
    """`text` has `\\n` for line ends, and is empty if there is no such file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._data = self._read()
        self._encoding = json.detect_encoding(self._data)
        try:
            text = self._data.decode(self._encoding)
        except UnicodeDecodeError:
            raise UsageError(f"{path} is not UTF-8 text") from None
        self._is_crlf = 0 < text.count("\r\n") == text.count("\n")
        self.text = text.replace("\r\n", "\n") if self._is_crlf else text

    def save(self, text: str) -> bool:
        """False if there was nothing to change."""
        if text == self.text:
            return False
        if self._read() != self._data:
            raise UsageError(f"another program has just changed {self.path}; try again")
        text = text.replace("\n", "\r\n") if self._is_crlf else text
        try:
            _replace(Path(os.path.realpath(self.path)), text.encode(self._encoding))
        except OSError as error:
            raise UsageError(f"cannot write {self.path}: {error.strerror}") from None
        return True

    def _read(self) -> bytes:
        try:
            return self.path.read_bytes()
        except FileNotFoundError:
            return b""
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}") from None


def _replace(target: Path, data: bytes) -> None:
    """A file keeps its mode and owner. A new one is private, since it may hold a key."""
    before = target.stat() if target.exists() else None
    if before and not before.st_mode & stat.S_IWUSR:
        raise PermissionError(0, "it is read-only")
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if before:
        owner = before.st_uid, before.st_gid
        write_whole(target, data, mode=stat.S_IMODE(before.st_mode), owner=owner)
    else:
        write_whole(target, data, mode=PRIVATE_MODE)
