"""The part of the history that tracks people's messages to agents, and who received each."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field

from saage.runs import effect_kinds, paths
from saage.runs.inbox import Said
from saage.runs.records import Effect


@dataclass
class SaidState:
    message: Said
    meant_for: set[str]  # the agents and climbs running when it arrived, and all who received it
    heard_by: set[str] = field(default_factory=set)  # except steps that will run again
    is_in_chat: bool = False  # a chat's agent got it as its prompt, so it is not delivered again


class SaidLog(dict[str, SaidState]):
    """By id, oldest first. A rewind does not remove a message, but delivers it again."""

    def __init__(self) -> None:
        # By step: the messages received since its model last replied.
        self._unanswered: dict[str, list[SaidState]] = {}

    def apply(self, record: Effect) -> None:
        match record.kind:
            case effect_kinds.SAID:
                said = effect_kinds.SAID.read(record)
                self[said.id] = SaidState(said, set(said.at_work))
            case effect_kinds.HEARD:
                heard = effect_kinds.HEARD.read(record)
                for state in map(self.__getitem__, heard.ids):
                    state.meant_for.update((record.step, *heard.climbs))
                    state.heard_by.add(record.step)
                    self._unanswered.setdefault(record.step, []).append(state)
            case effect_kinds.MESSAGE:
                for state in map(self.__getitem__, effect_kinds.MESSAGE.read(record).ids):
                    state.heard_by.add(record.step)
                    state.is_in_chat = True
            case effect_kinds.MODEL:
                self._unanswered.pop(record.step, None)

    def finish(self, step: str) -> None:
        """If a step ends before its model replies, its new messages count as not received."""
        for state in self._unanswered.pop(step, ()):
            state.heard_by.discard(step)

    def keep_only(self, steps: Container[str]) -> None:
        for state in self.values():
            state.heard_by = {step for step in state.heard_by if step in steps}

    def texts(self, heard: Effect) -> list[str]:
        return [self[id_].message.text for id_ in effect_kinds.HEARD.read(heard).ids]

    def undelivered(self) -> list[Said]:
        return [state.message for state in self.values() if not state.heard_by]


def is_for(message: Said, path: str) -> bool:
    return not message.to or paths.is_under(path, message.to)
