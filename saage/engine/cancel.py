"""Cancels a run that has no engine."""

from __future__ import annotations

from contextlib import AsyncExitStack, closing, suppress

from saage.engine.abandon import stop_commands
from saage.engine.resume import Opened, Resume, refuse_strangers, resumed
from saage.engine.run_context import Hooks
from saage.engine.session import cancellation, drive
from saage.errors import UsageError
from saage.masking import Masker
from saage.runs.ledger import LedgerWriter
from saage.runs.recorder import Recorder
from saage.runs.records import RunEnded
from saage.runs.result import RunResult
from saage.shell import commands


async def cancel(opened: Opened) -> RunResult:
    history = opened.history
    is_over = history.ended and history.ended.status in ("completed", "failed", "cancelled")
    if is_over and not commands.launches(history, opened.folder):
        return RunResult.of(history)
    refuse_strangers(opened)
    resume = Resume(force=True, to_cancel=True)
    async with AsyncExitStack() as stack:
        try:
            run = await stack.enter_async_context(resumed(opened, resume, Hooks()))
        except UsageError as error:
            return await _cancel_without_flow(opened, str(error))
        await stop_commands(run.recorder)
        # The walk replays what is done, so that `finally` sees the store, and stops at the rest.
        run.recorder.halt = cancellation(history)
        return await drive(run)


async def _cancel_without_flow(opened: Opened, reason: str) -> RunResult:
    """A missing key or a broken flow must not keep anyone from stopping a command."""
    from saage.engine.past_secrets import rebuilt_masker

    history, masker = opened.history, None
    with suppress(UsageError):
        launches = commands.launches(history, opened.folder).values()
        masker = rebuilt_masker(history.opened, opened.folder, launches)
        masker.names |= set(history.opened.masked)
    with closing(LedgerWriter(opened.folder, opened.size)) as writer:
        recorder = Recorder(opened.folder, history, writer, masker or Masker({}), history.clock)
        await stop_commands(recorder)
        recorder.warn(f"any `finally` steps were not run: {reason}")
        recorder.append(
            RunEnded(status="cancelled", position=history.position, usage=history.usage)
        )
        recorder.sync_now()
        if masker is not None:  # else raw output stays, since there is no masked copy
            commands.sweep(history, opened.folder)
    return RunResult.of(history)
