"""`protect`: undoes a step's changes to protected files, and fails the step."""

from __future__ import annotations

import hashlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from msgspec.structs import replace

from saage.engine.abandon import stop_commands
from saage.engine.scope import Scope
from saage.errors import StepError
from saage.runs import paths
from saage.runs.effects import TimeUp
from saage.shell import commands, leftovers
from saage.threads import to_its_end
from saage.values import listed
from saage.workspace.protect import ProtectedFiles
from saage.workspace.protection import Protection


def marked(scope: Scope, *marks: str) -> Scope:
    """A scope whose processes are marked, so that this step and enclosing ones can find them."""
    variables = dict.fromkeys((*marks, leftovers.mark_of(scope.effects)), "1")
    isolation = replace(scope.isolation, variables={**scope.isolation.variables, **variables})
    return replace(scope, isolation=isolation, is_protected=True)


async def stop_leftovers(scope: Scope) -> None:
    """Stop the processes that the step's commands left running, which could write files later."""
    if pids := await to_its_end(leftovers.stop, leftovers.mark_of(scope.effects)):
        shown = listed(map(str, pids))
        raise StepError("protected", f"it left processes that cannot be stopped: {shown}")


@asynccontextmanager
async def protecting(scope: Scope, globs: Sequence[str], again: int = 0) -> AsyncIterator[None]:
    """Commands inside must run in a scope from `marked`.

    `again` is how many times the step has ended before. Each time starts from the current files.
    """
    if not globs:
        yield
        return
    effects, recorder = scope.effects, scope.effects.recorder
    files = ProtectedFiles(scope.workspace, globs, recorder.folder.protected)
    place = effects.at(f"protect[{again}]" if again else "protect")
    protection = Protection(place, files, leftovers.mark_of(effects))
    try:
        await protection.open()
        ends_here = True
        try:
            yield
        except BaseException as stop:
            # If the run is stopping, the resume finds the recorded changes and fails the step.
            own_timeout = isinstance(stop, TimeUp) and stop.limit.path == effects.step
            ends_here = own_timeout or isinstance(stop, StepError)
            raise
        finally:
            await _restore_files(scope, protection, ends_here)
    finally:
        protection.close()


async def undo_earlier_changes(scope: Scope, globs: Sequence[str], again: int) -> None:
    """For a restarted step, which would otherwise treat its own changes as the originals."""
    try:
        async with protecting(scope, globs, again):
            pass
    except StepError as error:
        scope.warn(f"before it started over, {error}")


async def _restore_files(scope: Scope, protection: Protection, ends_here: bool) -> None:
    recorder = scope.effects.recorder
    if ends_here:
        await stop_commands(recorder, [scope.path])
    elif any(
        paths.within(path, scope.path) and not launch.job
        for path, launch in commands.launches(recorder.history, recorder.folder).items()
    ):
        return  # a resume will adopt this command, and restore the files after it
    visit = hashlib.sha256(f"{scope.path} {scope.start_line}".encode()).hexdigest()[:8]
    replaced = recorder.folder.path / "replaced" / f"{scope.step_id}-{visit}"
    try:
        await stop_leftovers(scope)
    finally:
        changed = await protection.restore(replaced, scope.tracker)
    if changed and ends_here:
        beside = protection.changes.beside
        raise StepError("protected", _violation_message(scope, changed, replaced, beside))


def _violation_message(scope: Scope, changed: list[str], replaced: Path, beside: list[str]) -> str:
    shown = ", ".join(changed[:10]) + (" and more" if len(changed) > 10 else "")
    message = (
        f"it changed protected files, which were restored: {shown}\n"
        f"Its versions are saved in {replaced}"
    )
    if scope.isolation.worktrees:
        return message
    if not beside:
        return f"{message}\nIf you or another run made these changes, copy them back."
    return (
        f"protected files changed while it and {listed(beside)} had commands running, and "
        f"were restored: {shown}\nThe changed versions are saved in {replaced}\n"
        "If this step did not make the changes, copy them back. "
        "Give the step `worktree: true` to keep their changes separate."
    )
