"""`saage diff` and `saage undo`, done on the box."""

from __future__ import annotations

import json
import os

from saage.errors import UsageError
from saage.remote.host.layout import HostedRun
from saage.remote.protocol import Connection, ShowChanges, UndoChanges
from saage.workspace import run_changes


def answer_about_changes(
    connection: Connection, hosted: HostedRun, request: ShowChanges | UndoChanges
) -> None:
    if not hosted.has_begun():
        raise UsageError(f"run {hosted.run.id} has not begun, so it has changed no files")
    if isinstance(request, ShowChanges):
        os.environ.update(request.environment)
        answer: object = run_changes.diff(hosted.run, request.step, request.options)
    else:
        os.environ.update(request.secrets.environment)
        answer = _undo(hosted, request)
    connection.send_bytes(json.dumps(answer).encode())  # msgspec refuses surrogates


def _undo(hosted: HostedRun, request: UndoChanges) -> tuple[str, str, list[str], bool, list[str]]:
    """It ends with a checkpoint, so that the undo survives a move to another machine."""
    from saage.remote.host.checkpoints import catch_up
    from saage.remote.host.upload import upload
    from saage.remote.s3 import Bucket

    run, placement = hosted.run, request.placement
    if not hosted.set_up.exists():  # the set-up ends by putting the checkpoint's files back
        raise UsageError(
            f"run {run.id} has moved here, and its --ws-setup has not finished; "
            f"`saage remote status {run.id}` shows its progress"
        )
    try:
        with run.owned():
            step, workspace, files, is_redo, notes = run_changes.undo(
                run, request.step, request.wish
            )
            hosted.mark_uncopied()
            hosted.claim(wait=True)  # the last daemon may still be uploading
        try:
            catch_up(hosted, placement)
            if storage := request.secrets.storage:
                upload(hosted, placement, Bucket(storage, placement))
        except (OSError, UsageError) as error:
            notes.append(f"This undo is only on the remote machine; mirroring failed: {error}")
    finally:
        hosted.release()
    return step, workspace, files, is_redo, notes
