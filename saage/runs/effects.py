"""Performs and records effects on the outside world. A recorded effect is never repeated."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from saage.errors import Halt
from saage.runs import paths
from saage.runs.budget import Call, Reservations, Tariff, refusal
from saage.runs.effect_kinds import QUESTION, Kind
from saage.runs.ledger import LedgerIndex
from saage.runs.messages import Usage
from saage.runs.recorder import Recorder
from saage.runs.records import Abandoned, Attachment, Effect, Intent
from saage.spec.flow import Budget

T = TypeVar("T")


class TimeLimit(NamedTuple):
    path: str  # whose time is limited
    seconds: float
    since: float  # on the run's clock


class _Waited(Struct, frozen=True):
    """Time spent waiting for room in a budget, which does not count against a time limit."""

    seconds: float
    since: float | None = None  # when a wait began that has not ended


_WAITED = Kind("waited", _Waited)


class TimeUp(BaseException):
    """Propagates to the step that owns `limit`. Anything else that catches it must re-raise it."""

    def __init__(self, limit: TimeLimit) -> None:
        super().__init__(limit)
        self.limit = limit


class Effects(Struct, frozen=True):
    """A place in a run where one effect can happen, with the limits that apply there."""

    recorder: Recorder
    step: str
    part: str = ""
    limits: tuple[TimeLimit, ...] = ()
    budgets: tuple[tuple[str, Budget], ...] = ()  # each with the path of the flow that it covers
    cleanup: bool = False  # under `finally`, which runs after a halt too

    @property
    def path(self) -> str:
        return paths.join(self.step, self.part)

    @property
    def has_spending_limit(self) -> bool:
        return any(_limits_spending(budget) for _, budget in self.budgets)

    def at(self, part: str) -> Effects:
        return replace(self, part=paths.join(self.part, part))

    def limited(self, limit: TimeLimit) -> Effects:
        return replace(self, limits=(*self.limits, limit))

    @property
    def effect(self) -> Effect | None:
        found = self.recorder.history.steps[self.step].effects.get(self.part)
        return None if found is None else found[1]

    @property
    def is_from_earlier_try(self) -> bool:
        """Whether it was recorded before a resume last reopened the step."""
        state = self.recorder.history.steps[self.step]
        return self.part in state.effects and state.effects[self.part][0] < state.reopened_on

    def of_earlier_step(self, path: str) -> Effects | None:
        """The place of a finished step that began before this one, if the run still has it."""
        steps = self.recorder.history.steps
        state = steps.get(path)
        is_earlier = state and state.finished and state.line < steps[self.step].line
        return Effects(self.recorder, path) if is_earlier else None

    @contextmanager
    def read_back(self) -> Iterator[None]:
        """Load a finished agent's effects back into memory. Code inside must not await."""
        state, folder = self.recorder.history.steps[self.step], self.recorder.folder
        kept = state.effects
        if state.effect_lines:
            index = self.recorder.shared(LedgerIndex, lambda: LedgerIndex(folder))
            found = index.read(state.effect_lines)
            state.effects = {r.part: (line, r) for line, r in found if isinstance(r, Effect)}
        try:
            yield
        finally:
            state.effects = kept

    def recorded(self, kind: Kind[T]) -> T | None:
        """The result in the ledger, if there is one."""
        if (effect := self.effect) is None:
            return None
        return self.recorder.codec.decode_value(effect.value, kind.value_type)

    def all_recorded(self, kind: Kind[T]) -> list[tuple[Effects, T]]:
        """The results of this kind in the whole step, with their places."""
        decode = self.recorder.codec.decode_value
        return [
            (replace(self, part=effect.part), decode(effect.value, kind.value_type))
            for _, effect in self.recorder.history.steps[self.step].effects.values()
            if effect.kind == kind
        ]

    def record(
        self,
        kind: Kind[T],
        value: T,
        usage: Usage | None = None,
        is_error: bool | None = None,
        attached: tuple[Attachment, ...] = (),
    ) -> T:
        """Write the result, and return it as a replay would read it, secrets masked."""
        codec = self.recorder.codec
        raw = codec.encode_value(value)
        effect = Effect(
            step=self.step, part=self.part, kind=kind.tag, value=raw, usage=usage, is_error=is_error
        )
        effect.attached = attached
        effect = self.recorder.append(effect)
        if usage is not None and self.has_spending_limit:
            reservations = Reservations.of(self.recorder)
            reservations.learn(effect)
            for path, _ in self.budgets:
                reservations.advance(path)
        return codec.decode_value(effect.value, kind.value_type)

    def remember(self, kind: Kind[T], value: T) -> T:
        """The recorded value, or else record this one. For a choice that a resume must keep."""
        known = self.recorded(kind)
        return self.record(kind, value) if known is None else known

    def update(self, kind: Kind[T], value: T) -> bool:
        """Record the value if it differs from the recorded one, and return whether it did."""
        if is_new := self.recorded(kind) != value:
            self.record(kind, value)
        return is_new

    async def once(self, kind: Kind[T], perform: Callable[[], Awaitable[T]]) -> T:
        """The recorded result, or else run `perform`, which must be safe to interrupt."""
        known = self.recorded(kind)
        if known is not None:
            return known
        self.check(is_free=True)
        return self.record(kind, await self.in_time(perform()))

    def intent(self, kind: Kind[T]) -> T | None:
        """What an earlier engine was about to do here, if it left no result."""
        found = self.recorder.history.intents.get(self.path)
        if found is None or found.kind != kind:
            return None
        return self.recorder.codec.decode_value(found.value, kind.value_type)

    def all_intents(self, kind: Kind[T]) -> list[tuple[Effects, T]]:
        """The intents of this kind that have no result, anywhere in the run, with their places."""
        intents = self.recorder.history.intents.values()
        places = (Effects(self.recorder, intent.step, intent.part) for intent in intents)
        return [(place, value) for place in places if (value := place.intent(kind)) is not None]

    @property
    def is_over(self) -> bool:
        """Whether this step, or one that encloses it, has finished."""
        states = map(self.recorder.history.steps.get, (self.step, *paths.enclosing(self.step)))
        return any(state and state.finished for state in states)

    async def intend(self, kind: Kind[T], value: T, **fields: Any) -> None:
        """Record what is about to be done, and sync it to disk."""
        if self.recorder.hold is not None and not self.limits:  # waiting must not cause a timeout
            await self.recorder.hold()
        self.write_intent(kind, value, **fields)
        await self.recorder.sync()

    async def question(self, prompt: str) -> Intent:
        """The question waiting here. It is recorded if it is new."""
        if self.intent(QUESTION) is None:
            await self.intend(QUESTION, prompt)
        return self.recorder.history.intents[self.path]

    def intend_now(self, kind: Kind[T], value: T) -> None:
        """`intend` without yielding, so that no other branch can change the same file meanwhile."""
        self.write_intent(kind, value)
        self.recorder.sync_now()

    def write_intent(self, kind: Kind[T], value: T, **fields: Any) -> None:
        """It is durable only after the next sync."""
        raw = self.recorder.codec.encode_value(value)
        self.recorder.append(
            Intent(step=self.step, part=self.part, kind=kind.tag, value=raw, **fields)
        )

    def abandon(self) -> None:
        """Drop the intent, if there is one, so that a resume starts this effect again."""
        if self.path in self.recorder.history.intents:
            self.recorder.append(Abandoned(step=self.step, part=self.part))

    def check(self, *, budget: bool = True, is_free: bool = False) -> None:
        """Raise unless new work may start here. `is_free` means that it calls no model."""
        recorder = self.recorder
        if recorder.halt is not None and not self.cleanup:
            raise recorder.halt
        self.check_time()
        for path, allowance in self.budgets if budget else ():
            if reason := refusal(recorder, allowance, path, is_free=is_free):
                raise self.halt(reason)

    def check_time(self) -> None:
        if self.limits:
            limit, left = self._tightest()
            if left <= 0:
                raise TimeUp(limit)

    def seconds_left(self) -> float | None:
        return self._tightest()[1] if self.limits else None

    @asynccontextmanager
    async def spending(
        self, tariff: Callable[[], Tariff], input_tokens: int = 0, *, is_under_way: bool = False
    ) -> AsyncIterator[None]:
        """Wait to reserve a model call's cost in every budget. Record the reply inside."""
        if not self.has_spending_limit:
            yield
            return
        reservations = Reservations.of(self.recorder)
        costs = reservations.costs(self.step)
        costs.expect(tariff())
        call = Call(costs, input_tokens)
        with ExitStack() as held:
            # Innermost first, so that a call blocked by its sub-flow reserves nothing outside it.
            for path, budget in reversed(self.budgets):
                if _limits_spending(budget):
                    queue = held.enter_context(reservations.queue(path, budget))
                    turn = held.enter_context(queue.place(call, may_wait=not is_under_way))
                    if not turn.done():
                        await self._wait_off_the_clock(turn)
                        self.check()
            costs.unanswered[self.step] = costs.replies + len(costs.unanswered)
            held.callback(costs.unanswered.pop, self.step, None)
            yield

    def halt(self, halt: Halt) -> Halt:
        """Stop all branches from starting anything new; returns `halt`, to be raised."""
        halt.step = halt.step or self.step
        self.recorder.halt = self.recorder.halt or halt
        return halt

    async def in_time(self, work: Awaitable[T]) -> T:
        """Await `work`; if a limit runs out first, cancel it and raise `TimeUp`."""
        if not self.limits:
            return await work
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                limit, left = self._tightest()
                if left <= 0:
                    raise TimeUp(limit)
                await asyncio.wait([task], timeout=left)
            return task.result()
        finally:
            if task.cancel():
                await asyncio.gather(task, return_exceptions=True)

    async def pause(self, seconds: float) -> None:
        """Sleep, but wake for a time limit or a halt."""
        until = self.recorder.clock() + seconds
        while (left := until - self.recorder.clock()) > 0:
            self.check(budget=not self.cleanup, is_free=True)
            await self.in_time(asyncio.sleep(min(left, 1.0)))

    def _tightest(self) -> tuple[TimeLimit, float]:
        now, history = self.recorder.clock(), self.recorder.history

        def left(limit: TimeLimit) -> float:
            used = history.time_used(limit.path, limit.since, now) - self._waited(limit, now)
            return limit.seconds - used

        return min(((limit, left(limit)) for limit in self.limits), key=lambda pair: pair[1])

    async def _wait_off_the_clock(self, turn: Awaitable[None]) -> None:
        """Wait without using up the time limits of steps that have nothing else to do."""
        steps = self.recorder.history.steps
        busy = [p for p in paths.enclosing(self.step) if p in steps and steps[p].open_children > 1]
        idle = [one for one in self.limits if not (busy and paths.within(busy[-1], one.path))]

        def note(is_waiting: bool) -> None:
            now = self.recorder.clock()
            for limit in idle:
                waited = _Waited(self._waited(limit, now), now if is_waiting else None)
                self._waits_of(limit).record(_WAITED, waited)

        note(True)
        try:
            counting = tuple(limit for limit in self.limits if limit not in idle)
            await replace(self, limits=counting).in_time(turn)
        finally:
            note(False)

    def _waited(self, limit: TimeLimit, now: float) -> float:
        is_step = limit.path in self.recorder.history.steps  # a tool call has a limit too
        waited = self._waits_of(limit).recorded(_WAITED) if is_step else None
        if waited is None or waited.since is None:
            return waited.seconds if waited else 0.0
        opened = self.recorder.history.opened.clock  # a wait ends with its engine
        return waited.seconds + (now if waited.since >= opened else opened) - waited.since

    def _waits_of(self, limit: TimeLimit) -> Effects:
        return replace(self, step=limit.path, part=f"waited[{limit.since}]")


def _limits_spending(budget: Budget) -> bool:
    return budget.usd is not None or budget.tokens is not None
