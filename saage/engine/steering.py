"""`saage say`, `saage finish` and stopping a chat's reply, for a run on this machine."""

from __future__ import annotations

import asyncio
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from saage.engine.local_runs import POLL_SECONDS, read_result, resume_run, send_answer
from saage.engine.open_run import load_again
from saage.engine.options import Resume
from saage.engine.run_context import Hooks
from saage.errors import UsageError, did_you_mean
from saage.runs import paths
from saage.runs.chats import interruption, open_chats, open_replies, waits_for_message
from saage.runs.folder import RunFolder, RunIsLive
from saage.runs.history import History
from saage.runs.inbox import Answer, Finish
from saage.runs.ledger import LedgerReader
from saage.runs.loop_orders import loops_to_finish
from saage.runs.result import OpenGate, OpenMessage, OpenQuestion, RunResult, open_gates
from saage.spec import steps
from saage.spec.flow import Flow
from saage.values import listed

_START_SECONDS = 5  # how long a reply may take to start after its message was sent


async def say(
    folder: RunFolder,
    text: str,
    to: str | None,
    resume: Resume,
    hooks: Hooks,
    *,
    answers: bool = True,
    detach: bool = False,
) -> RunResult:
    """Answer an agent's question, or queue a message. Only an answer or `from_step` resumes."""
    history, reader, redoes = History(), LedgerReader(folder), resume.from_step is not None
    history.catch_up(reader)
    history.require_started(folder)
    if named := history.question_with_id(to):
        to = named.path
    waiting = open_gates(history) if answers and not (redoes or history.is_cancelled) else []
    if question := question_for(waiting, to):
        asked = history.intents[question.path]
        return await send_answer(folder, asked, Answer(True, text), resume, hooks, detach=detach)
    if to is not None:
        _check_target(folder, history, to, resume, hooks)
    with _queued(folder, text, to or "") as id_:
        if redoes:
            return await resume_run(folder, resume, hooks, detach=detach)
        # Check after queueing, because the run may have completed meanwhile.
        is_live = folder.is_live()
        history.catch_up(reader)
        result = RunResult.of(history, live=is_live).plain()
        if result.status == "completed" and id_ in folder.inbox.queued():
            agents = history.paths_of("agent")
            example = f", such as --from {shlex.quote(agents[-1])}" if agents else ""
            raise UsageError(
                f"run {folder.id} has completed, so no agent would get the message.",
                cli=f" To redo a part of it with the message, add --from STEP{example}.",
            )
        return result


@contextmanager
def _queued(folder: RunFolder, text: str, to: str) -> Iterator[str]:
    """Queue a message and yield its id. A refused message is removed, or it would act later."""
    id_ = folder.inbox.queue(text, to)
    try:
        yield id_
    except UsageError:
        folder.inbox.dequeue(id_)
        raise


def question_for(gates: Sequence[OpenGate], to: str | None) -> OpenQuestion | None:
    """The question that a message to `to` answers, if there is one."""
    questions = [gate for gate in gates if isinstance(gate, OpenQuestion)]
    fitting = [q for q in questions if to in (q.path, q.step)]
    fitting = fitting or [q for q in questions if to is None or paths.is_under(q.step, to)]
    if len(fitting) > 1:
        are_distinct = len({q.step for q in fitting}) == len(fitting)
        names = ", ".join(shlex.quote(q.step if are_distinct else q.path) for q in fitting)
        raise UsageError(
            "several agents are waiting for an answer; ",
            cli=f"name one with --to: {names}",
            web=f"say which one it is for: {names}",
            field="to",
        )
    return fitting[0] if fitting else None


def _check_target(
    folder: RunFolder, history: History, to: str, resume: Resume, hooks: Hooks
) -> None:
    if any(paths.is_under(path, to) for path in history.paths_of("agent")):
        return
    try:
        flow = load_again(folder, history, resume, hooks)
    except UsageError:
        return  # it may need a Python caller's tools; an undelivered message is reported later
    agents = list(_agents(flow, (*flow.spec.workflow, *flow.spec.cleanup), paths.ROOT))
    if not any(paths.is_under(path, paths.without_indexes(to)) for path in agents):
        ids = list(dict.fromkeys(id_ for path in agents for id_ in path.split("/")))
        others = f"; there are: {', '.join(ids[:20])}" if ids else ""
        hint = did_you_mean(to, (*ids, *agents)) or others
        raise UsageError(f"flow {flow.name} has no agent step at or inside '{to}'{hint}")


