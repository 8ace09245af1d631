"""In the driver: gathers what a program says into replies, and prints them for the engine."""

from __future__ import annotations

import sys
from typing import NoReturn

import msgspec
from msgspec.structs import astuple, replace

from saage.harness.external.base import SAME_CALL, Ended, Event, How, Job, Session
from saage.providers.prices import Listing, cost_of
from saage.runs.messages import Reply, ToolCall, ToolResult, Usage


class Over(BaseException):
    """The ending has been told, so the program is to be stopped."""


class Teller:
    def __init__(self, job: Job) -> None:
        self.model = job.spec.model or ""
        self.text = ""  # said since the last tool call
        self.total = Usage()  # since the program started
        self._job = job
        self._untold = Usage()
        self.calls: list[ToolCall] = []
        self._open: set[str] = set()
        self._steps = 0

    def session(self, session_id: str) -> None:
        _print(Session(session_id))

    def call(self, call: ToolCall) -> None:
        self.calls.append(call)

    def spend(self, usage: Usage) -> None:
        usage = replace(usage, cost_usd=cost_of(usage, self._job.spec, Listing()))
        self.total += usage
        self._untold += usage

    def reply(self, is_same_call: bool = False) -> None:
        """Tell the calls made so far. Text alone waits, since it may be the final answer."""
        if self.calls:
            self._open.update(call.id for call in self.calls)
            self._steps += not is_same_call
            _print(replace(self._taken(), native=SAME_CALL if is_same_call else None))

    def result(self, call_id: str, text: str, failed: bool = False) -> None:
        self.reply()
        if call_id in self._open:
            self._open.remove(call_id)
            _print(ToolResult(call_id, f"ERROR: {text}" if failed else text))

    def check_steps(self) -> None:
        if not self._open and self._steps >= self._job.max_steps:
            self.end("max_steps")

    def end(self, how: How, message: str = "") -> NoReturn:
        self.reply()
        if how in ("end", "truncated", "refused"):
            _print(replace(self._taken(), stop=how))
        _print(Ended(how, message, self._untold))
        raise Over

    def _taken(self) -> Reply:
        reply = Reply(self.text.strip(), tuple(self.calls), usage=self._untold, model=self.model)
        self.text, self.calls, self._untold = "", [], Usage()
        return reply


def beyond(total: Usage, known: Usage) -> Usage:
    """What a running total adds to what is known of it."""
    tokens = (max(a - b, 0) for a, b in zip(astuple(total)[:4], astuple(known), strict=False))
    cost = None if total.cost_usd is None else total.cost_usd - (known.cost_usd or 0)
    return replace(Usage(*tokens), cost_usd=cost)


def _print(event: Event) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(event) + b"\n")
    sys.stdout.buffer.flush()
