"""Walks an open run's flow from the top, and records how the run ended."""

from __future__ import annotations

import asyncio
import shutil
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from saage.engine.abandon import stop_commands, withdraw_gates
from saage.engine.branches import Paused
from saage.engine.node import StepNode, unexpected_halt
from saage.engine.run_context import RunContext
from saage.engine.scope import Isolation, Scope
from saage.engine.steps.flow import RootNode
from saage.engine.store import Store
from saage.errors import Halt
from saage.files import remove
from saage.runs import effect_kinds, paths
from saage.runs.effects import Effects
from saage.runs.history import History
from saage.runs.inbox import CANCEL
from saage.runs.ledger import LedgerReader
from saage.runs.recorder import Recorder
from saage.runs.records import Failure, Notice, RunEnded, RunStatus, StepFinished
from saage.runs.result import RunResult, provided_names
from saage.runs.steering import read_inbox, warn_of_undelivered
from saage.shell import commands
from saage.spec.steps import BaseStep
from saage.threads import to_its_end
from saage.workspace.walk import files_written

_HEARTBEAT_SECONDS = 0.1
_FILE_CLOCK_LAG = 0.005  # file times come from a coarser clock


def hydrate(step: BaseStep) -> StepNode[Any, Any]:
    """Make a step's node. The module of a step type is imported only if the flow uses it."""
    node: StepNode[Any, Any] = import_module(f"saage.engine.steps.{step.type}").Node(step, hydrate)
    if step.worktree is not None and step.type != "for_each":  # there, each item has a worktree
        from saage.engine.worktrees.isolation import Isolated

        return Isolated(node, hydrate)
    return node


def cancellation(history: History) -> Halt:
    return Halt("cancelled", "the run was cancelled", history.position)


async def drive(run: RunContext) -> RunResult:
    """Walk the flow from the top. If this task is cancelled, the run is recorded as interrupted."""
    recorder, history = run.recorder, run.recorder.history
    run.models.load_replies(LedgerReader(recorder.folder))
    if run.config.notify and not run.hooks.is_test:
        from saage.notify.notifier import Notifier

        run.notifier = Notifier(run.config.notify, recorder)
    if recorder.halt and recorder.halt.kind == "cancelled":
        _note_cancelling(recorder)
    walk = asyncio.create_task(_walk(run))
    heartbeat = asyncio.create_task(_heartbeat(recorder, walk))
    interruption = None
    while not walk.done():
        try:
            await asyncio.wait([walk])
        except asyncio.CancelledError as cancelled:
            interruption = cancelled
            walk.cancel()  # the second time, this ends the commands' grace period
    heartbeat.cancel()
    status, error = _ending(run, walk, interruption is not None)
    ended = RunEnded(status=status, error=error, usage=history.usage, position=history.position)
    ended.tolerated = len(history.tolerated())
    if status == "completed":
        ended.position = ""
    elif error is not None or status == "waiting":
        ended.position = (error or history.questions()[0]).step
    if run.notifier is not None:
        try:
            await run.notifier.close(ended)
        except asyncio.CancelledError as cancelled:
            interruption = cancelled
    try:
        await _end(run, ended)
    except Halt:
        history.apply(ended)  # the disk is full, but the caller still needs the result
    if interruption is not None:
        raise interruption
    return RunResult.of(history)


async def _walk(run: RunContext) -> StepFinished:
    history = run.recorder.history
    isolation = Isolation()
    if run.settings.origin:
        from saage.engine.worktrees.whole_run import isolate

        isolation = isolate(run, run.settings.origin)
    if (run.recorder.folder.path / "git/config").exists():
        from saage.engine.worktrees.cleanup import rewind_branch

        await to_its_end(rewind_branch, run)
    if run.takes_snapshots or run.settings.origin:
        from saage.engine.run_files import start_tracking

        await start_tracking(run)
    if run.has_writing_agent and (run.tracker is None or run.tracker.snapshots.too_large):
        from saage.harness.policy.ownership import Ownership

        await to_its_end(lambda: Ownership(run.recorder.folder).note_uncommitted())
    store = Store(provided=provided_names(history))
    store.names.update(history.opened.knobs)
    scope = Scope(
        run=run,
        flow=run.flow,
        store=store,
        effects=Effects(run.recorder, paths.ROOT),
        prefix=paths.ROOT,
        workspace=Path(run.settings.workspace),
        isolation=isolation,
        pin=run.flow.spec.provider,
    )
    try:
        record = await RootNode(run.flow, hydrate).run_in(scope)
    except Paused:
        withdraw_gates(run.recorder, paths.ROOT, but=run.gate_waits.paused)
        raise
    withdraw_gates(run.recorder, paths.ROOT)  # such as a gate that was removed under --force
    return record


