"""A run's snapshots of its workspace: what each one changed, who did it, and the files' contents.

They are stored in two append-only files. `contents` has each distinct content once, compressed, and
`log.jsonl` has a line for each snapshot. They are separate from the ledger because `saage undo`
adds to them after a run has ended. Any process may read them; only the run's owner writes.
"""

from __future__ import annotations

import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from saage.errors import UsageError
from saage.files import PRIVATE_MODE, sync
from saage.runs import paths
from saage.runs.folder import sync_folder
from saage.workspace.scan import Entries, Entry, Scanner

Cause = Literal["user", "run", "undo", "redo", "rewind"]

_FULL_BYTES = 2 * 2**30  # in a store this large, only small files are still recorded
_SMALL_BYTES = 2**20
_BUFFER_BYTES = 8 * 2**20
# Not msgspec, which refuses the names of files that are not UTF-8.
_JSON = json.JSONEncoder(separators=(",", ":"))


class Edit(NamedTuple):
    old: Entry | None
    new: Entry | None

    @property
    def left_out(self) -> str:
        return next((entry.left_out for entry in self if entry and entry.left_out), "")

    @property
    def word(self) -> str:
        return "added" if self.old is None else "deleted" if self.new is None else "changed"


class Snapshot(NamedTuple):
    number: int
    cause: Cause
    by: tuple[str, ...]  # the steps and calls running; for a user's edit, the one that saw it
    line: int  # how many lines the ledger had
    edits: dict[str, Edit]
    undoes: tuple[int, ...]  # the numbers of the snapshots that it undoes

    def touches(self, step: str) -> bool:
        return any(paths.within(path, step) for path in self.by)


