"""Plays the model and the person in a test, from its script."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sized
from pathlib import Path

from saage.errors import did_you_mean
from saage.providers.base import Conversation
from saage.providers.scripted import ScriptedProvider
from saage.runs.inbox import Answer
from saage.runs.messages import Reply
from saage.spec import steps
from saage.spec.flow import Flow
from saage.spec.script_yaml import Script, keys_for


class Cast(ScriptedProvider):
    def __init__(self, script: Script, file: Path) -> None:
        super().__init__(script, file)
        self._script = script
        self._gates = {key: deque(answers) for key, answers in script.gates.items()}
        self._answers = deque(script.answers)
        self._asked: set[str] = set()  # every key that would have fitted a step that asked

    async def complete(self, conversation: Conversation) -> Reply:
        self._asked.update(keys_for(conversation.step))
        return await super().complete(conversation)

    async def ask(self, prompt: str) -> str:
        if not self._answers:
            raise EOFError
        return self._answers.popleft()

    async def decide(self, gate: str, prompt: str) -> Answer | None:
        self._asked.update(keys := keys_for(gate))
        for key in keys:
            if answers := self._gates.get(key):
                answer = answers.popleft()
                return Answer(answer.approved, answer.note)
        return None

    def misnamed(self, flow: Flow) -> Iterator[str]:
        """The script's keys that name no step of the right type."""
        everything = [step for each in flow.with_subflows() for step in each.steps()]
        for section, type_, keys in (
            ("replies", steps.Agent, self._script.replies),
            ("gates", steps.Gate, self._script.gates),
        ):
            ids = [step.id for step in everything if isinstance(step, type_)]
            for key in keys:
                if (last := keys_for(key)[-1]) not in ids:
                    hint = did_you_mean(last, ids) or _listed(ids)
                    yield f"{section}.{key}: there is no such {type_.__name__.lower()} step{hint}"

    def unused(self) -> Iterator[str]:
        yield from self._left("replies", self._script.replies, self._queues)
        yield from self._left("gates", self._script.gates, self._gates)
        if self._answers:
            yield f"answers: {len(self._answers)} of {len(self._script.answers)} not used"

    def _left(
        self, section: str, written: Mapping[str, Sized], left: Mapping[str, Sized]
    ) -> Iterator[str]:
        for key in filter(left.get, written):
            why = ""
            if key not in self._asked:
                alike = (k for k in sorted(self._asked) if keys_for(k)[-1] == keys_for(key)[-1])
                why = f", since no such step ran{did_you_mean(key, alike)}"
            yield f"{section}.{key}: {len(left[key])} of {len(written[key])} not used{why}"


def _listed(ids: Collection[str]) -> str:
    return f"; it has {', '.join(dict.fromkeys(ids))}" if ids else ""