async def _heartbeat(recorder: Recorder, walk: asyncio.Task[Any]) -> None:
    """Show that the engine is alive, and watch for messages and for a request to cancel."""
    folder = recorder.folder
    while True:
        await asyncio.sleep(_HEARTBEAT_SECONDS)
        with suppress(OSError):
            folder.heartbeat.touch()
            if CANCEL in folder.inbox:
                folder.inbox.remove(CANCEL)
                recorder.halt = cancellation(recorder.history)
                _note_cancelling(recorder)
                walk.cancel()
        with suppress(OSError, Halt):  # a full disk has already stopped the run
            read_inbox(recorder)


def _note_cancelling(recorder: Recorder) -> None:
    with suppress(Halt):  # a full disk must not keep a run from stopping
        recorder.append(Notice(text="cancelling", warning=False, cancels=True))


def _ending(
    run: RunContext, walk: asyncio.Task[StepFinished], interrupted: bool
) -> tuple[RunStatus, Failure | None]:
    halt = run.recorder.halt
    try:
        failure = walk.result().failure
        return "failed" if failure else "completed", failure
    except Paused:
        return "waiting", None
    except asyncio.CancelledError:
        if interrupted or halt is None:
            return "interrupted", None
    except Halt as stop:
        halt = halt or stop
    except Exception as error:
        halt = run.recorder.halt = halt or unexpected_halt(run, error)
    if halt.kind == "cancelled":
        return "cancelled", None
    web = "" if halt.web == str(halt) else halt.web
    return "failed", Failure(halt.kind, halt.step, str(halt), web=web)


async def _end(run: RunContext, ended: RunEnded) -> None:
    recorder = run.recorder
    # After a halt, leave commands running that no step has adopted yet: a resume needs them.
    if ended.error is None or recorder.halt is None:
        await stop_commands(recorder, _not_waiting(recorder.history, ended.status))
        is_paused = ended.status in ("waiting", "interrupted")
        if not is_paused and (recorder.folder.path / "git").exists():
            from saage.engine.worktrees.cleanup import remove_worktrees

            await remove_worktrees(run, resumable=ended.status != "completed")
    if recorder.folder.spares.exists():
        with suppress(OSError):
            await asyncio.to_thread(remove, recorder.folder.spares)
    await _note_files(run, ended)
    warn_of_undelivered(recorder, ended.status)
    recorder.append(ended)
    recorder.sync_now()
    commands.sweep(recorder.history, recorder.folder)
    if ended.status == "completed" or not _is_protecting(recorder.history):
        shutil.rmtree(recorder.folder.protected, ignore_errors=True)


def _not_waiting(history: History, status: RunStatus) -> set[str]:
    """The steps whose commands stop with this engine. A waiting agent's commands keep running."""
    asking = {question.step for question in history.questions()}
    running = {i.step for i in history.intents.values() if i.kind == effect_kinds.COMMAND}
    return running - asking if status == "waiting" and running & asking else {paths.ROOT}


async def _note_files(run: RunContext, ended: RunEnded) -> None:
    if run.tracker is not None:
        from saage.engine.run_files import finish_tracking

        await finish_tracking(run.tracker, ended)
    if run.tracker is None or run.tracker.snapshots.too_large:
        since, settings = run.recorder.history.created.at - _FILE_CLOCK_LAG, run.settings
        ended.files, ended.more_files = files_written(settings.workspace, since, settings.venv)


def _is_protecting(history: History) -> bool:
    """Whether a resume may still have to restore a protected file."""
    effects = (effect for state in history.steps.values() for _, effect in state.effects.values())
    return any(effect.kind == effect_kinds.PROTECTED for effect in effects)
