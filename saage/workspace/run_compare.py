"""The diff between the files of two runs, each as the run left them."""

from __future__ import annotations

import os
from collections.abc import Sequence

from saage.runs.folder import RunFolder
from saage.workspace.patch import patch
from saage.workspace.run_changes import masker_for, recorded
from saage.workspace.run_repository import is_under
from saage.workspace.snapshots import Edit, Snapshots, changed_files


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
    """How many there are, less those of an undo since its ledger of that many lines stopped."""
    own = (s.number + 1 for s in snapshots.all if s.cause == "run" or s.line < lines)
    return max(own, default=0)
