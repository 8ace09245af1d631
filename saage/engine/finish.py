"""`saage finish` for a run on this machine."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from saage.engine.local_runs import POLL_SECONDS, read_result, resume_run
from saage.engine.options import Resume
from saage.engine.run_context import Hooks
from saage.errors import UsageError
from saage.runs.folder import RunFolder, RunIsLive
from saage.runs.history import History
from saage.runs.inbox import Finish
from saage.runs.loop_orders import loops_to_finish
from saage.runs.result import RunResult
from saage.values import listed


async def finish(
    folder: RunFolder, step: str, resume: Resume, hooks: Hooks, *, detach: bool = False
) -> RunResult:
    """A live run is left a message. One that has stopped is resumed with the order."""
    if resume.from_step is not None or resume.more:
        raise UsageError("finish cannot be used with --from or --more; use resume for those")
    if not folder.is_live():
        with suppress(RunIsLive):
            return await resume_run(folder, replace(resume, finish=step), hooks, detach=detach)
    if resume.sets or replace(resume, sets=(), force=False, config=None) != Resume():
        raise UsageError(
            f"run {folder.id} is running, so its knobs, provider and budget cannot be changed. "
            "Leave out those options, or stop it first",
            cli=f": saage cancel {folder.id}",
            web=".",
        )
    history = History.read(folder)
    loops = loops_to_finish(history, step)
    id_ = folder.inbox.queue_finish(Finish(loops, history.lines))
    while id_ in folder.inbox.queued() and folder.is_live():  # if not, a resume takes it in
        await asyncio.sleep(POLL_SECONDS)
    if id_ not in folder.inbox.queued() and History.read(folder).orders == history.orders:
        raise UsageError(f"{listed(loops)} just ended or restarted, so nothing was done")
    return read_result(folder)
