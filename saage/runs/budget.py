"""Budgets in dollars, tokens and time, and the part of one that a model call in flight reserves."""

from __future__ import annotations

import asyncio
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from saage.errors import Halt, UsageError
from saage.runs import paths
from saage.runs.effect_kinds import ORDER
from saage.runs.history import History
from saage.runs.ledger import LedgerReader
from saage.runs.messages import Usage
from saage.runs.recorder import Recorder
from saage.runs.records import Effect, Record
from saage.spec.flow import Budget
from saage.values import seconds

FIRST_REPLIES = 3  # fewer say too little about what a step's calls cost
ANY_CALL = Usage(1_000_000, 1_000_000)  # used where a model's limits are unknown
_SESSION_CALLS = 10  # an agent program cannot be paused, so it reserves this many calls
_LIMITS = {
    "usd": "an amount such as 5 or 0.50",
    "tokens": "a number such as 2000000",
    "seconds": "a time such as 90s, 15m or 8h",
}


def parse_budget(pairs: Iterable[str]) -> Budget:
    """Read flags such as `usd=5`, `tokens=2000000` and `seconds=8h`."""
    readers = {"usd": float, "tokens": lambda text: int(float(text)), "seconds": seconds}
    limits: dict[str, Any] = {}
    for pair in pairs:
        key, _, text = pair.partition("=")
        try:
            limits[key] = readers[key](text.removeprefix("$"))
            valid = limits[key] >= 0
        except (KeyError, ValueError, OverflowError):
            valid = False
        if not valid:
            raise UsageError(
                cli=f"--budget {pair}: write usd=5, tokens=2000000 or seconds=8h",
                web=f"the {key} budget must be {_LIMITS.get(key, 'a limit')}, not {text[:100]!r}",
                field=f"budget.{key}",
            )
    return Budget(**limits)


def overridden(budget: Budget, flags: Budget) -> Budget:
    return msgspec.structs.replace(budget, **msgspec.to_builtins(flags))


def allowances(
    budget: Budget, history: History, path: str, now: float
) -> Iterator[tuple[str, float, float]]:
    """For each limit that model calls count against: the unit, the limit and the amount used."""
    state = history.steps[path]
    if budget.usd is not None:
        yield "usd", budget.usd, state.priced_usd + _rent(history, path, now)
    if budget.tokens is not None:
        yield "tokens", budget.tokens, (state.usage or Usage()).tokens


def overspent(budget: Budget, history: History, path: str, now: float) -> Halt | None:
    """The error to raise if the flow at `path` has used up its budget."""
    state = history.steps[path]
    usage = state.usage or Usage()
    if budget.usd is not None:
        if state.unpriced_at > history.opened.clock:
            return Halt(
                "budget",
                "the cost of a model call is unknown, so the usd budget cannot be enforced",
            )
        rent = _rent(history, path, now)
        if (dollars := state.priced_usd + rent) >= budget.usd:
            with_rent = f", including ${rent:.4f} of machine rental," if rent else ""
            return _used_up("usd", f"${budget.usd:g}", f"${dollars:.4f}{with_rent}")
    if budget.tokens is not None and usage.tokens >= budget.tokens:
        return _used_up("tokens", f"{budget.tokens:,} tokens", f"{usage.tokens:,}")
    if budget.seconds is not None:
        used = history.time_used(path, state.started.clock, now)
        if used >= (limit := seconds(budget.seconds)):
            return _used_up("seconds", f"{limit:g} s", f"{used:.1f} s")
    return None


def refusal(recorder: Recorder, budget: Budget, path: str, *, is_free: bool) -> Halt | None:
    """Like `overspent`, but lets a run that was told to finish reach its end.

    Work that `is_free` calls no model, so it then continues, unless the machine costs money.
    """
    history, now = recorder.history, recorder.clock()
    reason = overspent(budget, history, path, now)
    if reason is None or not history.orders or ORDER.read(order := history.orders[-1]).more:
        return reason
    if budget.seconds is not None:
        limit, since = seconds(budget.seconds), history.time_used(path, order.clock, now)
        if history.time_used(path, history.steps[path].started.clock, now) - since >= limit > since:
            budget = msgspec.structs.replace(budget, seconds=None)
            recorder.warn(
                f"the budget of {limit:g} s is used up; it was reset so the run can finish"
            )
    if is_free and overspent(budget, history, path, now):
        has_rent = path == paths.ROOT and history.opened.hourly_usd
        budget = msgspec.structs.replace(budget, tokens=None, usd=budget.usd if has_rent else None)
        if overspent(budget, history, path, now) is None:
            recorder.warn("the model budget is used up; commands still run so the run can finish")
    return overspent(budget, history, path, now)


