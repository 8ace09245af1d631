"""Sends a message to a chat on this machine, or stops its reply."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from saage.engine.local_runs import POLL_SECONDS, read_result, resume_run
from saage.engine.options import Resume
from saage.engine.run_context import Hooks
from saage.errors import UsageError
from saage.runs import paths
from saage.runs.chats import interruption, open_chats, open_replies, waits_for_message
from saage.runs.folder import RunFolder, RunIsLive
from saage.runs.history import History
from saage.runs.ledger import LedgerReader
from saage.runs.result import OpenMessage, OpenQuestion, RunResult, open_gates

_START_SECONDS = 5  # how long a reply may take to begin, once its message has been sent


def chat_for(history: History, to: str | None) -> str | None:
    """The chat that a message to `to` goes to. None if it may be for another step."""
    if named := history.question_with_id(to):
        return named.step if named.part.startswith(paths.MESSAGE) else None
    is_cancelled = history.ended is not None and history.ended.status == "cancelled"
    chats = [chat for chat in open_chats(history) if to is None or paths.is_under(chat, to)]
    questions = (gate for gate in open_gates(history) if isinstance(gate, OpenQuestion))
    is_answer = any(not isinstance(question, OpenMessage) for question in questions)
    return chats[0] if len(chats) == 1 and not (is_cancelled or is_answer) else None


async def send(
    folder: RunFolder, chat: str, text: str, resume: Resume, hooks: Hooks, *, detach: bool
) -> RunResult:
    """Through the queue, where it can neither replace another message nor miss its moment."""
    id_ = folder.inbox.queue(text, f"/{chat}")

    def has_arrived(history: History, is_live: bool) -> bool:
        state = history.said.get(id_)
        # An engine that waits for a message may have decided to park before it took this one in.
        return bool(state and (state.heard_by or (is_live and not waits_for_message(history))))

    try:
        result = await _go_on_until(has_arrived, folder, resume, hooks, detach)
        if result.status == "completed" and id_ in folder.inbox.queued():
            raise UsageError(f"the chat {folder.id} has ended, so the message was not sent")
    except UsageError:
        folder.inbox.dequeue(id_)  # a message that was refused must not act later
        raise
    return result


async def interrupt(folder: RunFolder, resume: Resume, hooks: Hooks, *, detach: bool) -> RunResult:
    """Returns once the reply has stopped. With none under way, it does nothing."""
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

    return await _go_on_until(has_stopped, folder, resume, hooks, detach)


async def _go_on_until(
    is_done: Callable[[History, bool], bool],
    folder: RunFolder,
    resume: Resume,
    hooks: Hooks,
    detach: bool,
) -> RunResult:
    """Wait for the live engine to do it. If there is none, or it parks first, be the next one."""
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
