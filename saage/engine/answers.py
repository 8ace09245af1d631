"""Waits for a person to answer a gate or an agent's question, and pauses the run if none does."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec

from saage.engine.branches import Paused
from saage.engine.scope import Scope
from saage.runs import effect_kinds
from saage.runs.effect_kinds import ChatMessage
from saage.runs.effects import Effects
from saage.runs.inbox import Answer, Said, Subject, answer_to
from saage.runs.records import Intent
from saage.runs.steering import record_said

_POLL_SECONDS = 0.05

AskPerson = Callable[[str], Awaitable[object]]


async def answer_at(
    scope: Scope, effects: Effects, prompt: str, ask_person: AskPerson | None
) -> Answer | None:
    """The recorded answer, or a new one. None if nobody answers and the run cannot pause."""
    answer = effects.recorded(effect_kinds.ANSWER)
    if answer is None:
        question = await effects.question(prompt)
        if scope.run.notifier is not None:
            scope.run.notifier.asked(question)
        if (given := await _wait(scope, effects, question, ask_person)) is None:
            effects.abandon()
            return None
        answer = effects.record(effect_kinds.ANSWER, given)
        await effects.recorder.sync()
        effects.recorder.inbox.remove(answer_to(question))
    return answer


async def message_at(
    scope: Scope, effects: Effects, prompt: str, news: Callable[[], ChatMessage | None]
) -> ChatMessage:
    """Record a chat's next message: one that `news` finds, or one that a person gives here."""
    person, question = scope.run.hooks.person, None
    ask = getattr(person, "converse", None) or getattr(person, "ask", None)

    async def ask_person(recorded: str) -> Answer | None:
        try:
            text = await ask(recorded) if ask else None
        except EOFError:
            return Answer(False)
        return None if text is None else Answer(True, text)

    if (message := news()) is None:
        question = await effects.question(prompt)
        answer = await _wait(scope, effects, question, ask and ask_person, lambda: bool(news()))
        message = ChatMessage(answer.note) if answer else news() or ChatMessage("")
    message = effects.record(effect_kinds.MESSAGE, message)
    await effects.recorder.sync()
    if question is not None:
        effects.recorder.inbox.remove(answer_to(question))
    return message


async def ask_permission(scope: Scope, effects: Effects, prompt: str) -> bool:
    """Ask for an agent program. Its protocol has no notes, so a note is sent as a message."""
    decide = getattr(scope.run.hooks.person, "decide", None)
    answer = await answer_at(scope, effects, prompt, decide and partial(decide, scope.path))
    if answer and answer.note.strip():
        chat = effects.recorder.history.parent(scope.path)
        said = Said(f"{effects.path} {scope.start_line}", answer.note, f"/{chat}")
        record_said(effects.recorder, said)
    return bool(answer and answer.approved)


def asker(scope: Scope) -> Callable[[Effects, str], Awaitable[str]] | None:
    """The function behind `ask_user`, or None if nobody could answer."""
    if not (scope.may_pause or hasattr(scope.run.hooks.person, "ask")):
        return None
    return partial(_ask_user, scope)


async def _ask_user(scope: Scope, call: Effects, prompt: str) -> str:
    ask, effects = getattr(scope.run.hooks.person, "ask", None), call.at("question")

    async def ask_person(recorded: str) -> Answer | None:
        text = await ask(recorded) if ask else None
        return None if text is None else Answer(True, text)

    try:
        answer = await answer_at(scope, effects, prompt, ask_person)
    except Exception:  # such as the EOFError of a person who will not answer
        effects.abandon()
        raise
    if answer is None:
        raise EOFError
    return answer.note


async def _wait(
    scope: Scope,
    effects: Effects,
    question: Intent,
    ask_person: AskPerson | None,
    has_news: Callable[[], bool] = bool,
) -> Answer | None:
    """Returns None once `has_news()` is true, or if nobody answers and the run cannot pause."""
    recorder, gate_waits = effects.recorder, scope.run.gate_waits
    subject = answer_to(question)
    asking: asyncio.Future[object] | None = None
    gate_waits.gates.add(subject)
    try:
        while (answer := _left_answer(scope, subject)) is None and not has_news():
            effects.check(budget=False)
            if asking is None and ask_person is not None:
                asking = asyncio.ensure_future(ask_person(effect_kinds.QUESTION.read(question)))
                await asyncio.sleep(0)  # a scripted person has answered by then
            if asking is None or asking.done():
                if asking is not None and (answer := _valid(scope, asking.result())):
                    return answer
                if not scope.may_pause:
                    return None
                if gate_waits.paused or gate_waits.is_complete(recorder):
                    gate_waits.paused.add(effects.path)
                    raise Paused
            await asyncio.sleep(_POLL_SECONDS)
        return answer
    finally:
        gate_waits.gates.remove(subject)
        if asking is not None:
            asking.cancel()


def _left_answer(scope: Scope, subject: Subject) -> Answer | None:
    inbox = scope.effects.recorder.folder.inbox
    if (message := inbox.read(subject)) is None:
        return None
    if (answer := _valid(scope, msgspec.Raw(message))) is None:
        inbox.remove(subject)
    return answer


def _valid(scope: Scope, given: object) -> Answer | None:
    """An invalid answer is ignored, so the gate keeps waiting."""
    try:
        answer: Answer | None = msgspec.json.decode(msgspec.json.encode(given), type=Answer | None)
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
        scope.warn(f"ignored an answer that could not be read: {error}")
        return None
    return answer
