"""Runs, resumes, answers, cancels and waits for a run on this machine.

The API calls these for a local run, and a remote machine for a run that was handed to it.
"""

from __future__ import annotations

import asyncio
import subprocess
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

from saage.engine.open_run import (
    Opened,
    cancel,
    has_nothing_to_cancel,
    refuse_for_completed,
    resumed,
    started,
)
from saage.engine.options import Resume, Start
from saage.engine.run_context import Hooks
from saage.engine.run_to_end import drive
from saage.errors import UsageError
from saage.masking import MASK
from saage.runs import effect_kinds
from saage.runs.folder import RunFolder, RunIsLive
from saage.runs.history import History
from saage.runs.inbox import CANCEL, Answer, answer_to, question_id
from saage.runs.ledger import LedgerReader
from saage.runs.records import Effect, Intent, Record, RunOpened
from saage.runs.result import OpenQuestion, RunResult, open_gates
from saage.shell import commands
from saage.shell.processes import start_detached
from saage.spec.script_yaml import keys_for

POLL_SECONDS = 0.05


async def run_flow(start: Start, hooks: Hooks) -> RunResult:
    async with started(start, hooks) as run:
        return (await drive(run)).plain()


async def launch_flow(start: Start, hooks: Hooks) -> str:
    async with started(start, hooks) as run:
        folder = run.recorder.folder
    await _in_background(folder, "resume", "--quiet")
    return folder.id


async def resume_run(
    folder: RunFolder, resume: Resume, hooks: Hooks, *, detach: bool = False, at_line: int = 0
) -> RunResult:
    """With `at_line`, resume only if the ledger still has exactly that many lines."""
    with folder.owned():
        opened = Opened(folder)
        if at_line and at_line != opened.history.lines:
            raise RunIsLive(f"run {folder.id} was resumed by another process")
        ended = opened.history.ended
        if ended and ended.status == "completed" and resume.from_step is None and not resume.more:
            refuse_for_completed(opened.history, resume)
            return RunResult.of(opened.history).plain()
        async with resumed(opened, resume, hooks) as run:
            if not detach:
                return (await drive(run)).plain()
    await _in_background(folder, "resume", "--quiet", *(["--force"] if resume.force else []))
    return RunResult.of(opened.history, live=True).plain()


async def fork_run(
    first: RunFolder, place: str, run_id: str | None, resume: Resume, hooks: Hooks, *, detach: bool
) -> RunResult:
    from saage.engine.fork import forked

    async with forked(first, place, run_id, resume, hooks) as run:
        if not detach:
            return (await drive(run)).plain()
    await _in_background(run.recorder.folder, "resume", "--quiet")
    return RunResult.of(run.recorder.history, live=True).plain()


async def answer_gate(
    folder: RunFolder,
    answer: Answer,
    gate: str | None,
    resume: Resume,
    hooks: Hooks,
    *,
    detach: bool = False,
) -> RunResult:
    history = History.read(folder)
    if named := history.question_with_id(gate):
        gate = named.path
    question = history.intents[_choose_gate(history, gate)]
    return await send_answer(folder, question, answer, resume, hooks, detach=detach)


async def send_answer(
    folder: RunFolder,
    question: Intent,
    answer: Answer,
    resume: Resume,
    hooks: Hooks,
    *,
    detach: bool,
) -> RunResult:
    """The first answer wins. Any other is refused, and neither acts later nor resumes the run."""
    subject, asking, inbox = answer_to(question), question_id(question), folder.inbox
    history, reader = History(), LedgerReader(folder)
    too_late = UsageError(f"run {folder.id} already got a different answer")
    with inbox.reserved(subject) as is_first:
        # If no engine is running, an answer in the inbox was left by a sender that was killed.
        if not is_first or (subject in inbox and folder.is_live()):
            raise too_late
        history.catch_up(reader)
        history.question_with_id(asking)
        inbox.send(subject, msgspec.json.encode(answer))
        try:
            while True:
                is_live, is_read = folder.is_live(), subject not in inbox
                if taken := _answer_among(history.follow(reader), question):
                    if not _is_same(taken, answer):  # such as one typed at the run's terminal
                        raise too_late
                    return read_result(folder)
                history.question_with_id(asking)
                if is_read:
                    raise UsageError(f"run {folder.id} could not read the answer")
                if not is_live:  # it was paused, or paused before reading the answer
                    with suppress(RunIsLive):
                        return await resume_run(
                            folder, resume, hooks, detach=detach, at_line=history.lines
                        )
                await asyncio.sleep(POLL_SECONDS)
        except UsageError:
            inbox.remove(subject)
            raise