def _rent(history: History, path: str, now: float) -> float:
    return history.rent(now) if path == paths.ROOT else 0.0


def _used_up(key: str, limit: str, used: str) -> Halt:
    how = f"; raise it with `--budget {key}=N`"
    return Halt("budget", f"the budget of {limit} is used up ({used} spent)", cli=how)


class Tariff(NamedTuple):
    """What is known of a model's cost before it answers."""

    largest: Usage = ANY_CALL
    price: Callable[[Usage], float] | None = None
    is_program: bool = False

    @property
    def rank(self) -> tuple[bool, float, int]:
        dollars = self.price(ANY_CALL) if self.price else math.inf
        return self.is_program, dollars, self.largest.tokens


@dataclass(eq=False)
class Costs:
    """What the calls of one step have cost, over all its items and iterations."""

    tariff: Tariff = field(default_factory=Tariff)
    has_tariff: bool = False
    replies: int = 0
    longest_input: int = 0
    most_tokens: int = 0
    costliest: Usage = field(default_factory=Usage)
    # The calls in flight, oldest first, each with how many were made before it.
    unanswered: OrderedDict[str, int] = field(default_factory=OrderedDict)

    def expect(self, tariff: Tariff) -> None:
        """A team's members share their step's costs, so use the most expensive one's tariff."""
        if not self.has_tariff or (tariff != self.tariff and tariff.rank > self.tariff.rank):
            self.tariff, self.has_tariff = tariff, True

    def add(self, step: str, usage: Usage) -> None:
        self.unanswered.pop(step, None)
        self.replies += 1
        self.longest_input = max(self.longest_input, usage.input_tokens)
        self.most_tokens = max(self.most_tokens, usage.tokens)
        self.costliest = max(self.costliest, usage, key=lambda one: (one.cost_usd or 0, one.tokens))

    def reserved(self, unit: str, limit: float, calls: int, input_tokens: int) -> float:
        """How much of `limit` to reserve for `calls` calls that send `input_tokens` in all."""
        costliest, worst = self._costliest_and_worst(unit)
        # Cheap replies arrive first, so count only those from before the oldest open call.
        seen = min(self.replies, next(iter(self.unanswered.values()), self.replies))
        if self.tariff.is_program:
            costliest, worst = costliest * _SESSION_CALLS, worst * _SESSION_CALLS
            if costliest == 0:  # a program may report its cost only when it ends
                seen = 0
        growth = max(1, input_tokens / calls / self.longest_input) if self.longest_input else 1
        # The fewer replies there have been, the wider the safety margin.
        each = costliest * growth * (2 + 1000 / max(seen, 1) ** 2)
        if seen < FIRST_REPLIES:
            each = max(each, limit / (seen + 1))
        return calls * max(costliest, min(each, worst))

    def _costliest_and_worst(self, unit: str) -> tuple[float, float]:
        largest, price, _ = self.tariff
        if unit == "tokens":
            return self.most_tokens, largest.tokens
        paid = self.costliest.cost_usd or 0
        # Price it again, because a fallback or a resume can switch to a more expensive model.
        return (max(paid, price(self.costliest)), price(largest)) if price else (paid, math.inf)


class Call(NamedTuple):
    costs: Costs
    input_tokens: int


class Queue:
    """The model calls under one flow's budget: those with a reservation, and those waiting."""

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
        """Yields a future that completes once the call has its reservation."""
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
        """Ignores the next call's own cost: a run may exceed its budget by that one call."""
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
        return self._costs[paths.without_indexes(step)]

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
