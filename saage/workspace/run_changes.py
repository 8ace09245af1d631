"""`saage diff`, `saage compare` and `saage undo`, for runs on this machine."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from saage.config import load_credentials
from saage.errors import UsageError, system_message
from saage.masking import Masker
from saage.providers.keys import Keyring
from saage.runs import paths
from saage.runs.folder import RunFolder, RunIsLive
from saage.runs.history import History
from saage.runs.rewind import find_place
from saage.runs.undo_options import UndoOptions
from saage.values import listed
from saage.workspace import gate_changes, restore, run_apply
from saage.workspace.credential_files import is_credential_file, variables_of
from saage.workspace.disk import is_under
from saage.workspace.patch import Read, net_edits, patch
from saage.workspace.scan import Entries
from saage.workspace.secret_masker import WorkspaceMasker
from saage.workspace.snapshots import Edit, Snapshot, Snapshots, changed_files, edits_in, overall
from saage.workspace.tracker import recover, snapshots_of

UNDONE = "Some or all of these changes have since been undone."

# In state "undone", another undo restores them. The last means that another step's undo did it.
UndoState = Literal["nothing", "standing", "partly", "undone", "undone with others"]


def recorded(folder: RunFolder, history: History | None = None) -> tuple[History, Snapshots]:
    """A run's history and snapshots. If its engine was killed, this records the last changes."""
    history, snapshots = _read(folder, history)
    if snapshots.at_work and not snapshots.unwritten and not folder.is_remote:
        with suppress(RunIsLive), folder.owned(patience=0):
            history, snapshots = _read(folder)
            recover(snapshots, folder, history)
    return history, snapshots


def _read(folder: RunFolder, history: History | None = None) -> tuple[History, Snapshots]:
    history = history or History.read(folder)
    if not folder.snapshots.exists():
        raise UsageError(
            f"run {folder.id} has no snapshots of its files. A flow has them if one of its agents "
            "can write, or if it sets `snapshots: true`."
        )
    return history, snapshots_of(folder, history)


def diff(
    folder: RunFolder, name: str | None, options: Sequence[str]
) -> tuple[str, str, dict[str, str], list[str]]:
    """The step's path, the patch, the files in it, and notes for the reader."""
    history = History.read(folder)
    step = find_place(history, name)
    if commits := gate_changes.commits_at(history, step):
        text, edits, read = gate_changes.between(folder, commits, options)
        masked = masker_for(history, [(edits, read, read)]).text(os.fsdecode(text))
        return step, masked, changed_files(edits), []
    history, snapshots = recorded(folder, history)
    made = snapshots.made_by(step)
    layers, read = net_edits(snapshots, edits_in(made)), snapshots.read
    text = b"".join(patch(edits, read, read, options) for edits in layers)
    masker = masker_for(history, [(edits, read, read) for edits in layers])
    notes = _caveats(snapshots)
    if others := _concurrent_steps(history, made, step):
        notes.append(
            f"It ran at the same time as {listed(others)}, so this includes their changes."
        )
    if snapshots.undone().keys() & {each.number for each in made}:
        notes.append(UNDONE)
    files = changed_files(overall(edits_in(made)))
    return step, masker.text(os.fsdecode(text)), files, notes


def masker_for(history: History, shown: Iterable[tuple[Mapping[str, Edit], Read, Read]]) -> Masker:
    """Masks the secrets that this process knows, and those of the `.env` files in a patch."""
    listed_secrets = {
        name: os.environ[name] for name in history.opened.masked if name in os.environ
    }
    secrets = Keyring((), load_credentials).known() | load_credentials().secrets | listed_secrets
    masker = WorkspaceMasker(secrets, os.environ, history.opened.settings.workspace)
    for edits, *reads in shown:
        for path in filter(lambda path: is_credential_file(os.path.basename(path)), edits):
            for entry, read in zip(edits[path], reads, strict=True):
                masker.learn(variables_of(read(entry)) if entry and entry.digest else ())
    return masker.by_line()


