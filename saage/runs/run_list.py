"""Lists runs quickly, reading only the ends of each ledger. Also finds runs in a workspace."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec
from msgspec import Struct

from saage.runs import effect_kinds, paths
from saage.runs.folder import RunFolder
from saage.runs.records import Failure, RunCreated, RunEnded, RunStatus

_BLOCK = 8192
_QUESTION = f'"kind":"{effect_kinds.QUESTION.tag}"'.encode()


class RunInfo(Struct):
    run_id: str
    status: RunStatus | Literal["damaged"]
    position: str = ""
    flow: str = ""
    flow_path: str | None = None
    started_at: float = 0.0
    updated_at: float = 0.0
    cost_usd: float | None = None  # known once it has ended
    commands_running: list[str] = []  # those that outlived their engine
    target: str | None = None  # the remote target that it was handed off to
    tolerated: int = 0  # how many failures it tolerated; known once it has ended


class _Place(Struct):
    t: str
    at: float = 0.0
    path: str = ""
    step: str = ""
    part: str = ""
    kind: str = ""
    steps: tuple[str, ...] = ()  # those that are retired


class _Knobs(Struct):
    knobs: dict[str, Any] = {}


_created = msgspec.json.Decoder(RunCreated)
_ended = msgspec.json.Decoder(RunEnded)
_place = msgspec.json.Decoder(_Place)
_knobs = msgspec.json.Decoder(_Knobs)


def list_infos() -> list[RunInfo]:
    """Newest first."""
    infos = filter(None, map(read_info, RunFolder.all()))
    return sorted(infos, key=lambda info: (info.started_at, info.run_id), reverse=True)


@contextmanager
def announced(folder: RunFolder, workspace: str) -> Iterator[tuple[str, ...]]:
    """Register this run's workspace, and yield the ids of the other running runs that use it.

    Each running run has a file in `live/`, so old runs do not have to be read.
    """
    own, others = folder.path.parent.with_name("live") / folder.id, []
    with suppress(OSError):  # this is only for a warning, so it must not stop the run
        own.parent.mkdir(mode=0o700, exist_ok=True)
        own.write_bytes(os.fsencode(workspace))
        for file in sorted(set(own.parent.iterdir()) - {own}):
            if not RunFolder(folder.path.with_name(file.name)).is_live():
                file.unlink(missing_ok=True)  # its engine was killed
                continue
            theirs = Path(os.fsdecode(file.read_bytes()))
            if theirs.is_relative_to(workspace) or theirs in Path(workspace).parents:
                others.append(file.name)
    try:
        yield tuple(others)
    finally:
        with suppress(OSError):
            own.unlink()


def read_info(folder: RunFolder) -> RunInfo | None:
    """None if the run never began."""
    try:
        with open(os.path.join(folder.path, "ledger.jsonl"), "rb") as file:
            first = file.readline()
            if not first.endswith(b"\n"):
                return None
            created = _created.decode(first)
            info = RunInfo(
                folder.id, "interrupted", "", created.flow, created.flow_path, created.at
            )
            if folder.is_remote:
                info.target = (folder.remote / "target").read_text()
            if not _read_end(file, info):
                if folder.is_live():
                    info.status = "running"
                else:
                    _read_end(file, info)  # it may have ended a moment ago
            return info
    except FileNotFoundError:
        return None
    except (OSError, ValueError):
        return RunInfo(folder.id, "damaged")


def read_knobs(folder: RunFolder) -> dict[str, Any]:
    """The knobs that the run started with. A fork's come after the lines that it inherited."""
    with folder.ledger.open("rb") as file:
        is_fork = _created.decode(file.readline()).fork is not None
        lines = _lines_backwards(file) if is_fork else file
        opened = next((line for line in lines if line.startswith(b'{"t":"opened"')), b"{}")
    return _knobs.decode(opened).knobs


def read_error(folder: RunFolder) -> Failure | None:
    """The error of a run that has failed."""
    with folder.ledger.open("rb") as file:
        return _ended.decode(next(_lines_backwards(file), b"")).error


class OpenQuestions:
    """Follows only a ledger's open gates and questions, which is much faster than a `History`."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._offset = folder, 0
        self._open: dict[str, _Place] = {}

    def parts(self) -> list[str]:
        """The place of each within its step, as of now. A gate's is empty."""
        with suppress(OSError, ValueError), self._folder.ledger.open("rb") as file:
            file.seek(self._offset)
            for line in takewhile(lambda line: line.endswith(b"\n"), file):
                if self._open or _QUESTION in line:
                    self._apply(_place.decode(line))
                self._offset += len(line)
        return [place.part for place in self._open.values()]

    def _apply(self, place: _Place) -> None:
        path = paths.join(place.step, place.part)
        if place.t == "intent" and place.kind == effect_kinds.QUESTION:
            self._open[path] = place
        elif place.t in ("effect", "abandoned"):
            self._open.pop(path, None)
        elif gone := set(place.steps):
            self._open = {p: q for p, q in self._open.items() if not paths.within_any(q.step, gone)}


def _read_end(file: BinaryIO, info: RunInfo) -> bool:
    """Fill in what the last lines say. True if the run has ended."""
    lines = (line for line in _lines_backwards(file) if b"\0" not in line)
    for count, line in enumerate(lines):
        place = _place.decode(line)
        info.updated_at = max(info.updated_at, place.at)
        if place.t == "ended" and count == 0:
            ended = _ended.decode(line)
            info.status, info.position = ended.status, ended.position
            info.cost_usd, info.tolerated = ended.usage.cost_usd, ended.tolerated
            return True
        if place.path or place.step:
            info.position = place.path or place.step
            break
    return False


def _lines_backwards(file: BinaryIO) -> Iterator[bytes]:
    """Whole lines, last first. An incomplete last line is skipped."""
    end, size = file.seek(0, os.SEEK_END), _BLOCK
    while end > 0:
        start = file.seek(max(end - size, 0))
        lines = file.read(end - start).split(b"\n")[:-1]
        whole = lines[1:] if start else lines
        yield from reversed(whole)
        if start == 0:
            return
        if whole:
            end = start + len(lines[0]) + 1
        size *= 2
