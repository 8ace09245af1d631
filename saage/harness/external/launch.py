"""One start of a program: runs the driver as a durable command, and records what it tells."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from saage.config import ProviderSpec
from saage.harness.calls import call_paths
from saage.harness.external.base import SAME_CALL, Ended, Event, How, Session, program
from saage.harness.external.event_reader import EventReader
from saage.harness.tools.base import RESULT_CHARS
from saage.runs.effects import Effects
from saage.runs.messages import Reply, ToolResult, Usage
from saage.runs.output import CommandOutput
from saage.shell import commands
from saage.values import head_and_tail

_POLL_SECONDS = 0.05
_MESSAGE_CHARS = 1500


class Outcome(Struct, frozen=True):
    """All that the next start needs, so a replay reads no output."""

    how: How
    message: str
    session: str | None
    turns: int  # the replies that it recorded
    steps: int  # its model calls that called tools
    answer: str
    usage: Usage


class Launch:
    def __init__(self, step: Effects, here: Effects, turns: int, spec: ProviderSpec) -> None:
        """`turns` came before it."""
        self._step, self._here, self._command = step, here, here.at("command")
        self._first = self._turn = turns
        self._spec = spec
        self._workspace = Path(step.recorder.history.opened.settings.workspace)
        self._printed = EventReader(self._command)
        self._open: dict[str, Effects] = {}  # the tool calls that have no result yet
        self._is_between_calls = False
        self._ended: Ended | None = None

    @property
    def is_under_way(self) -> bool:
        command = self._command
        return bool(command.intent(commands.Launch) or command.recorded(CommandOutput))

    @property
    def session(self) -> str | None:
        return self._here.at("session").recorded(str)

    async def run(self, command: commands.Command) -> Outcome:
        self._workspace = command.cwd
        task = asyncio.ensure_future(commands.run_command(self._command, command))
        try:
            while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
                self._take(self._printed.so_far())
                if self._is_between_calls:
                    self._step.check()
            output = task.result()
        except commands.OutcomeUnknown:
            return self.close()
        except BaseException:
            task.cancel()
            try:
                self._take(self._printed.so_far())
                await asyncio.gather(task, return_exceptions=True)
            finally:
                if self.session is not None or self._turn > self._first:
                    self.close()
            raise
        errors = output.stderr.tail(self._step.recorder.logs, _MESSAGE_CHARS // 2).strip()
        return self.close(Ended("fault", f"it died with status {output.exit}\n{errors}"))

    def close(self, otherwise: Ended | None = None) -> Outcome:
        """Record how it came out. `otherwise` stands if the driver told no ending."""
        self._take(self._printed.rest())
        ended = self._ended or otherwise or Ended("cut")
        replies: list[Reply] = []
        while reply := self._turn_at(self._first + len(replies) + 1).recorded(Reply):
            replies.append(reply)
        rest = ended.usage
        if not self._is_cost_known(sum((reply.usage for reply in replies), rest)):
            rest = replace(rest, cost_usd=None)
        outcome = Outcome(
            how=ended.how,
            message=self._fitted(ended.message.strip(), _MESSAGE_CHARS),
            session=self.session,
            turns=len(replies),
            steps=sum(bool(reply.calls) and reply.native != SAME_CALL for reply in replies),
            answer=replies[-1].text if replies else "",
            usage=sum((reply.usage for reply in replies), rest),
        )
        return self._here.record("program_ended", outcome, rest)

    def _is_cost_known(self, told: Usage) -> bool:
        if self._spec.price:
            return True
        if told.tokens and not told.cost_usd:  # an unlisted model's cost comes only at the end
            return False
        return self._ended is not None or "usd" not in program(self._spec.type).BUDGETS

    def _take(self, events: Iterable[Event]) -> None:
        """An adopted driver is read from its start, so what is on record is passed over."""
        masker = self._step.recorder.masker
        for event in events:
            masker.refresh()
            match event:
                case Session():
                    self._here.at("session").remember("program_session", event.id)
                case Reply():
                    self._turn += 1
                    masker.watch(" ".join(map(call_paths, event.calls)), self._workspace)
                    turn = self._turn_at(self._turn)
                    if turn.recorded(Reply) is None:
                        turn.record("model", event, event.usage)
                    self._open |= {c.id: turn.at(f"tool[{i}]") for i, c in enumerate(event.calls)}
                case ToolResult() if call := self._open.pop(event.call_id, None):
                    call.remember("tool", self._fitted(event.text, RESULT_CHARS))
                case Ended():
                    self._ended = event
            self._is_between_calls = isinstance(event, ToolResult) and not self._open

    def _turn_at(self, number: int) -> Effects:
        return self._step.at(f"turn[{number}]")

    def _fitted(self, text: str, limit: int) -> str:
        # Masked first, since a cut could leave half of a secret.
        return head_and_tail(self._step.recorder.masker.text(text), limit)
