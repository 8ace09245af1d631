"""What a run changed in its workspace: as a patch, and taken back."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from saage.api.arguments import checked
from saage.api.runs import remote_progress
from saage.errors import UsageError
from saage.runs.folder import RunFolder, runs_root
from saage.runs.ledger import LedgerReader
from saage.runs.records import RunOpened
from saage.runs.run_list import list_infos
from saage.runs.undo_options import UndoOptions


class Diff(Struct, frozen=True):
    run_id: str
    step: str  # its path; empty for the whole run
    patch: str  # bytes that are not UTF-8 are surrogates, as in `os.fsdecode`
    files: dict[str, str]  # path: added, changed or deleted
    notes: list[str]


class Undo(Struct, frozen=True):
    run_id: str
    step: str
    workspace: str
    files: list[str]  # those that it wrote or deleted
    is_redo: bool  # it took back an earlier undo
    notes: list[str]


@checked
def diff_run(
    run: str | None = None, step: str | None = None, *, stat: bool = False, binary: bool = True
) -> Diff:
    """What a run, or one of its steps or turns, changed, as a patch that `git apply` takes.

    With `stat`, a count of lines for each file. Without `binary`, binary files are only named.
    """
    folder = run_here(run)
    options = ["--stat=100"] if stat else ["--patch", *(["--binary"] if binary else [])]
    if folder.is_remote:
        from saage.remote import changes

        return Diff(folder.id, *changes.diff(folder, step, options, _say))
    from saage.workspace import run_changes

    return Diff(folder.id, *run_changes.diff(folder, step, options))


@checked
def undo_run(
    run: str | None = None,
    step: str | None = None,
    *,
    keep: Sequence[str] = (),
    keep_conflicts: bool = False,
    redo: bool | None = None,
) -> Undo:
    """Take back what a run or a step changed, and keep later edits. A second call undoes that.

    On a conflict it raises `UsageError`, and changes nothing. The paths in `keep`, from the top of
    the workspace, stay as they are; with `keep_conflicts`, so do those in conflict. With `redo`
    true it only brings changes back, and with false it only takes them back, so that a repeated
    call is refused. A run that was handed off is undone on its box.
    """
    wish = UndoOptions(tuple(keep), keep_conflicts, redo)
    if (folder := run_here(run)).is_remote:
        from saage.remote import changes

        return Undo(folder.id, *changes.undo(folder, step, wish, _say))
    from saage.workspace import run_changes

    with folder.owned():
        if run is None:
            run_changes.refuse_unless_it_changed(folder, Path.cwd())
        return Undo(folder.id, *run_changes.undo(folder, step, wish))


def run_here(run: str | None) -> RunFolder:
    """By default, the latest run whose workspace holds the current folder, or else the latest."""
    if run is not None:
        return RunFolder.find(run)
    folders = [RunFolder(runs_root() / i.run_id) for i in list_infos() if i.status != "damaged"]
    if not folders:
        raise UsageError("there are no runs yet")
    return next(filter(_works_here, folders), folders[0])


def _works_here(folder: RunFolder) -> bool:
    if folder.is_remote:
        from saage.remote.changes import came_from

        return came_from(folder, Path.cwd())
    opened = next((r for r in LedgerReader(folder) if isinstance(r, RunOpened)), None)
    if opened is None:
        return False
    places = (opened.settings, opened.settings.origin)
    return any(Path.cwd().is_relative_to(each.workspace) for each in places if each)


def _say(line: str) -> None:
    remote_progress.get(lambda line: None)(line)