def undo_state(snapshots: Snapshots, step: str) -> UndoState:
    undone, made = snapshots.undone(), snapshots.made_by(step)
    undos = [undone[each.number] for each in made if each.number in undone]
    if len(undos) < len(made):
        return "partly" if undos else "standing"
    if any(each.by == (step,) for each in undos):
        return "undone"
    return "undone with others" if made else "nothing"


def undo(
    folder: RunFolder, name: str | None, options: UndoOptions
) -> tuple[str, str, list[str], bool, list[str]]:
    """The step's path, the workspace, the files written, whether it was a redo, and notes.

    The caller owns the run.
    """
    history, snapshots = _read(folder)
    step = find_place(history, name)
    if name is None:
        snapshots = run_apply.to_undo(folder, history) or snapshots
    if not snapshots.top.is_dir():
        raise UsageError(f"the run's workspace is gone: {snapshots.top}. Restore it first.")
    try:
        notes = _caveats(snapshots)
        if recover(snapshots, folder, history):
            notes.append("This completed an earlier undo, which had been interrupted.")
        else:
            notes += _undo(folder, history, snapshots, step, options)
    except OSError as error:
        raise UsageError(f"{system_message(error)}. Fix that, then run the undo again.") from None
    done = snapshots.all[-1]
    files = list(changed_files(done.edits))
    return done.by[0], str(snapshots.top), files, done.cause == "redo", notes


def refuse_unless_it_changed(folder: RunFolder, here: Path) -> None:
    """With no run named, the user means the current folder and not a run's copy of it."""
    history = History.read(folder)
    is_on_copy = history.opened.settings.origin and not here.is_relative_to(folder.path.resolve())
    if is_on_copy and not run_apply.to_undo(folder, history):
        raise UsageError(
            f"the latest run, {folder.id}, worked on a copy and was never applied. "
            "Name the run to undo; `saage runs` lists them."
        )


def _undo(
    folder: RunFolder, history: History, snapshots: Snapshots, step: str, options: UndoOptions
) -> list[str]:
    run_apply.refuse_if_running(folder, snapshots)
    chosen = _to_undo(history, snapshots, step)
    is_redo = any(each.cause == "undo" for each in chosen)
    if chosen and options.redo not in (None, is_redo):
        state = "undone already" if is_redo else "not undone"
        raise UsageError(f"nothing was changed, because those changes are {state}")
    if not is_redo and (others := _concurrent_steps(history, chosen, step)):
        outer = paths.common([step, *others])
        raise UsageError(
            f"{step} ran at the same time as {listed(others)}, so their changes cannot be "
            "separated. To undo all of them",
            cli=f": saage undo {folder.id} {outer}",
            web=f", undo {outer or 'the whole run'}.",
        )
    edits, left_out = restore.inverse(chosen)
    kept = {
        Path(os.path.relpath(snapshots.top / path, snapshots.top)).as_posix()
        for path in options.keep
    }
    if unknown := [one for one in kept if not any(is_under(path, [one]) for path in edits)]:
        raise UsageError(
            cli=f"--keep {unknown[0]}: the undo would not change that path in the workspace",
            web=f"{unknown[0]} cannot be kept, since the undo would not change it",
            field="keep",
        )
    edits = {path: edits[path] for path in edits if not is_under(path, kept)}
    conflicts: list[str] = []
    try:
        files = _merged(
            snapshots, edits, history.lines, conflicts if options.keep_conflicts else None
        )
    except restore.Conflict as conflict:
        keeps = (f"--keep={path}" for path in (*options.keep, *conflict.paths[:10]))
        again = shlex.join(filter(None, ["saage", "undo", folder.id, step, *keeps]))
        raise UsageError(
            f"nothing was changed, because later edits conflict in {listed(conflict.paths)}. ",
            cli=f"To leave those as they are and undo the rest: {again}",
            web="Keep those as they are to undo the rest.",
            field="keep_conflicts",
        ) from None
    numbers = [each.number for each in chosen]
    snapshots.plan("redo" if is_redo else "undo", step, history.lines, files, numbers)
    blocked = restore.write_planned(snapshots)
    skipped = {
        "they are ignored, secret or too large": left_out,
        "they changed during the undo": blocked,
        "later edits conflict": conflicts,
    }
    return [
        f"Not undone, because {why}: {listed(names)}" for why, names in skipped.items() if names
    ]


