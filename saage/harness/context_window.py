"""Asks the model for each reply, and keeps the conversation within its context window."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from saage.errors import Halt
from saage.providers.base import ContextOverflow, Conversation, Provider, Waits
from saage.runs.budget import Tariff
from saage.runs.effect_kinds import MODEL, OVERFLOW, PAUSE, REPORT, SUMMARY, Kind
from saage.runs.effects import Effects
from saage.runs.messages import Message, Reply, ToolResult, UserMessage
from saage.values import head_and_tail

_FULL = 0.8  # of the window; the rest is for the reply and for errors in the estimate
_CHARS_PER_TOKEN = 3
_SHORTEST_TRANSCRIPT = 1000
# Services take 100 images in a request, and 20 to 32 MB with the images in base64.
_MOST_IMAGES, _MOST_IMAGE_BYTES = 90, 12_000_000
_SUMMARISE = (
    "Summarise this record of an agent's work in notes that let it continue with no other memory: "
    "what is done, what it learnt (with exact names, paths and values), what failed, and what "
    "remains. Answer with only the notes."
)
# A resume rebuilds this message, so new wording would change the history of stored runs.
_AFTER_SUMMARY = (
    "\n\nYou have already worked on this task, and the conversation grew too long. "
    "These are your notes on it; carry on from where they end.\n\n"
)
ANSWER_AGAIN = "Follow that, and then give your final answer again, in full."


class Model(NamedTuple):
    provider: Provider
    context_window: Callable[[], int | None] = lambda: None
    tariff: Callable[[], Tariff] = Tariff
    is_scripted: bool = False  # it has no reply for a final report


class TooLarge(Exception):
    """Not even a summary makes the conversation fit."""


class Context:
    def __init__(self, model: Model, conversation: Conversation, step_id: str) -> None:
        self._model, self._conversation = model, conversation
        # Kept after a summary: each step's task, the latest feedback, and the user's messages.
        self._tasks = {step_id: conversation.messages[0].text}
        self._feedback: tuple[str, ...] = ()
        self._guidance = ""
        self._tokens = 0  # as the provider last counted them, plus a guess at what came since
        self._image_sizes: list[int] = []

    def add(self, *messages: Message) -> None:
        self._conversation.messages.extend(messages)
        self._tokens += sum(len(message.text) for message in messages) // _CHARS_PER_TOKEN
        for image in (i for m in messages if isinstance(m, ToolResult) for i in m.images):
            self._tokens += image.tokens
            self._image_sizes.append(len(image.data))

    def add_user_text(self, text: str) -> None:
        """Some servers refuse two user messages in a row, so this extends an unanswered one."""
        messages = self._conversation.messages
        if isinstance(messages[-1], UserMessage):
            text = f"{messages.pop().text}\n\n{text}"
        self.add(UserMessage(text))

    def add_guidance(self, guidance: str) -> None:
        """Add what the user sent with `saage say`."""
        self._guidance += f"\n\n{guidance}"
        last = self._conversation.messages[-1]
        self.add_user_text(f"{guidance}\n\n{ANSWER_AGAIN}" if isinstance(last, Reply) else guidance)

    def contains(self, text: str) -> bool:
        """Whether the model can still see it, which it cannot after a summary."""
        return any(text in message.text for message in self._conversation.messages)

    def continue_with(self, task: str, step_id: str) -> None:
        """Continue with another step's task, or with feedback on an earlier one."""
        is_feedback = step_id in self._tasks
        self._tasks.setdefault(step_id, task)
        self._feedback = (task,) if is_feedback else ()
        self.add_user_text(task)

    async def ask_aside(self, effects: Effects, question: str) -> str:
        """Ask a question without adding it, or its answer, to the conversation."""
        reply = effects.recorded(REPORT)
        if reply is None and not self._model.is_scripted:
            messages = [*self._conversation.messages, UserMessage(question)]
            asked = replace(self._conversation, messages=messages, schema=None, memo={})
            reply = await self._ask(effects, REPORT, asked)
        return reply.text if reply else ""

    async def next_reply(self, turn: Effects) -> Reply:
        summarising = turn.at("summary")
        summary, reply = summarising.recorded(SUMMARY), turn.recorded(MODEL)
        if summary is None and reply is None:
            is_full = self._is_full() or self._has_overflowed(turn)
            reply = None if is_full else await self._ask(turn, MODEL, self._conversation)
            if reply is None:
                summary = await self._summarise(summarising)
        if summary is not None:
            # A fresh conversation, because reasoning is bound to the history before it.
            tasks = "\n\nLater instructions:\n\n".join((*self._tasks.values(), *self._feedback))
            opening = UserMessage(tasks + _AFTER_SUMMARY + self._notes(summary) + self._guidance)
            self._conversation = replace(self._conversation, messages=[opening], memo={})
            self._image_sizes.clear()
            reply = reply or await self._ask(turn, MODEL, self._conversation)
        if reply is None:
            raise TooLarge("its task and a summary of its work do not fit the model's context")
        self.add(reply)
        self._tokens = reply.context_tokens or self._tokens
        return reply

    def _notes(self, summary: Reply) -> str:
        if summary.stop == "end" and summary.text.strip():
            return summary.text
        # Notes that were cut off or refused are not enough to continue from.
        record = _fitted(list(map(_as_text, self._conversation.messages[1:])), _SHORTEST_TRANSCRIPT)
        usable = summary.text if summary.stop == "truncated" else ""
        return f"{usable}\n\nIn brief:\n{record}".lstrip()

    def _is_full(self) -> bool:
        if len(self._conversation.messages) == 1:
            return False
        if len(self._image_sizes) > _MOST_IMAGES or sum(self._image_sizes) > _MOST_IMAGE_BYTES:
            return True
        window = self._model.context_window()
        return window is not None and self._tokens > window * _FULL

    def _has_overflowed(self, turn: Effects) -> bool:
        """Whether it overflowed before a resume, which then need not pay to find out again."""
        is_first = len(self._conversation.messages) == 1  # a resume may bring a larger model
        return not is_first and turn.at("overflow[1]").effect is not None

    async def _summarise(self, effects: Effects) -> Reply:
        messages = self._conversation.messages
        if len(messages) == 1:
            raise TooLarge("its task does not fit the model's context window; shorten the prompt")
        parts = list(map(_as_text, messages))
        window = self._model.context_window()
        room = window * _CHARS_PER_TOKEN // 2 if window else sum(map(len, parts)) * 2 // 3
        room = max(room, _SHORTEST_TRANSCRIPT)
        while room >= _SHORTEST_TRANSCRIPT:
            request = Conversation(effects.step, _SUMMARISE, [UserMessage(_fitted(parts, room))])
            if summary := await self._ask(effects, SUMMARY, request):
                return summary
            room //= 2
        raise TooLarge("the conversation does not fit the model's context, even to be summarised")

    async def _ask(
        self, effects: Effects, kind: Kind[Reply], conversation: Conversation
    ) -> Reply | None:
        """None if the conversation is too long for the model."""
        await effects.recorder.sync()  # earlier work must be on disk before paying for more
        effects.check()
        conversation.waits = _StepWaits(effects)
        async with effects.spending(self._model.tariff, self._input_tokens(conversation)):
            try:
                reply = await effects.in_time(self._model.provider.complete(conversation))
            except ContextOverflow:
                return None
            except Halt as halt:
                raise effects.halt(halt) from None
            if not self._filled_window(reply, conversation):
                return effects.record(kind, reply, reply.usage)
            places = (effects.at(f"overflow[{number}]") for number in count(1))
            dropped = Reply(stop="overflow", usage=reply.usage, model=reply.model)
            next(p for p in places if not p.effect).record(OVERFLOW, dropped, reply.usage)
            return None

    def _filled_window(self, reply: Reply, conversation: Conversation) -> bool:
        """Most servers report a full window in the same way as reaching `max_tokens`."""
        if reply.stop != "truncated" or len(conversation.messages) == 1:
            return reply.stop == "overflow"
        window = self._model.context_window()
        return window is not None and reply.context_tokens >= window * 0.99

    def _input_tokens(self, conversation: Conversation) -> int:
        if len(conversation.messages) > 1:
            return self._tokens
        return (len(conversation.system) + len(conversation.messages[0].text)) // _CHARS_PER_TOKEN


