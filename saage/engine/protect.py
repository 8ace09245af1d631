"""`protect`: what a step did to protected files is undone, and fails the step."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from saage.engine.scope import Scope
from saage.errors import StepError
from saage.runs import effect_kinds
from saage.runs.effects import TimeUp
from saage.threads import to_its_end


@asynccontextmanager
async def protecting(scope: Scope, globs: Sequence[str]) -> AsyncIterator[None]:
    if not globs:
        yield
        return
    from saage.workspace import protect

    effects, folder = scope.effects, scope.effects.recorder.folder
    originals = folder.protected
    visit = hashlib.sha256(f"{effects.step} {scope.start_line}".encode()).hexdigest()[:8]
    replaced = folder.path / "replaced" / f"{scope.step_id}-{visit}"
    before = await effects.at("protect").once(
        effect_kinds.PROTECTED,
        lambda: asyncio.to_thread(protect.snapshot, scope.workspace, globs, originals),
    )
    await effects.recorder.sync()
    fails_here = True
    try:
        yield
    except BaseException as stop:
        # If the run is stopping, its resume finds the changes on record and fails the step then.
        own_timeout = isinstance(stop, TimeUp) and stop.limit.path == effects.step
        fails_here = own_timeout or isinstance(stop, StepError)
        raise
    finally:
        changed = await to_its_end(
            protect.restore, scope.workspace, globs, before, originals, replaced
        )
        if changed and fails_here:
            shown = ", ".join(changed[:10]) + (" and more" if len(changed) > 10 else "")
            message = f"it changed protected files, which were restored: {shown}"
            raise StepError("protected", f"{message}\nWhat it put there is kept in {replaced}")
