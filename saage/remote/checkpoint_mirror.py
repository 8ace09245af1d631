"""A run's mirror: pieces named by their hashes, and a manifest that says how they fit together.

The layout is the same on the box, in the bucket and here. A copy takes only the objects that it
lacks and writes the manifest last, so a copy that is cut short leaves the one before it whole.
"""

from __future__ import annotations

import json
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from saage.errors import UsageError
from saage.files import write_whole
from saage.remote.protocol import Connection
from saage.workspace.content_store import ContentStore

RUN, FILES = "run/", "files/"  # a listing's two roots: the run's folder, and all that it works on
LOGS = f"{RUN}logs/"
SNAPSHOT_LOG, SNAPSHOT_CONTENTS = f"{RUN}snapshots/log.jsonl", f"{RUN}snapshots/contents"
MANIFEST = "manifest.json"
_DIGEST = re.compile(r"[0-9a-f]{64}")
_ENTRIES_PER_SHARD = 500

Source = Callable[[Sequence[str]], Iterable[bytes]]  # gives these objects, in order
Wanted = Callable[[str], bool]  # whether a path in a listing is needed


class FileEntry(NamedTuple):
    mode: int
    size: int = 0
    mtime_ns: int = 0
    chunks: Sequence[str] = ()
    link: str = ""
    ctime_ns: int = 0  # 0 if the file may have changed again within the same tick


Listing = dict[str, FileEntry]


class Snapshot(Struct, frozen=True):
    at: float
    ledger: tuple[str, ...]
    ledger_size: int
    shards: tuple[str, ...]  # of the listing
    left_out: tuple[str, ...] = ()
    unsaved: tuple[str, ...] = ()  # those of them with files that the run made; `later` only


class Manifest(Struct, frozen=True):
    placement_id: str = msgspec.field(name="stint")
    root: str  # saage's folder on the box, which paths in the ledger start with
    home: str
    checkpoint: Snapshot  # taken while nothing was in flight: what a run can continue from
    later: Snapshot | None = None  # taken at any moment since: good for results only

    @property
    def latest(self) -> Snapshot:
        return self.later or self.checkpoint


class Mirror:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._store = ContentStore(path / "objects")
        self._store.folder.mkdir(parents=True, exist_ok=True)

    def manifest(self) -> Manifest | None:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode((self.path / MANIFEST).read_bytes(), type=Manifest)
        return None

    def publish(self, manifest: Manifest) -> None:
        write_whole(self.path / MANIFEST, msgspec.json.encode(manifest))

    def put(self, data: bytes) -> str:
        return self._store.put(data)

    def get(self, digest: str) -> bytes:
        return self._store.get(_checked(digest))

    def put_listing(self, listing: Listing) -> tuple[str, ...]:
        """In shards, so that one changed file does not resend the names of all the others."""
        count = 1 << (len(listing) // _ENTRIES_PER_SHARD).bit_length()
        shards: list[Listing] = [{} for _ in range(count)]
        for path in sorted(listing):
            shards[zlib.crc32(os.fsencode(path)) % count][path] = listing[path]
        return tuple(self.put(json.dumps(shard).encode()) for shard in shards)

    def listing(self, snapshot: Snapshot) -> Listing:
        shards = (json.loads(self.get(digest)) for digest in snapshot.shards)
        return {path: FileEntry(*row) for shard in shards for path, row in shard.items()}

    def needed(self, manifest: Manifest, only: Wanted | None = None) -> set[str]:
        digests: set[str] = set()
        for snapshot in {manifest.checkpoint, manifest.latest}:
            digests.update(snapshot.ledger, snapshot.shards)
            for path, entry in self.listing(snapshot).items():
                if only is None or only(path):
                    digests.update(entry.chunks)
        return digests

    def pull(self, manifest: Manifest, source: Source, only: Wanted | None = None) -> int:
        """Get what `manifest` needs and is not here. Returns the number of bytes."""
        size = self._pull({*manifest.checkpoint.shards, *manifest.latest.shards}, source)
        return size + self._pull(self.needed(manifest, only), source)

    def _pull(self, digests: set[str], source: Source) -> int:
        missing, size = sorted(map(_checked, digests - self._store.digests())), 0
        for digest, data in zip(missing, source(missing) if missing else (), strict=True):
            if self.put(data) != digest:
                raise UsageError(f"the mirror is damaged: object {digest} has another hash")
            size += len(data)
        return size

    def prune(self) -> None:
        manifest = self.manifest()
        self._store.keep_only(self.needed(manifest) if manifest else set())

    def ledger(self, snapshot: Snapshot) -> bytes:
        return b"".join(map(self.get, snapshot.ledger))

    def write_file(self, entry: FileEntry, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        content, mode = map(self.get, entry.chunks), entry.mode & 0o777
        write_whole(path, content, mode=mode, mtime_ns=entry.mtime_ns, durable=False)

    def serve(self, connection: Connection) -> None:
        """Answer a `source_over` at the other end, until that asks for nothing."""
        while digests := connection.receive(list[str]):
            for digest in digests:
                connection.send_bytes(self.get(digest))


def source_over(connection: Connection) -> Source:
    def source(digests: Sequence[str]) -> Iterator[bytes]:
        connection.send(digests)
        return (connection.receive_bytes() for _ in digests)

    return source


def files_under(listing: Mapping[str, FileEntry], prefix: str) -> Listing:
    """The regular files, by their paths from `prefix`. A box is not trusted with links or `..`."""
    found = {
        path[len(prefix) :]: entry
        for path, entry in listing.items()
        if path.startswith(prefix) and stat.S_ISREG(entry.mode)
    }
    return {path: entry for path, entry in found.items() if stays_inside(path)}


def stays_inside(path: str) -> bool:
    is_odd = os.name == "nt" and ("\\" in path or ":" in path)
    return not is_odd and {"", ".", ".."}.isdisjoint(path.split("/"))


def is_in_place(entry: FileEntry, path: Path) -> bool:
    try:
        status = path.lstat()
    except OSError:
        return False
    # Windows keeps times to 100 ns.
    return status.st_size == entry.size and abs(status.st_mtime_ns - entry.mtime_ns) < 100


def _checked(digest: str) -> str:
    if not _DIGEST.fullmatch(digest):
        raise UsageError(f"the mirror is damaged: {digest[:100]!r} is no hash")
    return digest
