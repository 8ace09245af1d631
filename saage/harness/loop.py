"""The tool loop: ask the model, run the tools that it calls, and go on until it answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from saage.errors import FailureKind
from saage.harness.calls import Caller
from saage.harness.context_window import Context, Model, TooLarge
from saage.harness.tools.base import RESULT_CHARS, Tool, Workbench
from saage.providers.base import Conversation
from saage.runs import effect_kinds
from saage.runs.effects import Effects
from saage.runs.messages import Prompt, Reply, UserMessage

REASKS = 2
_GARBLED = (
    "ERROR: that tool call could not be read, so it was not run. "
    "Call tools through the tool-calling interface, with JSON arguments."
)


@dataclass(frozen=True, kw_only=True)
class Task:
    """What an agent is asked, whether this loop or an agent program does the work."""

    prompt: Prompt
    bench: Workbench
    max_steps: int
    # Given all the answers so far, says what is wrong with them; nothing if they will do.
    review: Callable[[list[str]], str] = lambda answers: ""

    def follow_up(self, answers: list[str]) -> str:
        """What to ask next; nothing if the answers will do, or it has been asked enough."""
        return self.review(answers) if len(answers) <= REASKS else ""

    def out_of_steps(self) -> tuple[FailureKind, str]:
        return "max_steps", f"it had not finished after {self.max_steps} model calls (max_steps)"


@dataclass(frozen=True, kw_only=True)
class ModelTask(Task):
    model: Model
    tools: Mapping[str, Tool]
    schema: dict[str, Any] | None = None


@dataclass
class Ending:
    answers: list[str] = field(default_factory=list)  # more than one if it was asked again
    failure: tuple[FailureKind, str] | None = None


async def converse(effects: Effects, task: ModelTask) -> Ending:
    """Every message is an effect, so a resume rebuilds the conversation and carries on."""
    prompt = effects.at("opening").remember(effect_kinds.PROMPT, task.prompt)
    schemas = tuple(tool.schema for tool in task.tools.values())
    first = UserMessage(prompt.text)
    conversation = Conversation(effects.step, prompt.system, [first], schemas, task.schema)
    context = Context(task.model, conversation)
    caller = Caller(task.tools, task.bench)
    ending = Ending()
    turn = 0
    while True:
        turn += 1
        here = effects.at(f"turn[{turn}]")
        try:
            reply = await context.next_reply(here)
        except TooLarge as error:
            return Ending(ending.answers, ("truncated", str(error)))
        if failure := _cut_short(reply):
            return Ending([*ending.answers, reply.text], failure)
        follow_up = _GARBLED if reply.stop == "malformed" else ""
        if reply.calls:
            limit = min(RESULT_CHARS, task.model.context_window() or RESULT_CHARS)
            context.add(*await caller.call_all(here, reply.calls, limit))
        elif reply.stop == "end":
            ending.answers.append(reply.text)
            if not (follow_up := task.follow_up(ending.answers)):
                return ending
        if turn - len(ending.answers) >= task.max_steps:
            return Ending([*ending.answers, reply.text], task.out_of_steps())
        if follow_up:
            context.add(
                here.at("follow_up").remember(effect_kinds.FOLLOW_UP, UserMessage(follow_up))
            )


def _cut_short(reply: Reply) -> tuple[FailureKind, str] | None:
    if reply.stop == "truncated":
        return "truncated", "the model's reply was cut off; raise the provider's max_tokens"
    if reply.stop == "refused":
        return "refused", f"the model refused to answer\n{reply.text[:500]}".rstrip()
    return None
