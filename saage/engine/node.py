"""The seam that every step type stands on.

`prep` finds the step's place in the ledger and renders what it needs from the store. `exec` gives
the step's record: the one in the ledger, or else a new one from doing the work. `post` writes that
record to the store and picks the next edge. So a resume is the same walk as a first run.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from msgspec import UNSET
from msgspec.structs import replace
from pocketflow import AsyncFlow, AsyncNode

from saage.engine.discard import retire, stop_commands, withdraw_gates
from saage.engine.run_context import RunContext
from saage.engine.scope import Scope
from saage.engine.store import Store
from saage.errors import FailureKind, Halt, StepError, system_message
from saage.runs import paths
from saage.runs.effects import TimeLimit, TimeUp
from saage.runs.history import History, StepState
from saage.runs.records import Failure, Retired, StepFinished, StepStarted
from saage.spec.steps import BaseStep

S = TypeVar("S", bound=BaseStep)
Plan = TypeVar("Plan")
Hydrate = Callable[[BaseStep], "StepNode[Any, Any]"]

FIRST_WORKTREE = "attempt[1]"  # the effect with which a step in a worktree begins
_GO_ON, _STOP = "go_on", "stop"


class _Visit(NamedTuple):
    outer: Scope
    scope: Scope
    plan: Any


class StepNode(AsyncNode, Generic[S, Plan]):
    """A step type gives `render` and `perform`, and need not know that resume exists."""

    # Whether the step's failures are beyond `defaults: {on_failure: continue}`.
    firm: ClassVar[bool] = False

    def __init__(self, step: S, hydrate: Hydrate) -> None:
        super().__init__()
        self.step = step
        self.concurrent = False
        self.gives_verdict = True

    def __copy__(self) -> StepNode[S, Plan]:
        return self  # PocketFlow copies a node for each visit; ours keep no state to protect

    def render(self, scope: Scope) -> Plan:
        """Read the store. Runs again on resume, so it touches nothing."""
        raise NotImplementedError

    async def perform(self, scope: Scope, plan: Plan) -> None:
        """Do the work through `scope.effects`, and fill in `scope.outcome`."""
        raise NotImplementedError

    def path_in(self, outer: Scope) -> str:
        return paths.join(outer.prefix, self.step.id)

    async def run_in(self, outer: Scope) -> StepFinished:
        """Run this node alone, outside a body."""
        outer = replace(outer, trail=[])
        await self.run_async(outer)
        return outer.trail[0]

    async def prep_async(self, outer: Scope) -> _Visit | StepFinished:
        path = self.path_in(outer)
        state = outer.history.steps.get(path)
        if state is not None and self._is_another(state):
            await retire(outer.effects.recorder, Retired(steps=(path,)))  # changed under --force
        elif state is not None and state.finished is not None:
            return state.finished
        scope = await self._enter(outer, path)
        try:
            if outer.blocked or (self.step.when is not None and not scope.holds(self.step.when)):
                skip(scope)
                return _Visit(outer, scope, UNSET)
            if self.step.timeout is not None:
                limit = scope.duration("timeout", self.step.timeout)
                scope.effects = scope.effects.limited(
                    TimeLimit(path, limit, scope.state.clock_from)
                )
            return _Visit(outer, scope, self.render(scope))
        except StepError as error:
            fail(scope, error.kind, str(error))
            return _Visit(outer, scope, UNSET)
        except Exception as error:
            raise scope.effects.halt(unforeseen(scope.run, error)) from error

    async def exec_async(self, visit: _Visit | StepFinished) -> StepFinished:
        if isinstance(visit, StepFinished):
            return visit
        outer, scope, plan = visit
        try:
            if plan is not UNSET:
                await self.perform(scope, plan)
        except StepError as error:
            fail(scope, error.kind, str(error))
        except Exception as error:
            outer.store.absorb(scope.store)
            raise scope.effects.halt(unforeseen(scope.run, error)) from error
        except BaseException as stop:
            if not isinstance(stop, TimeUp) or stop.limit.path != scope.effects.step:
                outer.store.absorb(scope.store)  # `finally` must see what had been captured
                raise
            await stop_commands(scope.effects.recorder, [scope.effects.step])
            self.time_out(scope, stop.limit)
        if scope.outcome.failure is not None:
            withdraw_gates(scope.effects.recorder, scope.effects.step)
        return self._record(scope)

    async def post_async(self, outer: Scope, _: object, record: StepFinished) -> str:
        outer.store.apply(record, outer.history)
        outer.trail.append(record)
        return _STOP if record.stops else _GO_ON

    def time_out(self, scope: Scope, limit: TimeLimit) -> None:
        if "iterations" in scope.outcome.metrics:
            scope.outcome.metrics["exit_reason"] = "timeout"
        fail(scope, "timeout", f"it ran past its timeout of {limit.seconds:g} s")

    def _is_another(self, state: StepState) -> bool:
        """Whether the ledger's step had another type, or a worktree that this one lacks."""
        is_stranded = state.finished is None and FIRST_WORKTREE in state.effects
        return state.started.type != self.step.type or (is_stranded and not self.step.worktree)

    async def _enter(self, outer: Scope, path: str) -> Scope:
        effects = replace(outer.effects, step=path)
        if path not in outer.history.steps:
            await asyncio.sleep(0)  # a long stretch of instant steps must not starve Ctrl-C
            effects.check(budget=False)
            needs = self.step.needs if self.concurrent else None
            started = StepStarted(path=path, id=self.step.id, type=self.step.type, needs=needs)
            effects.recorder.append(started)
        return replace(
            outer,
            store=Store(outer.store),
            effects=effects,
            outcome=StepFinished(path=path, id=self.step.id),
            prefix=path,
            role=outer.role if self.gives_verdict else None,
        )

    def _record(self, scope: Scope) -> StepFinished:
        outcome, state, recorder = scope.outcome, scope.state, scope.effects.recorder
        used = scope.history.time_used(outcome.path, state.started.clock, recorder.clock())
        outcome.seconds = round(used, 3)
        if usage := state.usage:
            outcome.metrics.update(
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                cost_usd=usage.cost_usd,
            )
        outcome.writes = scope.store.names
        outcome.inner = {step_id: run.path for step_id, run in scope.store.latest.items()}
        if outcome.failure is not None:
            if self.firm:
                outcome.failure = replace(outcome.failure, firm=True)
            if self._tolerates(scope, outcome.failure):
                outcome.tolerated = True
                outcome.receipts += _failures_behind(outcome, scope.history)
        versions = recorder.history.versions
        return recorder.append(versions.shortened(outcome, recorder.masker, recorder.codec))

    def _tolerates(self, scope: Scope, failure: Failure) -> bool:
        if self.step.on_failure is not None:
            return self.step.on_failure == "continue"
        by_default = scope.flow.spec.defaults.get("on_failure") == "continue"
        return by_default and not scope.strict and not failure.firm


