"""Takes the first and the last snapshot of a run's workspace."""

from __future__ import annotations

from contextlib import suppress

from saage.engine.run_context import RunContext
from saage.errors import Halt
from saage.runs import paths
from saage.runs.records import RunEnded
from saage.workspace.snapshots import written_and_deleted
from saage.workspace.tracker import Tracker, snapshots_of
from saage.workspace.walk import MOST_WRITTEN


async def start_tracking(run: RunContext) -> None:
    snapshots = snapshots_of(run.recorder.folder, run.recorder.history)
    needs_all = run.flow.spec.snapshots or run.flow.commits or run.settings.origin
    run.tracker = Tracker(snapshots, run.recorder, limited=not needs_all)
    await run.tracker.scan()  # also after a stop: a fork must know when the user edited
    if run.flow.commits and not snapshots.commits:
        from saage.workspace.commit import note_start

        note_start(snapshots)


async def finish_tracking(tracker: Tracker, ended: RunEnded) -> None:
    with suppress(Halt):  # the disk is full, and the next engine will record the rest
        await tracker.finish()
    written, deleted = written_and_deleted(tracker.files_changed_by(paths.ROOT))
    ended.files, ended.deleted = written[:MOST_WRITTEN], deleted[:MOST_WRITTEN]
    ended.more_files = max(len(written), len(deleted)) > MOST_WRITTEN
