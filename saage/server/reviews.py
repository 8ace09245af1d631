"""The diffs that pages show. Each has a version, which is cheaper to compute than the patch."""

from __future__ import annotations

import hashlib
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from saage import api
from saage.errors import UsageError
from saage.remote.remote_run import QUICK_SECONDS, RemoteRun, refresh
from saage.runs import paths
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.rewind import find_place
from saage.server import background
from saage.server.replies import Conflict, NotFound
from saage.server.state import ServerState
from saage.views.diff import Patch
from saage.workspace import run_changes
from saage.workspace.gate_changes import commits_at
from saage.workspace.snapshots import Snapshots, edits_in


class Subject(NamedTuple):
    """What to diff: a run, one of its steps, or its files against another run's."""

    run_id: str
    step: str = ""  # by its name for the API
    other: str = ""


class Changes(NamedTuple):
    """The current state of a run's or a step's changes."""

    version: str
    step: str  # its path
    name: str  # identifies this step to the API
    undo: run_changes.UndoState = "nothing"
    applied: run_changes.UndoState | None = None  # of its apply, if the run works on a copy
    around: str | None = None  # the step in whose worktree it works
    is_recorded: bool = True
    is_gate: bool = False  # these are the changes that a gate in a worktree asks about


def changes_of(state: ServerState, run_id: str, name: str = "") -> Changes:
    with state.runs.get(run_id).view() as view:
        folder, history, status = view.folder, view.report.history, view.report.status
        name, step = _place(history, name)
        if commits := commits_at(history, step):
            return Changes(_digest(commits), step, name, is_gate=True)
        around, is_apart = _worktree_around(history, step), history.opened.settings.origin
        lines = history.lines
    if not (folder.is_remote or folder.snapshots.exists()):
        return Changes("none", step, name, around=around, is_recorded=False)
    if folder.is_remote or (status != "running" and _snapshots(folder).at_work):
        _catch_up(folder.path, lines, time.monotonic() // 60)
    log = _log_of(folder)
    version, undo = _version_and_undo(log, _stamp(log), step)
    applied = folder.path / "applied"
    return Changes(
        version,
        step,
        name,
        undo,
        _version_and_undo(applied, _stamp(applied), paths.ROOT)[1] if is_apart else None,
        around,
    )


def step_name(state: ServerState, run_id: str, name: str) -> str:
    """The name that identifies the step to the API."""
    with state.runs.get(run_id).view() as view:
        return _place(view.report.history, name)[0]


def _place(history: History, name: str) -> tuple[str, str]:
    """The step's name for the API, and its path. In a URL, a path takes priority over an id."""
    name = f"/{name}" if name and name in history.steps else name
    try:
        return name, find_place(history, name or None)
    except UsageError as error:
        raise NotFound.of(error) from None


def version_of(state: ServerState, subject: Subject) -> str:
    if not subject.other:
        return changes_of(state, subject.run_id, subject.step).version
    counts = []
    for run_id in (subject.run_id, subject.other):
        own = changes_of(state, run_id).version
        with state.runs.get(run_id).view() as view:
            folder, lines = view.folder, view.report.history.lines
        counts.append((own, run_changes.own_snapshots(_snapshots(folder), lines)))
    return _digest(counts)


@lru_cache(12)
def patch_of(state: ServerState, subject: Subject, version: str) -> Patch:
    """An outdated version can still be read while it is in the cache."""
    if version != version_of(state, subject):
        raise Conflict("These changes are out of date. Reload the page for the newest.")
    found: api.Diff | api.Comparison
    with state.jobs.http_errors(subject.run_id):
        if subject.other:
            found = api.compare_runs(subject.run_id, subject.other, binary=False)
        else:
            found = api.diff_run(subject.run_id, subject.step or None, binary=False)
    patch = Patch(found.patch)
    patch.notes += (note for note in found.notes if note != run_changes.UNDONE)  # it may not last
    return patch


def step_for_gate(history: History, gate_id: str) -> str:
    """A gate is about the run's changes so far or, in a worktree, about those made there."""
    path = gate_id.rpartition("@")[0]
    is_apart = commits_at(history, path) or _worktree_around(history, path) is not None
    return history.step_at(path) if is_apart else ""


def _worktree_around(history: History, path: str) -> str | None:
    """The outermost step that has made a worktree for it."""
    for outer in paths.enclosing(path):
        if state := history.steps.get(outer):
            has_own = any(effect.kind == "worktree" for _, effect in state.effects.values())
            if has_own or (state.started.type == "hill_climb" and path[len(outer)] == "["):
                return outer
    return None


@lru_cache(256)
def _version_and_undo(log: Path, stamp: object, step: str) -> tuple[str, run_changes.UndoState]:
    snapshots = _read(log, stamp)
    return _digest(edits_in(snapshots.made_by(step))), run_changes.undo_state(snapshots, step)


def _snapshots(folder: RunFolder) -> Snapshots:
    return _read(log := _log_of(folder), _stamp(log))


@lru_cache(4)
def _read(log: Path, _stamp: object) -> Snapshots:
    return Snapshots(log, Path())


@lru_cache(64)
def _catch_up(run: Path, _lines: int, _minute: float) -> None:
    """Fetch a remote run's changes, or record a killed run's. The patch reports any error."""
    with suppress(UsageError):
        if (folder := RunFolder(run)).is_remote:
            refresh(RemoteRun(folder), background.log, with_logs=True, patience=QUICK_SECONDS)
        else:
            run_changes.recorded(folder)


def _log_of(folder: RunFolder) -> Path:
    """Of a remote run's snapshots, only the log is copied here."""
    return folder.remote if folder.is_remote else folder.snapshots


def _stamp(log: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        found = (log / "log.jsonl").stat()
        return found.st_size, found.st_mtime_ns
    return None


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
