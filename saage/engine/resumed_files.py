"""Brings a run's snapshots up to date for a resume, and rewinds its files for `--from`."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from saage.engine.abandon import retire, stop_commands
from saage.errors import UsageError, system_message
from saage.runs import paths
from saage.runs.folder import RunFolder
from saage.runs.history import History
from saage.runs.recorder import Recorder
from saage.runs.records import Retired
from saage.threads import to_its_end
from saage.values import listed
from saage.workspace import restore
from saage.workspace.run_changes import how_to_get_back
from saage.workspace.scan import Entries
from saage.workspace.snapshots import Snapshot
from saage.workspace.tracker import recover, snapshots_of

_KEEP_FILES = "or add --keep-files to leave all files as they are"


class ResumedFiles:
    def __init__(self, folder: RunFolder, history: History, rewound: Retired | None) -> None:
        """Records what a killed engine left, and refuses a rewind that cannot be done."""
        self._folder, self._history = folder, history
        self._snapshots = snapshots_of(folder, history)
        self._left_out: list[str] = []
        with _refusing():
            recover(self._snapshots, folder, history)
            if rewound:
                self._without(self._made_by(rewound))

    async def rewind(self, recorder: Recorder, retired: Retired) -> None:
        """Forget the steps, and undo their file changes.

        The plan for the files is on disk before the ledger's record, and only counts together with
        it. So a kill leaves both rewound, or neither.
        """
        snapshots, history = self._snapshots, self._history
        await stop_commands(recorder, retired.steps)
        with _refusing():
            recover(snapshots, self._folder, history)
            made = self._made_by(retired)
            numbers = [each.number for each in made]
            snapshots.plan("rewind", retired.steps[0], history.lines, self._without(made), numbers)
            await retire(recorder, retired)
            recorder.sync_now()
            self._left_out += await to_its_end(restore.write_planned, snapshots)
        if snapshots.too_large:
            self._left_out.append("what commands changed, in a workspace too large to record")

    def warnings(self) -> Iterator[str]:
        if self._left_out:
            yield f"--from could not rewind {listed(self._left_out)}"
        undone = self._snapshots.undone()
        made = [each for each in self._snapshots.made_by() if each.number in undone]
        firsts = {undone[each.number].by[0]: each for each in reversed(made)}
        for step, first in sorted(firsts.items()):
            is_over = step in self._history.steps and bool(self._history.steps[step].finished)
            advice = how_to_get_back(
                self._history, undone[first.number], first, can_reverse=is_over
            )
            yield (
                f"the changes of {step or 'its finished steps'} were undone, and will not be made "
                f"again. {advice}"
            )

    def _made_by(self, retired: Retired) -> list[Snapshot]:
        steps, made = set(retired.steps), []
        for snapshot in self._snapshots.made_by():
            others = [work for work in snapshot.by if not paths.within_any(work, steps)]
            if not others:
                made.append(snapshot)
            elif len(others) < len(snapshot.by):
                raise UsageError(
                    f"{retired.steps[0]} ran alongside {self._history.step_at(others[0])}, so "
                    "their file changes cannot be separated. ",
                    cli=f"Use --from {shlex.quote(paths.common(snapshot.by))}, {_KEEP_FILES}.",
                    web=f"Redo from {paths.common(snapshot.by) or 'the start'}.",
                    field="keep_files",
                )
        return made

    def _without(self, made: list[Snapshot]) -> Entries:
        undone = self._snapshots.undone()
        edits, self._left_out = restore.inverse(s for s in made if s.number not in undone)
        try:
            return restore.merged(self._snapshots, edits, self._history.lines)
        except restore.Conflict as conflict:
            raise UsageError(
                "cannot rewind the files, because later edits conflict in "
                f"{listed(conflict.paths)}. Revert those edits",
                cli=f", {_KEEP_FILES}.",
                web=" first.",
                field="keep_files",
            ) from None


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot record or rewind the files: {system_message(error)}") from None
