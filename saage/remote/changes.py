"""`saage diff` and `saage undo` for a run that was handed off. No workspace here is written to."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from saage.errors import UsageError
from saage.files import remove
from saage.remote.checkpoint_mirror import FILES, SNAPSHOT_CONTENTS, SNAPSHOT_LOG, Mirror, Snapshot
from saage.remote.control import engine_request
from saage.remote.pack import placed
from saage.remote.protocol import Say, ShowChanges, UndoChanges, Unreachable
from saage.remote.remote_run import RemoteRun, is_log
from saage.runs.folder import RunFolder
from saage.runs.undo_options import UndoOptions
from saage.values import duration
from saage.workspace.credential_files import is_credential_file, variables_of


def came_from(folder: RunFolder, place: Path) -> bool:
    """Whether the workspace that was handed off holds this place."""
    return PurePosixPath(placed(place)).is_relative_to(RemoteRun(folder).placement.workspace)


def diff(
    folder: RunFolder, step: str | None, options: Sequence[str], say: Say
) -> tuple[str, str, dict[str, str], list[str]]:
    """As `run_changes.diff`: from the box, or else from the mirror."""
    run = RemoteRun(folder)
    environment = run.handoff.needs.environment(insist=False)
    try:
        with run.connect(say) as connection:
            connection.send(ShowChanges(run.placement, step, options, environment))
            path, patch, files, notes = json.loads(connection.receive_bytes())
    except Unreachable as error:
        with run.mirror() as mirror:
            if (manifest := run.recover(mirror, say, only=_is_for_diff)) is None:
                raise
            path, patch, files, notes = _mirrored_diff(run, mirror, manifest.latest, step, options)
        age = duration(max(time.time() - manifest.latest.at, 0))
        notes.append(f"This is the run as it was fetched or mirrored {age} ago: {error}")
    return path, patch, files, notes


def _is_for_diff(name: str) -> bool:
    return is_log(name) or name == SNAPSHOT_CONTENTS or _is_credential_file(name)


def _is_credential_file(name: str) -> bool:
    return name.startswith(FILES) and is_credential_file(os.path.basename(name))


def _mirrored_diff(
    run: RemoteRun, mirror: Mirror, latest: Snapshot, step: str | None, options: Sequence[str]
) -> tuple[str, str, dict[str, str], list[str]]:
    from saage.workspace import run_changes
    from saage.workspace.secret_masker import WorkspaceMasker

    listing = mirror.listing(latest)
    try:
        for name in listing.keys() & {SNAPSHOT_LOG, SNAPSHOT_CONTENTS}:
            mirror.write_file(listing[name], run.folder.snapshots / os.path.basename(name))
        path, patch, files, notes = run_changes.diff(run.folder, step, options)
    finally:
        remove(run.folder.snapshots)  # the mirror has them, and this copy would go stale
    masker = WorkspaceMasker({}, {}, str(run.folder.spool))  # which is empty here
    for name in filter(_is_credential_file, listing):  # the box would mask what these hold
        masker.learn(variables_of(b"".join(map(mirror.get, listing[name].chunks))))
    return path, masker.text(patch), files, notes


def undo(
    folder: RunFolder, step: str | None, wish: UndoOptions, say: Say
) -> tuple[str, str, list[str], bool, list[str]]:
    """As `run_changes.undo`, in the workspace on the box."""
    run = RemoteRun(folder)
    box, is_asked = run.handoff.target, False
    secrets = engine_request(run.handoff, "cancel", {}).secrets  # a missing one is no obstacle
    try:
        with run.connect(say) as connection:
            run.sync(connection)
            is_asked = True
            connection.send(UndoChanges(run.placement, step, wish, secrets))
            path, workspace, files, is_redo, notes = json.loads(connection.receive_bytes())
            with suppress(UsageError):  # so that the log of snapshots here has the undo
                run.sync(connection, with_logs=True)
    except Unreachable as error:
        if is_asked:  # a second undo would bring the changes back
            advice = f"; `saage diff {run.id} --stat` shows if it did."
            problem = f"{error}\nThe remote machine may have done the undo"
            raise Unreachable(problem, cli=advice, web=".") from None
        advice = "Nothing was changed: this run can be undone only on its remote machine."
        raise Unreachable(f"{error}\n{advice}") from None
    notes.insert(0, f"That is on {box}. No local file, fetched result or branch has changed.")
    return path, f"{box}:{workspace}", files, is_redo, notes