class Snapshots:
    def __init__(self, folder: Path, top: Path) -> None:
        self.folder, self.top = folder, top
        self.all: list[Snapshot] = []
        self.files: dict[str, Entry] = {}  # as of the latest snapshot
        # The running work that may write files, each with its paths, or None for any path.
        self.at_work: dict[str, list[str] | None] = {}
        self.unwritten: Snapshot | None = None  # planned, but not yet written to the workspace
        self.too_large = ""  # why only the files that tools write are recorded
        # HEAD at the start, then the run's commits: how many snapshots and which paths each covers.
        self.commits: dict[str, tuple[int, list[str]]] = {}
        self._places: dict[str, tuple[int, int]] = {}  # by digest: offset and size in `contents`
        self._new: dict[str, tuple[int, int]] = {}  # stored, but not yet in the log
        self._buffer = bytearray()
        self._log_size = self._contents_size = 0
        with suppress(FileNotFoundError), (folder / "log.jsonl").open("rb") as log:
            for line in log:
                if not line.endswith(b"\n") or b"\0" in line:
                    break  # torn by a crash
                try:
                    self._apply(json.loads(line))
                except (ValueError, TypeError, LookupError) as error:
                    raise UsageError(f"{log.name} is damaged ({error})") from None
                self._log_size += len(line)
        self._contents_size = max(map(sum, self._places.values()), default=0)

    # Reading

    def read(self, entry: Entry) -> bytes:
        """A file's bytes, or a link's target."""
        self._flush()
        offset, size = self._places[entry.digest]
        with suppress(FileNotFoundError, zlib.error), (self.folder / "contents").open("rb") as file:
            file.seek(offset)
            return zlib.decompress(file.read(size))
        raise UsageError(f"{self.folder / 'contents'} is damaged, so a saved file cannot be read")

    def files_after(self, count: int) -> dict[str, Entry]:
        """The workspace as the first `count` snapshots left it."""
        files = {path: edit.new for each in self.all[:count] for path, edit in each.edits.items()}
        return {path: entry for path, entry in files.items() if entry}

    def undone(self) -> dict[int, Snapshot]:
        """The numbers of the undone snapshots, each with the snapshot that undid it."""
        undone: dict[int, Snapshot] = {}
        for snapshot in reversed(self.all):
            if snapshot.number not in undone:
                undone |= dict.fromkeys(snapshot.undoes, snapshot)
        return undone

    def made_by(self, step: str = paths.ROOT) -> list[Snapshot]:
        """What a step changed, without what `resume --from` has rewound."""
        rewound = {number for each in self.all if each.cause == "rewind" for number in each.undoes}
        made = (each for each in self.all if each.cause == "run" and each.touches(step))
        return [each for each in made if each.number not in rewound]

    def in_effect(self, step: str = paths.ROOT) -> list[Snapshot]:
        """`made_by`, without the changes that have been undone."""
        undone = self.undone()
        return [each for each in self.made_by(step) if each.number not in undone]

    # Writing

    @cached_property
    def scanner(self) -> Scanner:
        return Scanner(self.top, self.files, self.store)

    def store(self, data: bytes) -> str:
        """Returns the digest. The next snapshot makes it durable."""
        digest = hashlib.sha256(data).hexdigest()[:32]
        if digest not in self._places:
            packed = zlib.compress(data, 1)
            place = self._contents_size + len(self._buffer), len(packed)
            self._places[digest] = self._new[digest] = place
            self._buffer += packed
            if len(self._buffer) > _BUFFER_BYTES:
                self._flush()
        return digest

    def add(self, cause: Cause, by: Iterable[str], line: int, files: Entries) -> None:
        """Record a change that has happened, if there is one."""
        if files:
            self._add({"cause": cause, "by": list(by), "line": line, "files": files})

    def plan(self, cause: Cause, by: str, line: int, files: Entries, undoes: Sequence[int]) -> None:
        """Record a change that saage is about to write. It is `unwritten` until `settle`."""
        self._add({"cause": cause, "by": [by], "line": line, "files": files, "undoes": undoes})
        self.scanner.forget(files)

    def settle(self, *, is_written: bool) -> None:
        self._append({"written": is_written})

    def begin(self, work: str, only: list[str] | None) -> None:
        self._append({"begun": work, "only": only}, durable=False)

    def end(self, work: str) -> None:
        self._append({"ended": work}, durable=False)

    def set_too_large(self, reason: str) -> None:
        self._append({"too_large": reason})

    def note_commit(self, commit: str, count: int, paths: Iterable[str]) -> None:
        self._append({"commit": commit, "count": count, "paths": list(paths)})

    def _add(self, line: dict[str, Any]) -> None:
        if self._new:
            self._flush(durable=True)
        self._append({**line, "stored": self._new})
        self._new = {}

    def _flush(self, durable: bool = False) -> None:
        if self._buffer or durable:
            self._write("contents", self._contents_size, self._buffer, durable)
            self._contents_size += len(self._buffer)
            self._buffer.clear()
            if self._contents_size > _FULL_BYTES:
                self.scanner.largest = _SMALL_BYTES

    def _append(self, line: dict[str, Any], durable: bool = True) -> None:
        data = _JSON.encode(line).encode() + b"\n"
        self._write("log.jsonl", self._log_size, data, durable)
        self._log_size += len(data)
        self._apply(line)

    def _write(self, name: str, offset: int, data: bytes | bytearray, durable: bool) -> None:
        """Write at `offset`, replacing any partial data that a crash left there."""
        if offset == 0:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            (self.folder / name).touch(PRIVATE_MODE)
            sync_folder(self.folder)
            sync_folder(self.folder.parent)
        with open(f"{self.folder}/{name}", "r+b", buffering=0) as file:
            if file.seek(0, os.SEEK_END) != offset:
                file.truncate(file.seek(offset))
            while data:
                data = data[file.write(data) :]
            if durable:
                sync(file.fileno())

    def _apply(self, line: dict[str, Any]) -> None:
        match line:
            case {"begun": work, "only": only}:
                self.at_work[work] = only
            case {"ended": work}:
                self.at_work.pop(work, None)
            case {"too_large": reason}:
                self.too_large = reason
            case {"commit": commit, "count": count, "paths": covered}:
                self.commits[commit] = count, covered
            case {"written": is_written}:
                if is_written and self.unwritten:
                    self._add_to_state(self.unwritten)
                self.unwritten = None
            case _:
                self._places |= line["stored"]
                edits = {
                    path: Edit(self.files.get(path), entry and Entry(*entry))
                    for path, entry in line["files"].items()
                }
                by, undoes = tuple(line["by"]), tuple(line.get("undoes", ()))
                snapshot = Snapshot(len(self.all), line["cause"], by, line["line"], edits, undoes)
                if "undoes" in line:
                    self.unwritten = snapshot
                else:
                    self._add_to_state(snapshot)

    def _add_to_state(self, snapshot: Snapshot) -> None:
        self.all.append(snapshot)
        for path, edit in snapshot.edits.items():
            if edit.new is None:
                self.files.pop(path, None)
            else:
                self.files[path] = edit.new


def edits_in(snapshots: Iterable[Snapshot]) -> dict[str, list[Edit]]:
    """Each path's edits in order, with consecutive edits joined and those that cancel dropped."""
    found: dict[str, list[Edit]] = {}
    for snapshot in snapshots:
        for path, edit in snapshot.edits.items():
            edits = found.setdefault(path, [])
            if edits and edits[-1].new == edit.old:
                edit = Edit(edits.pop().old, edit.new)
            if edit.old != edit.new:
                edits.append(edit)
    return {path: found[path] for path in sorted(found) if found[path]}


def changed_files(edits: Mapping[str, Edit]) -> dict[str, str]:
    """The edited files and links, each with "added", "changed" or "deleted"."""
    return {
        path: edit.word
        for path, edit in edits.items()
        if edit.old != edit.new and any(entry and not entry.is_folder for entry in edit)
    }


def overall(edits: Mapping[str, Sequence[Edit]]) -> dict[str, Edit]:
    return {path: Edit(made[0].old, made[-1].new) for path, made in edits.items()}


def written_and_deleted(changed: Mapping[str, str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    deleted = tuple(path for path, word in changed.items() if word == "deleted")
    return tuple(path for path, word in changed.items() if word != "deleted"), deleted