def _answer_among(records: Iterable[Record], question: Intent) -> Answer | None:
    effects = (r for r in records if isinstance(r, Effect) and r.kind == effect_kinds.ANSWER)
    return next((effect_kinds.ANSWER.read(e) for e in effects if e.path == question.path), None)


def _is_same(recorded: Answer, given: Answer) -> bool:
    has_same_note = recorded.note == given.note or bool(MASK.search(recorded.note))
    return recorded.approved == given.approved and has_same_note


async def cancel_run(folder: RunFolder, *, detach: bool = False) -> RunResult:
    result = await (_cancel_in_background(folder) if detach else _cancel_here(folder))
    if left := commands_running(folder):
        raise UsageError(
            f"run {folder.id} is cancelled, but the jobs of {', '.join(left)} may still be "
            "running, because their executor is not responding. Cancel it again later."
        )
    return result


async def _cancel_here(folder: RunFolder) -> RunResult:
    has_asked = False
    while True:
        with suppress(RunIsLive), folder.owned(patience=0):
            return (await cancel(Opened(folder))).plain()
        if not has_asked:
            folder.inbox.send(CANCEL)
            has_asked = True
        await asyncio.sleep(POLL_SECONDS)


async def _cancel_in_background(folder: RunFolder) -> RunResult:
    if folder.is_live():
        folder.inbox.send(CANCEL)
        await _until_stopped(folder)
    # The engine may have paused or died before it read the message.
    if not has_nothing_to_cancel(History.read(folder), folder):
        await _in_background(folder, "cancel")
        await _until_stopped(folder)
    return read_result(folder)


async def _until_stopped(folder: RunFolder) -> None:
    while folder.is_live():
        await asyncio.sleep(POLL_SECONDS)


def read_result(folder: RunFolder) -> RunResult:
    is_live = folder.is_live()  # before the ledger, or a run that ends meanwhile looks interrupted
    return RunResult.of(History.read(folder), live=is_live).plain()


def poll_run(folder: RunFolder) -> Iterator[RunResult | None]:
    """Yields None while the run is busy, and its result once it stops or a gate needs an answer."""
    history, reader = History(), LedgerReader(folder)
    while True:
        is_live = folder.is_live()
        history.catch_up(reader)
        if not is_live or any(answer_to(q) not in folder.inbox for q in history.questions()):
            yield RunResult.of(history.require_started(folder), live=is_live)
        else:
            yield None


def commands_running(folder: RunFolder) -> list[str]:
    if not any(folder.spool.glob("*")):  # the usual case, which needs no reading of the ledger
        return []
    try:
        launches = commands.launches(History.read(folder), folder)
    except UsageError:
        return []
    return [p for p, one in launches.items() if commands.inspect(one, folder).status == "running"]


def _choose_gate(history: History, gate: str | None) -> str:
    gates, run_id = open_gates(history), history.created.run_id
    if not gates or history.is_cancelled:
        raise UsageError(f"run {run_id} is not waiting at a gate")
    waiting = [each.path for each in gates if not isinstance(each, OpenQuestion)]
    for each in gates:
        if isinstance(each, OpenQuestion) and (not waiting or gate in (each.path, each.step)):
            raise UsageError(
                f"{each.step} is asking a question, not waiting at a gate. ",
                cli=f"Answer it: {each.command}",
                web=f"Answer it on its card, or with: {each.command}",
            )
    fitting = [gate] if gate in waiting else [p for p in waiting if gate in (None, *keys_for(p))]
    if len(fitting) != 1:
        raise UsageError(f"run {run_id} is waiting at these gates; name one: {', '.join(waiting)}")
    return fitting[0]


async def _in_background(folder: RunFolder, *command: str) -> None:
    """Run a saage command on the run in the background. Returns once it has opened the run."""
    reader, log = LedgerReader(folder), folder.path / "engine.log"
    reader.skip_to_end()
    with log.open("wb") as output:
        process = start_detached(
            "saage.cli", *command, folder.id, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    while True:
        has_exited = process.poll() is not None
        if process.returncode == 0 or any(isinstance(record, RunOpened) for record in reader):
            threading.Thread(target=process.wait, daemon=True).start()  # leaves no zombie
            return
        if has_exited:
            raise UsageError(f"run {folder.id} did not start: {log.read_text(errors='replace')}")
        await asyncio.sleep(0.02)
