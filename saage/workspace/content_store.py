"""A folder of files, each named by the SHA-256 of its content.

A run's `protected/` is one, and so is a mirror's `objects/`.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from saage.files import PRIVATE_MODE, read_chunks, write_whole


class _Changed(Exception):
    """The file was written to after its digest was taken."""


class ContentStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def put(self, data: bytes) -> str:
        """Returns the digest. Not synced, since a mirror has thousands of these."""
        digest = hashlib.sha256(data).hexdigest()
        path = self.folder / digest
        with suppress(FileNotFoundError):
            if path.stat().st_size == len(data):  # a power cut may have left it short
                return digest
        write_whole(path, data, durable=False)
        return digest

    def put_file(self, file: Path, digest: str) -> None:
        """Store a private, synced copy, unless the file no longer matches `digest`."""

        def checked_chunks() -> Iterator[bytes]:
            hasher = hashlib.sha256()
            for chunk in read_chunks(file):
                hasher.update(chunk)
                yield chunk
            if hasher.hexdigest() != digest:
                raise _Changed

        with suppress(_Changed):
            write_whole(self.folder / digest, checked_chunks(), mode=PRIVATE_MODE)

    def get(self, digest: str) -> bytes:
        return (self.folder / digest).read_bytes()

    def chunks(self, digest: str) -> Iterator[bytes]:
        return read_chunks(self.folder / digest)

    def is_intact(self, digest: str) -> bool:
        return digest_of(self.folder / digest) == digest

    def digests(self) -> set[str]:
        return set(os.listdir(self.folder))

    def keep_only(self, digests: set[str]) -> None:
        for name in self.digests() - digests:
            (self.folder / name).unlink()


def digest_of(file: Path) -> str | None:
    """None if the file is missing or may not be read."""
    hasher = hashlib.sha256()
    try:
        for chunk in read_chunks(file):
            hasher.update(chunk)
    except (PermissionError, FileNotFoundError):
        return None
    return hasher.hexdigest()
