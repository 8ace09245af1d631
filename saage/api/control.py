"""Looks at runs and steers them from outside: gates, cancelling, waiting and pruning."""

from __future__ import annotations

import asyncio
import shutil
import time
from contextlib import suppress

import msgspec
from typing_extensions import Unpack

from saage.api.arguments import checked
from saage.api.start import Amount, ResumeOptions, hand_over, resume_of, resume_run_async
from saage.engine.cancel import cancel
from saage.engine.resume import Opened
from saage.engine.run_context import Answer
from saage.engine.session import CANCEL
from saage.engine.steps.gate import answer_subject
from saage.errors import UsageError
from saage.runs.folder import RunFolder, RunIsLive, runs_root
from saage.runs.history import GATE, History
from saage.runs.ledger import LedgerReader
from saage.runs.result import RunResult
from saage.runs.run_info import RunInfo, list_infos
from saage.shell import commands
from saage.spec.script import keys_for

_POLL_SECONDS = 0.05


@checked
def find_run(run: str | None = None) -> RunFolder:
    """A run's folder, by its id or the start of it. By default, the latest run's."""
    if run is None:
        if not (infos := list_infos()):
            raise UsageError("there are no runs yet")
        run = infos[0].run_id
    return RunFolder.find(run)


@checked
def get_run(run: str) -> RunResult:
    folder = RunFolder.find(run)
    is_live = folder.is_live()
    return RunResult.of(History.read(folder), live=is_live).plain()


def list_runs() -> list[RunInfo]:
    """Newest first."""
    infos = list_infos()
    for info in infos:
        if info.status in ("interrupted", "failed"):
            info.commands_running = commands_running(RunFolder(runs_root() / info.run_id))
    return infos


@checked
async def wait_for_run_async(run: str) -> RunResult:
    """Return once the run has stopped, or has a gate that waits for an answer."""
    folder, history = RunFolder.find(run), History()
    reader = LedgerReader(folder)
    while True:
        is_live = folder.is_live()
        history.catch_up(reader)
        questions = (intent for intent in history.intents.values() if intent.kind == GATE)
        if not is_live or any(folder.message(answer_subject(q)) is None for q in questions):
            return RunResult.of(history.require_started(folder), live=is_live).plain()
        _refuse_remote(folder, "remote logs --live")
        await asyncio.sleep(_POLL_SECONDS)


@checked
async def answer_gate_async(
    run: str,
    approved: bool,
    gate: str | None = None,
    note: str = "",
    **options: Unpack[ResumeOptions],
) -> RunResult:
    """Answer a gate. A parked run goes on in this process; a live one is left a message."""
    resume_of(options)  # refuses bad ones before the answer is given
    try:
        message = msgspec.json.encode(Answer(approved, note))
    except UnicodeEncodeError as error:
        raise UsageError(f"the note is not valid text: {error}") from None
    folder = RunFolder.find(run)
    _refuse_remote(folder, "approve" if approved else "reject")
    history = History.read(folder)
    subject = answer_subject(history.intents[_choose_gate(history, gate)])
    folder.leave_message(subject, message)
    try:
        # A live run may park before it reads the message; then it falls to us to go on.
        while folder.message(subject) is not None:
            if not folder.is_live():
                with suppress(RunIsLive):
                    return await resume_run_async(folder.id, **options)
            await asyncio.sleep(_POLL_SECONDS)
    except UsageError:
        folder.discard_message(subject)  # an answer that was refused must not act later
        raise
    return get_run(folder.id)


@checked
async def cancel_run_async(run: str, *, detach: bool = False) -> RunResult:
    """Stop a run and all its commands, also if its engine is gone, and run its `finally`.

    With `detach`, that `finally` runs in a process that outlives this one.
    """
    folder = RunFolder.find(run)
    has_asked = detach and not folder.is_live()
    if has_asked:
        await hand_over(folder, "cancel")
    while True:
        with suppress(RunIsLive), folder.owned(patience=0):
            result = await cancel(Opened(folder))
            if left := commands_running(folder):
                raise UsageError(
                    f"run {folder.id} is cancelled, but the jobs of {', '.join(left)} may still be "
                    "running, since their executor does not answer. Cancel it again later."
                )
            return result.plain()
        if not has_asked:
            folder.leave_message(CANCEL)
            has_asked = True
        await asyncio.sleep(_POLL_SECONDS)


@checked
def prune_runs(older_than: Amount, *, unfinished: bool = False, dry_run: bool = False) -> list[str]:
    """Delete completed and cancelled runs that last moved over `older_than` seconds ago.

    With `unfinished`, also those that could be resumed. Never one with anything still running.
    """
    pruned = []
    for info in list_runs():
        is_over = info.status in ("completed", "cancelled") or (unfinished and not info.target)
        if is_over and not info.commands_running and time.time() - info.updated_at > older_than:
            folder = RunFolder(runs_root() / info.run_id)
            if info.target and not (folder.remote / "fetched.json").exists():
                continue  # it is the only way to results that are still elsewhere
            with suppress(RunIsLive):
                with folder.owned(patience=0):
                    if not dry_run:
                        folder.ledger.unlink()  # from here on there is no run, whatever is left
                if not dry_run:
                    shutil.rmtree(folder.path, ignore_errors=True)
                pruned.append(info.run_id)
    return pruned


def commands_running(folder: RunFolder) -> list[str]:
    if not any(folder.spool.glob("*")):  # the usual case, which needs no reading of the ledger
        return []
    try:
        launches = commands.launches(History.read(folder), folder)
    except UsageError:
        return []
    return [p for p, one in launches.items() if commands.inspect(one, folder).status == "running"]


def _refuse_remote(folder: RunFolder, command: str) -> None:
    """Its ledger here is a copy, which nothing in this layer brings up to date."""
    if folder.is_remote:
        raise UsageError(
            f"run {folder.id} is on another machine; use `saage {command} {folder.id}`"
        )


def _choose_gate(history: History, gate: str | None) -> str:
    waiting, run_id = list(history.gate_prompts()), history.created.run_id
    if not waiting or (history.ended and history.ended.status == "cancelled"):
        raise UsageError(f"run {run_id} is not waiting at a gate")
    fitting = [gate] if gate in waiting else [p for p in waiting if gate in (None, *keys_for(p))]
    if len(fitting) != 1:
        raise UsageError(f"name one of the gates that run {run_id} waits at: {', '.join(waiting)}")
    return fitting[0]
