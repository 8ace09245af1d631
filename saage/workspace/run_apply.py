"""`saage apply`: merges the changes in a run's own worktree into the workspace that it came from.

What it writes, and what was there before, go into a second store of snapshots, `applied/`. So the
next call can finish an apply that was killed, and `saage undo` can undo one. The `line` of each
apply there is the number of the run's snapshots that it included. Every caller owns the run.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from saage.errors import UsageError, system_message
from saage.runs import paths
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.records import Origin
from saage.values import listed
from saage.workspace import restore, run_worktree
from saage.workspace.disk import is_under
from saage.workspace.git import UserGit, valid_ref
from saage.workspace.scan import Entries
from saage.workspace.snapshots import Edit, Snapshot, Snapshots, changed_files, edits_in, overall
from saage.workspace.tracker import recover, snapshots_of
from saage.workspace.walk import is_installed

Edits = dict[str, list[Edit]]


def apply(folder: RunFolder) -> tuple[str, list[str], list[str], list[str]]:
    """The workspace, the files written there, those that stay in the worktree, and notes."""
    history = History.read(folder)
    if (origin := history.opened.settings.origin) is None:
        raise UsageError(
            f"run {folder.id} has no worktree: it made its changes in "
            f"{history.opened.settings.workspace} directly"
        )
    if not Path(origin.workspace).is_dir():
        raise UsageError(f"the workspace is gone: {origin.workspace}. Restore it first.")
    try:
        return origin.workspace, *_apply(folder, history, origin)
    except OSError as error:
        raise UsageError(f"{system_message(error)}. Fix that, then apply again.") from None


def unapplied_work(folder: RunFolder) -> Iterator[str]:
    """Describes the work that pruning the run would lose, and how to get it."""
    if not (top := run_worktree.place_in(folder)).exists():
        return
    history = History.read(folder)
    if origin := history.opened.settings.origin:
        own = _up_to_date(folder, history)
        pending = overall(_pending(history, origin, own, _applied(folder, origin)))
        if files := tuple(path for path in changed_files(pending) if not pending[path].left_out):
            yield (
                f"its changes were never applied: {listed(files)}\n"
                f"  To apply them: saage apply {folder.id}"
            )
        written = _left_out(overall(_changes(history, origin, own, 0)))[0]
        results = (path for path in written if os.path.lexists(own.top / path))
        if files := tuple(path for path in results if not is_installed(str(own.top / path))):
            yield (
                f"it has the only copy of ignored or large results: {listed(files)}\n"
                f"  Move or delete them. They are in {own.top}"
            )
    if run_worktree.has_own_commits(top, but="HEAD"):
        log = shlex.join(["git", "-C", str(top), "log", "--all", "--oneline"])
        yield f"its worktree has commits on other branches\n  To list them: {log}"


def refuse_if_running(folder: RunFolder, snapshots: Snapshots) -> None:
    if snapshots.at_work:
        raise UsageError(
            f"a command of run {folder.id} is still running. ",
            cli=f"Stop it with: saage cancel {folder.id}",
            web="Cancel the run first.",
        )


def to_undo(folder: RunFolder, history: History) -> Snapshots | None:
    """The snapshots of `saage apply`, if the run was ever applied."""
    origin = history.opened.settings.origin
    if origin is None or not (folder.path / "applied").exists():
        return None
    applied = _applied(folder, origin)
    if applied.unwritten and applied.unwritten.cause == "run":
        restore.write_planned(applied)
    return applied if applied.made_by() else None


def _apply(
    folder: RunFolder, history: History, origin: Origin
) -> tuple[list[str], list[str], list[str]]:
    own, applied = _up_to_date(folder, history), _applied(folder, origin)
    refuse_if_running(folder, own)
    known, uncommitted = len(applied.all), _uncommitted(applied.top)
    blocked = restore.write_planned(applied) if applied.unwritten else []
    if pending := _pending(history, origin, own, applied):
        _refuse_if_stashed(folder, own, pending)
        edits = {p: made for p, made in pending.items() if not any(e.left_out for e in made)}
        applied.plan("run", paths.ROOT, len(own.all), _merged(history, own, applied, edits), ())
        blocked += restore.write_planned(applied)
    written = edits_in(each for each in applied.all[known:] if each.cause == "run")
    files = [path for path in changed_files(overall(written)) if path not in blocked]
    everything = overall(_changes(history, origin, own, 0))
    left, kept = _left_out(everything)
    notes = _notes(folder, history, own, left)
    if kept:
        notes.append(f"Ignored or too large, so they were not deleted: {listed(kept)}")
    # A file that the run created is not the user's, even if an earlier run or apply wrote it.
    theirs = {path for path in uncommitted.intersection(files, everything) if everything[path].old}
    if gone := theirs and theirs - _uncommitted(applied.top):
        notes.append(
            f"This removed all your uncommitted work in {listed(sorted(gone))}, since the "
            f"run had removed it from its copy. To get it back: saage undo {folder.id}"
        )
    if blocked:
        notes.append(f"Skipped, because they changed during the apply: {listed(blocked)}")
    if files and (other := _ancestor_in_workspace(history)):
        notes.append(
            f"The changes of run {other} are there too. To keep only this run's: "
            f"saage undo {folder.id}; saage undo {other}; saage apply {folder.id}"
        )
    return files, left, notes


def _left_out(edits: dict[str, Edit]) -> tuple[list[str], list[str]]:
    """The ignored or large paths that the run wrote, and those that it deleted."""
    left_out = {path: edit for path, edit in edits.items() if edit.left_out}
    results = changed_files(left_out).keys() | {p for p, edit in left_out.items() if not edit.old}
    outermost = sorted(p for p in results if not is_under(p.rpartition("/")[0], results))
    return [p for p in outermost if left_out[p].new], [p for p in outermost if not left_out[p].new]


def _uncommitted(workspace: Path) -> set[str]:
    """The files that differ from HEAD, or are untracked. None outside a repository."""
    git = UserGit(workspace)
    if not git.resolve("HEAD"):
        return set()
    edited = git.names("diff", "--name-only", "--no-renames", "--relative", "HEAD", "--")
    return {*edited, *git.names("ls-files", "--others", "--exclude-standard")}


def _refuse_if_stashed(folder: RunFolder, own: Snapshots, pending: Edits) -> None:
    """To snapshots, a stash of the user's uncommitted work looks like the run's deletion of it."""
    top = run_worktree.place_in(folder)
    stashed = {top / name for name in run_worktree.stashed_files(top)}
    if files := tuple(p for p in changed_files(overall(pending)) if own.top / p in stashed):
        stash = shlex.join(["git", "-C", str(top), "stash"])
        raise UsageError(
            f"nothing was changed, because the run left {listed(files)} in a git stash, which may "
            f"contain your own work. Restore the stash, then apply again: {stash} pop\n"
            f"If you do not need it: {stash} drop"
        )


def _applied(folder: RunFolder, origin: Origin) -> Snapshots:
    return Snapshots(folder.path / "applied", Path(origin.workspace))


def _up_to_date(folder: RunFolder, history: History) -> Snapshots:
    """The run's snapshots, with what a person has edited in its worktree since."""
    own = snapshots_of(folder, history)
    if own.top.is_dir():
        recover(own, folder, history)
        if not own.at_work:
            own.add("user", (), history.lines, own.scanner.scan(limited=False))
    return own