def _merged(
    snapshots: Snapshots, edits: Mapping[str, list[Edit]], line: int, kept: list[str] | None
) -> Entries:
    """If `kept` is a list, conflicting paths are added to it and skipped instead of raising."""
    while True:  # skipping one file may cause a conflict for another
        try:
            return restore.merged(snapshots, edits, line)
        except restore.Conflict as conflict:
            if kept is None:
                raise
            kept += conflict.paths
            edits = {path: edits[path] for path in sorted(edits.keys() - conflict.paths)}


def _to_undo(history: History, snapshots: Snapshots, step: str) -> list[Snapshot]:
    """The step's changes or, if they are all undone, the undo of this same step."""
    undone, made = snapshots.undone(), snapshots.made_by(step)
    if (in_effect := snapshots.in_effect(step)) or not made:
        return in_effect
    undos = sorted({undone[each.number].number for each in made})
    if own := [snapshots.all[number] for number in undos if snapshots.all[number].by == (step,)]:
        return own[-1:]
    last = snapshots.all[undos[-1]]
    can_reverse = _to_undo(history, snapshots, last.by[0]) == [last]
    advice = how_to_get_back(history, last, made[0], can_reverse=can_reverse)
    raise UsageError(f"those changes are undone already. {advice}")


def how_to_get_back(history: History, undo: Snapshot, made: Snapshot, *, can_reverse: bool) -> str:
    """Advice for restoring undone changes. If the step has newer ones, an undo would hit those."""
    run_id = history.created.run_id
    if can_reverse:
        command = ["saage", "undo", run_id, *filter(None, undo.by)]
        return f"To restore them: {shlex.join(command)}"
    command = ["saage", "resume", run_id, "--from", history.step_at(made.by[0])]
    return f"To make them again: {shlex.join(command)}"


def _concurrent_steps(history: History, made: Iterable[Snapshot], step: str) -> tuple[str, ...]:
    others = (work for each in made for work in each.by if not paths.within(work, step))
    return tuple(sorted({history.step_at(work) for work in others}))


def _caveats(snapshots: Snapshots) -> list[str]:
    if not snapshots.too_large:
        return []
    why = f"The workspace was too large to record ({snapshots.too_large})"
    return [f"{why}, so this covers only what file tools changed."]


def diff_between(
    one: RunFolder, other: RunFolder, options: Sequence[str]
) -> tuple[str, dict[str, str], list[str]]:
    """The patch from one to the other, the files in it, and notes for the reader."""
    if lacking := [folder.id for folder in (one, other) if not folder.snapshots.exists()]:
        return "", {}, [f"Their files cannot be compared: run {lacking[0]} has no snapshots."]
    (history, ours), (other_history, theirs) = runs = recorded(one), recorded(other)
    if ours.too_large or theirs.too_large:
        return "", {}, ["Their files cannot be compared: a workspace was too large to record."]
    old, new = (each.files_after(own_snapshots(each, run.lines)) for run, each in runs)
    written = {path for _, each in runs for made in each.made_by() for path in made.edits}
    origins = (each.opened.settings.origin for each, _ in runs)
    links = {path for origin in origins if origin for path in origin.links}
    edits = {}
    for path in sorted(old.keys() | new.keys()):
        edit = Edit(old.get(path), new.get(path))
        is_shown = not edit.left_out or (path in written and bool(changed_files({path: edit})))
        if edit.old != edit.new and is_shown and not is_under(path, links):
            edits[path] = edit
    text = os.fsdecode(patch(edits, ours.read, theirs.read, options))
    for each in (history, other_history):
        text = masker_for(each, [(edits, ours.read, theirs.read)]).text(text)
    return text, changed_files(edits), []


def own_snapshots(snapshots: Snapshots, lines: int) -> int:
    """The number of snapshots, without those of undos after the ledger ended at `lines`."""
    own = (s.number + 1 for s in snapshots.all if s.cause == "run" or s.line < lines)
    return max(own, default=0)