class Body:
    """Steps in order: a PocketFlow flow in which a failure takes the edge to the end."""

    def __init__(self, steps: Sequence[BaseStep], hydrate: Hydrate) -> None:
        nodes = [hydrate(step) for step in steps]
        end = AsyncNode()
        for node, following in pairwise(nodes):
            node.gives_verdict = False
            node - _GO_ON >> following
            node - _STOP >> end
        self._flow = AsyncFlow(start=nodes[0] if nodes else end)

    async def run(self, scope: Scope) -> list[StepFinished]:
        """The records of the steps that ran; if one stopped the body, it is the last."""
        scope = replace(scope, trail=[])
        await self._flow.run_async(scope)
        return scope.trail


def fail(scope: Scope, kind: FailureKind, message: str, firm: bool = False) -> None:
    """Fail the step of `scope` for a reason of its own."""
    outcome = scope.outcome
    outcome.failure = Failure(kind, outcome.path, message, firm or kind == "protected")
    outcome.status, outcome.passes = "failed", False
    if outcome.result is UNSET and outcome.result_of is None:
        outcome.result = None  # an earlier success must not pass for this run's result


def unforeseen(run: RunContext, error: Exception) -> Halt:
    """No flow can know what such an error has left undone, so none may handle it."""
    if run.hooks.provider is not None:
        raise error  # it may be that provider's, whose errors are for the program that lent it
    if isinstance(error, OSError):
        return Halt("storage", system_message(error))
    from traceback import extract_tb

    frame = extract_tb(error.__traceback__)[-1]
    return Halt("internal", f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno})")


def _failures_behind(record: StepFinished, history: History) -> tuple[Failure, ...]:
    """Its own failure, and those of other branches that failed with it."""
    inner = (_failures_behind(history.finished(path), history) for path in record.causes)
    failures = filter(None, chain(chain.from_iterable(inner), [record.failure]))
    return tuple({failure.step: failure for failure in failures}.values())


def skip(scope: Scope) -> None:
    scope.outcome.status = "skipped"
    earlier = scope.store.latest_run(scope.outcome.id)
    scope.outcome.result_of = earlier.path if earlier else None
