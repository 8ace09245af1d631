"""Holds back a model call while those in flight may yet spend what is left of a budget."""

from __future__ import annotations

import asyncio
import math
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from saage.runs.budget import allowances
from saage.runs.ledger import LedgerReader
from saage.runs.messages import Usage
from saage.runs.recorder import Recorder
from saage.runs.records import Effect, Record
from saage.spec.flow import Budget

FIRST_REPLIES = 3  # fewer say too little about what a step's calls cost
ANY_CALL = Usage(1_000_000, 1_000_000)  # stands in for a model's limits where they are unknown
_SESSION_CALLS = 10  # an agent program cannot be made to wait, so it reserves for this many
_INDEX = re.compile(r"\[\d+\]")


class Tariff(NamedTuple):
    """What is known of a model's cost before it answers."""

    largest: Usage = ANY_CALL
    price: Callable[[Usage], float] | None = None
    is_program: bool = False


@dataclass(eq=False)
class Costs:
    """What the calls of one step have cost, over all its items and iterations."""

    tariff: Tariff = field(default_factory=Tariff)
    replies: int = 0
    longest_input: int = 0
    most_tokens: int = 0
    dearest: Usage = field(default_factory=Usage)
    # The calls in flight, oldest first, each with how many were made before it.
    unanswered: OrderedDict[str, int] = field(default_factory=OrderedDict)

    def add(self, step: str, usage: Usage) -> None:
        self.unanswered.pop(step, None)
        self.replies += 1
        self.longest_input = max(self.longest_input, usage.input_tokens)
        self.most_tokens = max(self.most_tokens, usage.tokens)
        self.dearest = max(self.dearest, usage, key=lambda one: (one.cost_usd or 0, one.tokens))

    def reserved(self, unit: str, limit: float, calls: int, input_tokens: int) -> float:
        """What to keep back of a budget of `limit`, for calls that send this much in all."""
        dearest, worst = self._dearest_and_worst(unit)
        # Long replies come last, so none counts while an earlier call is still out.
        seen = min(self.replies, next(iter(self.unanswered.values()), self.replies))
        if self.tariff.is_program:
            dearest, worst = dearest * _SESSION_CALLS, worst * _SESSION_CALLS
            seen *= dearest > 0  # it may tell its cost only at the end
        growth = max(1, input_tokens / calls / self.longest_input) if self.longest_input else 1
        each = dearest * growth * (2 + 1000 / max(seen, 1) ** 2)  # a few cheap ones prove little
        if seen < FIRST_REPLIES:
            each = max(each, limit / (seen + 1))
        return calls * max(dearest, min(each, worst))

    def _dearest_and_worst(self, unit: str) -> tuple[float, float]:
        largest, price, _ = self.tariff
        if unit == "tokens":
            return self.most_tokens, largest.tokens
        paid = self.dearest.cost_usd or 0
        # Priced anew, since a fallback or a resume can bring in a dearer model.
        return (max(paid, price(self.dearest)), price(largest)) if price else (paid, math.inf)


class Call(NamedTuple):
    costs: Costs
    input_tokens: int


class Queue:
    """The calls under one flow's budget: those that hold a part of it, and those that wait."""

    def __init__(self, recorder: Recorder, path: str, budget: Budget) -> None:
        self._recorder, self._path, self._budget = recorder, path, budget
        self._calls: Counter[Costs] = Counter()
        self._input_tokens: Counter[Costs] = Counter()
        self._waiting: OrderedDict[asyncio.Future[None], Call] = OrderedDict()

    @property
    def is_empty(self) -> bool:
        return not self._calls and not self._waiting

    @contextmanager
    def place(self, call: Call, may_wait: bool) -> Iterator[asyncio.Future[None]]:
        """Gives a future that is done once the call holds its part."""
        turn = asyncio.get_running_loop().create_future()
        if may_wait:
            self._waiting[turn] = call
            self.advance()
        else:
            self._admit(turn, call)
        try:
            yield turn
        finally:
            if self._waiting.pop(turn, None) is None:
                self._calls -= Counter({call.costs: 1})
                self._input_tokens -= Counter({call.costs: call.input_tokens})
                self.advance()

    def advance(self) -> None:
        while self._waiting and (not self._calls or self._has_room()):
            self._admit(*self._waiting.popitem(last=False))

    def _admit(self, turn: asyncio.Future[None], call: Call) -> None:
        self._calls[call.costs] += 1
        self._input_tokens[call.costs] += call.input_tokens
        if not turn.cancelled():
            turn.set_result(None)

    def _has_room(self) -> bool:
        """The next call's own cost is left out: it is the one call by which a run may go over."""
        history, now = self._recorder.history, self._recorder.clock()
        return all(
            spent + self._reserved(unit, limit) < limit
            for unit, limit, spent in allowances(self._budget, history, self._path, now)
        )

    def _reserved(self, unit: str, limit: float) -> float:
        return sum(
            costs.reserved(unit, limit, calls, self._input_tokens[costs])
            for costs, calls in self._calls.items()
        )


class Reservations:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._costs: defaultdict[str, Costs] = defaultdict(Costs)
        self._queues: dict[str, Queue] = {}
        for record in LedgerReader(recorder.folder):
            self.learn(record)

    @classmethod
    def of(cls, recorder: Recorder) -> Reservations:
        return recorder.shared(cls, lambda: cls(recorder))

    def costs(self, step: str) -> Costs:
        return self._costs[_INDEX.sub("", step)]

    def learn(self, record: Record) -> None:
        if isinstance(record, Effect) and record.usage is not None:
            self.costs(record.step).add(record.step, record.usage)

    def advance(self, path: str) -> None:
        if path in self._queues:
            self._queues[path].advance()

    @contextmanager
    def queue(self, path: str, budget: Budget) -> Iterator[Queue]:
        if path not in self._queues:
            self._queues[path] = Queue(self._recorder, path, budget)
        try:
            yield self._queues[path]
        finally:
            if self._queues[path].is_empty:
                del self._queues[path]