def _pending(history: History, origin: Origin, own: Snapshots, applied: Snapshots) -> Edits:
    return _changes(history, origin, own, max((s.line for s in applied.in_effect()), default=0))


def _changes(history: History, origin: Origin, own: Snapshots, start: int) -> Edits:
    """The edits from snapshot `start` on, split at forks: the workspace may have earlier ones."""
    forks = history.created.fork.snapshots if history.created.fork else ()
    found: Edits = {}
    for first, end in pairwise(sorted({start, len(own.all), *(n for n in forks if n > start)})):
        made = (_user_edits(s, origin) if s.cause == "user" else s for s in own.all[first:end])
        for path, edits in edits_in(made).items():
            if not is_under(path, origin.links):
                found.setdefault(path, []).extend(edits)
    return found


def _user_edits(snapshot: Snapshot, origin: Origin) -> Snapshot:
    """Keep only the edits that the user made in the worktree; the workspace has the others.

    Files that snapshots leave out are dropped, since copying alone may have changed their stamps.
    """
    edits = snapshot.edits.items() if snapshot.number >= origin.own_from else ()
    return snapshot._replace(edits={path: edit for path, edit in edits if not edit.left_out})


def _merged(history: History, own: Snapshots, applied: Snapshots, edits: Edits) -> Entries:
    applied.add("user", (), 0, applied.scanner.look(edits))
    for path, made in edits.items():
        reached = [n for n, edit in enumerate(made, 1) if edit.new == applied.files.get(path)]
        del made[: max(reached, default=0)]
        for entry in (entry for edit in made for entry in edit if entry and entry.digest):
            applied.store(own.read(entry))
    try:
        return restore.merged(applied, edits, 0)
    except restore.Conflict as conflict:
        advice, command = "Revert those edits, then apply again", ""
        if other := _ancestor_in_workspace(history):
            advice = f"If run {other} made them, undo it first"
            command = f": saage undo {other}"
        where = f"\nThe run's own versions are in {own.top}"
        raise UsageError(
            f"nothing was changed, because edits in {applied.top} conflict in "
            f"{listed(conflict.paths)}. {advice}",
            cli=command + where,
            web=where,
        ) from None


def _ancestor_in_workspace(history: History) -> str | None:
    """A run that this one was forked from, whose later changes `saage undo` would take out."""
    fork = history.created.fork
    for run_id, shared in zip(fork.runs, fork.snapshots, strict=True) if fork else ():
        with suppress(UsageError):  # it was pruned
            if (folder := RunFolder.find(run_id)).id == run_id:
                theirs = History.read(folder)
                if origin := theirs.opened.settings.origin:
                    if _applied(folder, origin).in_effect():
                        return run_id
                elif any(s.number >= shared for s in snapshots_of(folder, theirs).in_effect()):
                    return run_id
    return None


def _notes(folder: RunFolder, history: History, own: Snapshots, left: list[str]) -> list[str]:
    notes, top = [], run_worktree.place_in(folder)
    if not (history.ended and history.ended.status == "completed"):
        notes.append("The run has not completed, so these are its changes so far.")
    if left:
        notes.append(f"Ignored or too large, so they stay in {own.top}: {listed(left)}")
    if (top / ".git/objects/info/alternates").exists() and run_worktree.has_own_commits(top):
        refs = valid_ref(f"+refs/heads/*:refs/remotes/{folder.id}/*")
        fetch = shlex.join(["git", "fetch", "--no-tags", str(top), refs])
        notes.append(f"Its commits stay in its worktree. To fetch them: {fetch}")
    return notes