def _agents(flow: Flow, body: Sequence[steps.Step], prefix: str) -> Iterator[str]:
    """The paths of the agent steps, without iteration and item numbers."""
    for step in body:
        path = paths.join(prefix, step.id)
        if isinstance(step, steps.Agent):
            yield path
        if isinstance(step, steps.SubFlow):
            inner = flow.subflows[step.flow]
            yield from _agents(inner, (*inner.spec.workflow, *inner.spec.cleanup), path)
        yield from _agents(flow, tuple(step.children()), path)


def chat_for(history: History, to: str | None) -> str | None:
    """The chat that a message to `to` goes to. None if it may be for another step."""
    if named := history.question_with_id(to):
        return named.step if named.part.startswith(paths.MESSAGE) else None
    chats = [chat for chat in open_chats(history) if to is None or paths.is_under(chat, to)]
    questions = (gate for gate in open_gates(history) if isinstance(gate, OpenQuestion))
    is_answer = any(not isinstance(question, OpenMessage) for question in questions)
    return chats[0] if len(chats) == 1 and not (history.is_cancelled or is_answer) else None


async def send(
    folder: RunFolder, chat: str, text: str, resume: Resume, hooks: Hooks, *, detach: bool
) -> RunResult:
    """Send to a chat through the queue, where the message cannot replace another or be missed."""

    def has_arrived(history: History, is_live: bool) -> bool:
        state = history.said.get(id_)
        # An engine that waits for a message may have decided to pause before it read this one.
        return bool(state and (state.heard_by or (is_live and not waits_for_message(history))))

    with _queued(folder, text, f"/{chat}") as id_:
        result = await _wait_or_resume(has_arrived, folder, resume, hooks, detach)
        if result.status == "completed" and id_ in folder.inbox.queued():
            raise UsageError(f"the chat {folder.id} has ended, so the message was not sent")
        return result


async def interrupt(folder: RunFolder, resume: Resume, hooks: Hooks, *, detach: bool) -> RunResult:
    """Stop the chat's current reply, if there is one, and wait until it has stopped."""
    history, reader = History(), LedgerReader(folder)
    give_up = time.monotonic() + _START_SECONDS
    while True:
        is_live = folder.is_live()
        history.catch_up(reader)
        if history.ended and history.ended.status in ("completed", "cancelled"):
            raise UsageError(f"run {folder.id} has ended, so it has no reply to stop")
        if (replies := open_replies(history)) or not is_live or time.monotonic() > give_up:
            break
        await asyncio.sleep(POLL_SECONDS)
    if not open_chats(history):
        raise UsageError(f"run {folder.id} is not in a chat; to stop it, cancel it")
    for reply in replies:
        folder.inbox.send(interruption(reply))

    def has_stopped(history: History, is_live: bool) -> bool:
        return not any(history.is_open(reply.path) for reply in replies)

    return await _wait_or_resume(has_stopped, folder, resume, hooks, detach)


async def _wait_or_resume(
    is_done: Callable[[History, bool], bool],
    folder: RunFolder,
    resume: Resume,
    hooks: Hooks,
    detach: bool,
) -> RunResult:
    """Wait until `is_done`. If no engine is running, or it pauses first, resume the run here."""
    history, reader = History(), LedgerReader(folder)
    while True:
        is_live = folder.is_live()
        history.catch_up(reader)
        if is_done(history, is_live):
            return read_result(folder)
        if not is_live:
            with suppress(RunIsLive):
                return await resume_run(folder, resume, hooks, detach=detach)
        await asyncio.sleep(POLL_SECONDS)


async def finish(
    folder: RunFolder, step: str, resume: Resume, hooks: Hooks, *, detach: bool = False
) -> RunResult:
    """Tell a running run to finish its loops, or resume a stopped run with that order."""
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
    while id_ in folder.inbox.queued() and folder.is_live():  # else a resume reads it
        await asyncio.sleep(POLL_SECONDS)
    if id_ not in folder.inbox.queued() and History.read(folder).orders == history.orders:
        raise UsageError(f"{listed(loops)} just ended or restarted, so nothing was done")
    return read_result(folder)
