"""The tool loop: ask the model, run the tools that it calls, and repeat until it answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

from msgspec.structs import replace

from saage.errors import FailureKind
from saage.harness.base_prompt import BasePrompt, system_text
from saage.harness.calls import Caller
from saage.harness.context_window import Context, Model, TooLarge
from saage.harness.tools.base import RESULT_CHARS, Tool, Workbench
from saage.providers.base import Conversation
from saage.runs import effect_kinds, shared_texts
from saage.runs.chats import Draft
from saage.runs.effect_kinds import FOLLOW_UP, REMINDER, Kind
from saage.runs.effects import Effects
from saage.runs.messages import Prompt, Reply, ToolCall, UserMessage
from saage.runs.steering import Audience, Listener
from saage.values import counted

_MOST_RETRIES = 2
RESUMED = (
    "You had stopped, and a person has resumed the run. Files and settings may have changed "
    "meanwhile. Continue your task; you have {} more model calls."
)
_ASK_AGAIN = {
    "malformed": "ERROR: that tool call could not be read, so it was not run. "
    "Call tools through the tool-calling interface, with JSON arguments.",
    "empty": "Your reply had reasoning, but no answer and no tool call. Continue.",
    "off_schema": "Your answer did not fit the JSON Schema, so it was discarded. "
    "Answer again, with only JSON that fits it.",
}
_NO_TOOLS = "Your reply could not be read. You have no tools here, so call none: just answer."
_RUNNING_OUT = (
    "You have {} left, your answer included. Finish what matters most, and leave the files in a "
    "working state. If the task will not be done by then, do not answer as if it were."
)
_REPORT = (
    "You have used all your model calls, so call no tool. Report in plain text what is done, what "
    "remains, and what you would do next."
)


@dataclass(frozen=True, kw_only=True)
class Task:
    """What an agent is asked, whether this loop or an agent program does the work."""

    prompt: Prompt
    bench: Workbench
    max_steps: int
    # Given all the answers so far, returns what is wrong with them, or an empty string.
    review: Callable[[list[str]], str] = lambda answers: ""
    audience: Audience | None = None  # which `saage say` messages it gets; none for a sub-agent

    @property
    def draft(self) -> Draft | None:
        """Where a chat shows a reply while it is being written. A sub-agent has none."""
        return self.bench.chat.draft if self.bench.chat and self.audience else None

    def follow_up(self, answers: list[str]) -> str:
        """What to ask next. Empty if the answers are fine, or the retries are used up."""
        return self.review(answers) if len(answers) <= _MOST_RETRIES else ""

    def out_of_steps(self, report: str) -> tuple[FailureKind, str]:
        message = f"it had not finished after {self.max_steps} model calls (max_steps)"
        return "max_steps", f"{message}\n{report}".rstrip()


@dataclass(frozen=True, kw_only=True)
class ModelTask(Task):
    model: Model
    tools: Mapping[str, Tool]
    schema: dict[str, Any] | None = None


@dataclass
class Ending:
    answers: list[str] = field(default_factory=list)  # more than one if it was asked again
    failure: tuple[FailureKind, str] | None = None
    call: ToolCall | None = None  # of the tool that ended it, if one did


async def converse(effects: Effects, task: ModelTask) -> Ending:
    """Every message is an effect, so a resume rebuilds the conversation and continues."""
    effects.at("opening").remember(effect_kinds.PROMPT, task.prompt)
    steps = _steps_of_conversation(effects)
    base = BasePrompt(task.bench, task.tools, task.model.context_window)
    bases = [_base_of(place) for place, _ in steps[:-1]]
    if not (effects.at("base").effect or _turn(effects, 1).effect):  # 0.1.0 began without one
        await base.record(effects.at("base"), chain(*bases))
    bases.append(_base_of(effects))
    first = replace(steps[0][1], system=system_text(bases[0], steps[0][1].system))
    loop = _Loop(task, effects, first, _id_of(steps[0][0]), base)
    for ((place, _), (later, following)), sections in zip(pairwise(steps), bases[1:], strict=True):
        with place.read_back():
            await loop.replay(place)
        loop.context.continue_with("\n\n".join((*sections, following.message)), _id_of(later))
    return await loop.run(effects, await loop.replay(effects))


def prompt_of(step: Effects) -> Prompt | None:
    with step.read_back():
        return step.at("opening").recorded(effect_kinds.PROMPT)


def _id_of(step: Effects) -> str:
    return step.recorder.history.steps[step.step].started.id


def _base_of(step: Effects) -> list[str]:
    with step.read_back():
        return shared_texts.recorded(step.at("base"))


def places_of_conversation(effects: Effects) -> list[Effects]:
    return [place for place, _ in _steps_of_conversation(effects)]


def _steps_of_conversation(effects: Effects) -> list[tuple[Effects, Prompt]]:
    """The steps whose conversation this one continues, from the first, and then itself."""
    steps: list[tuple[Effects, Prompt]] = []
    place: Effects | None = effects
    while place and (prompt := prompt_of(place)):
        steps.append((place, prompt))
        place = place.of_earlier_step(prompt.continues) if prompt.continues else None
    return steps[::-1]


def _turn(effects: Effects, number: int) -> Effects:
    return effects.at(f"turn[{number}]")


class _Loop:
    def __init__(
        self, task: ModelTask, effects: Effects, first: Prompt, first_id: str, base: BasePrompt
    ) -> None:
        schemas = tuple(tool.schema for tool in task.tools.values())
        opening = UserMessage(first.text)
        conversation = Conversation(effects.step, first.system, [opening], schemas, task.schema)
        conversation.draft = task.draft
        self.context = Context(task.model, conversation, first_id)
        self._task, self._caller = task, Caller(task.tools, task.bench)
        whole_step = replace(effects, part="")  # after a hand-off, `effects` is only a part
        self._listener = Listener(
            effects, task.audience, lambda: places_of_conversation(whole_step)
        )
        self._base = base

    async def replay(self, effects: Effects) -> int:
        """Load the turns of a finished step, or of this one's earlier tries. Returns the count."""
        done = 0
        while (turn := _turn(effects, done + 1)).effect and (
            effects.is_over or turn.is_from_earlier_try
        ):
            await self._take_turn(turn, _turn(effects, done + 2))
            self._follow_up(turn)
            done += 1
        return done

    async def run(self, effects: Effects, number: int) -> Ending:
        """Continue after turn `number`."""
        task, answers = self._task, list[str]()
        left, unusable = task.max_steps, 0
        if number and not (place := _turn(effects, number).at("follow_up")).effect:
            place.record(REMINDER, UserMessage(RESUMED.format(left)))
            self._follow_up(_turn(effects, number))
        while True:
            turn = _turn(effects, number := number + 1)
            try:
                reply, ending_call = await self._take_turn(turn, _turn(effects, number + 1))
            except TooLarge as error:
                return Ending(answers, ("truncated", str(error)))
            is_garbled = reply.stop == "malformed" and not task.tools
            unusable = unusable + 1 if is_garbled or reply.stop in ("empty", "off_schema") else 0
            if failure := _cut_short(reply, unusable):
                return Ending([*answers, reply.text], failure)
            is_answer = reply.stop == "end" and not reply.calls
            gives_up = ending_call is not None and ending_call.name == "give_up"
            if (gives_up or is_answer) and self._has_guidance(_turn(effects, number + 1)):
                answers.clear()  # given before the user's message, so it must answer again
                self._follow_up(turn)
                continue
            if ending_call:
                return _ended_by(ending_call, answers)
            if is_answer:
                answers.append(reply.text)
                if not (question := task.follow_up(answers)):
                    return Ending(answers)
                kind, text = FOLLOW_UP, question
            elif (left := left - 1) <= 0:
                report = await self.context.ask_aside(turn.at("report"), _REPORT) or reply.text
                return Ending([*answers, report], task.out_of_steps(report))
            else:
                again = _NO_TOOLS if is_garbled else _ASK_AGAIN.get(reply.stop, "")
                kind, text = _between_turns(again, left, task.max_steps)
            place = turn.at("follow_up")
            if text and not (place.effect or _turn(effects, number + 1).effect):
                place.record(kind, UserMessage(text))
            self._follow_up(turn)

    async def _take_turn(self, turn: Effects, following: Effects) -> tuple[Reply, ToolCall | None]:
        """The model's reply, and the call in it that ends the conversation, if there is one."""
        if said := self._listener.hear(turn, is_past=turn.effect is not None):
            self.context.add_guidance(said)
        reply, tools = await self.context.next_reply(turn), self._task.tools
        if not reply.calls:
            return reply, None
        limit = min(RESULT_CHARS, self._task.model.context_window() or RESULT_CHARS)
        results = await self._caller.call_all(turn, reply.calls, limit)
        place = turn.at("instructions")
        if not (place.effect or following.effect or turn.is_over):
            self._base.record_sub_folders(place, reply.calls, self.context.contains)
        if sections := shared_texts.recorded(place):
            results[-1] = replace(results[-1], text="\n\n".join((results[-1].text, *sections)))
        self.context.add(*results)
        made = (c for c, result in zip(reply.calls, results, strict=True) if not result.is_error)
        return reply, next((c for c in made if c.name in tools and tools[c.name].ends), None)

    def _has_guidance(self, turn: Effects) -> bool:
        return self._listener.has_news(turn, is_past=turn.effect is not None)

    def _follow_up(self, turn: Effects) -> None:
        if message := turn.at("follow_up").recorded(FOLLOW_UP):
            self.context.add_user_text(message.text)


def _between_turns(again: str, left: int, max_steps: int) -> tuple[Kind[UserMessage], str]:
    if left == min(max(max_steps // 5, 1), 10):
        warning = _RUNNING_OUT.format(counted(left, "model call"))
        return REMINDER, f"{again}\n\n{warning}".lstrip()
    return FOLLOW_UP, again


def _cut_short(reply: Reply, unusable: int) -> tuple[FailureKind, str] | None:
    if reply.stop == "truncated":
        return "truncated", "the model's reply was cut off; raise the provider's max_tokens"
    if reply.stop == "refused":
        return "refused", f"the model refused to answer\n{reply.text[:500]}".rstrip()
    if unusable <= _MOST_RETRIES:
        return None
    if reply.stop == "off_schema":
        return "schema", f"the provider could not fit the answer to the schema, {unusable} times"
    what = "reasoning but no answer" if reply.stop == "empty" else "a tool call but has no tools"
    return "truncated", f"the model replied with {what}, {unusable} times in a row"


def _ended_by(call: ToolCall, answers: list[str]) -> Ending:
    if call.name != "give_up":
        return Ending(answers, call=call)
    reason = str(call.arguments["reason"])
    return Ending([*answers, reason], ("gave_up", reason), call)