def _as_text(message: Message) -> str:
    if isinstance(message, Reply):
        calls = (f"{call.name}({json.dumps(call.arguments)})" for call in message.calls)
        return "\n".join(filter(None, ("[agent]", message.text, *calls)))
    return f"[{'user' if isinstance(message, UserMessage) else 'tool result'}]\n{message.text}"


def _fitted(parts: list[str], room: int) -> str:
    """Cut the longest parts first, so that every turn keeps a place in the record."""
    share, left = room, room
    for done, length in enumerate(sorted(map(len, parts))):
        share = left // (len(parts) - done)
        if length > share:
            break
        left -= length
    return head_and_tail("\n\n".join(head_and_tail(part, max(share, 200)) for part in parts), room)


class _StepWaits(Waits):
    """Records a step's waits for the provider, so that they count toward no timeout."""

    is_patient = True

    def __init__(self, call: Effects) -> None:
        self._call = call
        self._is_paused = False

    async def sleep(self, seconds: float) -> None:
        await self._call.pause(seconds)

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        if self._is_paused:
            yield
            return
        place, self._is_paused = self._call.at("pause"), True
        place.write_intent(PAUSE, "")
        try:
            yield
        finally:
            self._is_paused = False
            place.abandon()

    def tell_of_outage(self, text: str) -> None:
        if not (place := self._call.at("pause")).intent(PAUSE):
            place.write_intent(PAUSE, text)
