"""Moves people's messages from the inbox to the ledger, and delivers them to the right agents."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import count
from typing import Literal

import msgspec
from msgspec.structs import replace

from saage.runs import paths
from saage.runs.effect_kinds import HEARD, SAID, Heard
from saage.runs.effects import Effects
from saage.runs.history import History
from saage.runs.inbox import Finish, Said
from saage.runs.loop_orders import record_finish
from saage.runs.recorder import Recorder
from saage.runs.records import RunStatus
from saage.runs.said import SaidState, is_for
from saage.values import one_line

Audience = Literal["agent", "proposer"]

_FROM_THE_USER = (
    "A message from the user, who is following your work. If it conflicts with your earlier "
    "instructions, follow this message.\n\n<user_message>\n{}\n</user_message>"
)


def read_inbox(recorder: Recorder) -> None:
    """Record the queued messages, each once. A file is removed only after its record is synced."""
    history, inbox = recorder.history, recorder.inbox
    if paths.ROOT not in history.steps:
        return
    for id_ in inbox.queued():
        try:
            said = inbox.read_queued(id_)
        except msgspec.DecodeError as error:
            recorder.warn(f"ignored a message that could not be read: {error}")
        else:
            if isinstance(said, Finish):
                record_finish(recorder, said)
            elif said is not None:
                record_said(recorder, said)
        recorder.sync_now()
        inbox.dequeue(id_)


def waiting_for(recorder: Recorder, step: str) -> list[Said]:
    """The messages that no agent has received, and that this step may receive."""
    read_inbox(recorder)
    return [said for said in recorder.history.said.undelivered() if is_for(said, step)]


def record_said(recorder: Recorder, said: Said) -> None:
    history = recorder.history
    if said.id not in history.said:
        at_work = tuple(path for path in _running(history) if is_for(said, path))
        place = Effects(recorder, paths.ROOT, f"said[{len(history.said) + 1}]")
        place.record(SAID, replace(said, at_work=at_work))


def warn_of_undelivered(recorder: Recorder, status: RunStatus) -> None:
    read_inbox(recorder)
    if status in ("completed", "failed", "cancelled"):
        then = "" if status == "completed" else "; it is kept for a resume"
        for said in recorder.history.said.undelivered():
            whom = f" for {said.to}" if said.to else ""
            recorder.warn(f"no agent got your message{whom}{then}: {one_line(said.text, 200)}")


def _running(history: History) -> list[str]:
    """The agents and climbs that are running."""
    found = []
    for path, state in history.steps.items():
        started = state.started
        is_agent = started.type == "agent" and not state.has_children  # else it wraps a worktree
        is_left = paths.FINALLY in path and started.clock < history.opened.clock
        if (is_agent or started.type == "hill_climb") and not is_left and history.is_open(path):
            found.append(path)
    return found


class Listener:
    """The messages of one conversation. Each delivery is an effect, so a replay has it too."""

    def __init__(
        self,
        effects: Effects,
        audience: Audience | None,
        continued: Callable[[], Iterable[Effects]] = tuple,
    ) -> None:
        """With no `audience`, as for a sub-agent, it gets no new messages.

        It also gets those that other team members received in the `continued` steps.
        """
        self._continued = continued
        self._recorder, self._step, self._audience = effects.recorder, effects.step, audience
        self._history = effects.recorder.history
        self.ids: list[str] = []  # those that the conversation has

    def hear(self, place: Effects, *, is_past: bool) -> str:
        """The messages for the model call at `place`: recorded ones and, unless `is_past`, new."""
        if not is_past:
            read_inbox(self._recorder)
        if not self._history.said:
            return ""
        before = len(self.ids)
        for number in count(1):  # more than one if the run stopped before the reply
            delivery = place.at(f"heard[{number}]")
            if (heard := delivery.recorded(HEARD)) is None:
                break
            self.ids += heard.ids
        if not is_past and (due := self._due()):
            climbs = self._climbs() if self._audience == "proposer" else ()
            self.ids += delivery.record(HEARD, Heard(due, climbs)).ids
        return self.text_of(self.ids[before:])

    def has_news(self, place: Effects, *, is_past: bool) -> bool:
        """Whether `hear` would return anything there."""
        if is_past:
            return place.at("heard[1]").effect is not None
        read_inbox(self._recorder)
        return bool(self._due())

    def text_of(self, ids: Iterable[str]) -> str:
        said = self._history.said
        return "\n\n".join(_FROM_THE_USER.format(said[id_].message.text) for id_ in ids)

    def _due(self) -> tuple[str, ...]:
        said = self._history.said.items() if self._audience else ()
        return tuple(id_ for id_, state in said if id_ not in self.ids and self._is_due(state))

    def _is_due(self, state: SaidState) -> bool:
        if state.is_in_chat or not is_for(state.message, self._step):
            return False
        climbs, to = self._climbs(), state.message.to
        # A message to a climb must not influence its graders, unless it names them.
        if climbs and self._audience != "proposer" and (not to or paths.is_under(climbs[-1], to)):
            return False
        if paths.within_any(self._step, state.meant_for) or state.heard_by & self._earlier:
            return True
        return not state.heard_by and not any(map(self._history.is_open, state.meant_for))

    @cached_property
    def _earlier(self) -> set[str]:
        return {place.step for place in self._continued()}

    def _climbs(self) -> tuple[str, ...]:
        steps = self._history.steps
        outer = (path for path in paths.enclosing(self._step) if path in steps)
        return tuple(path for path in outer if steps[path].started.type == "hill_climb")
