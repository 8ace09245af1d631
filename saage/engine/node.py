"""Steps as PocketFlow nodes: one step, a body of steps, a stage of a loop, a part of a step.

`prep` finds the step's place in the ledger and renders what it needs from the store. `exec` gives
the step's record: the one in the ledger, or else a new one from doing the work. `post` writes that
record to the store and picks the next edge. So a resume is the same walk as a first run.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import chain, pairwise
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

from msgspec.structs import replace
from pocketflow import AsyncFlow, AsyncNode

from saage.engine.abandon import retire, stop_commands, withdraw_gates
from saage.engine.outcome import Outcome, failed, timed_out
from saage.engine.run_context import RunContext
from saage.engine.scope import Scope
from saage.engine.store import Store
from saage.errors import FailureKind, Halt, StepError, system_message
from saage.runs import paths
from saage.runs.effects import TimeUp
from saage.runs.history import History, StepState
from saage.runs.records import Failure, Retired, StepFinished, StepStarted
from saage.spec.steps import BaseStep

S = TypeVar("S", bound=BaseStep)
T = TypeVar("T")
Plan = TypeVar("Plan")
Hydrate = Callable[[BaseStep], "StepNode[Any, Any]"]

_NEXT, _STOP = "next", "stop"
_FIRST_WORKTREE = "attempt[1]"  # the effect with which a step in a worktree begins


class _Shared(NamedTuple):
    """What PocketFlow passes from step to step."""

    scope: Scope
    records: list[StepFinished]  # of the steps that have finished
    is_blocked: bool = False  # a step that this one needs has failed


class _Visit(NamedTuple):
    outer: Scope
    scope: Scope
    plan: Any = None
    outcome: Outcome | None = None  # set if the step is skipped or cannot be rendered


class StepNode(AsyncNode, Generic[S, Plan]):
    """A step type implements `render` and `perform`, and does not need to know about resume."""

    never_tolerated: bool = False  # by `defaults: {on_failure: continue}`
    makes_worktree: ClassVar[bool] = False

    def __init__(self, step: S, hydrate: Hydrate | None = None) -> None:
        super().__init__()
        self.step = step
        self.concurrent = False
        self.gives_verdict = True

    def __copy__(self) -> StepNode[S, Plan]:
        return self  # PocketFlow copies a node for each visit, but ours have no per-visit state

    def render(self, scope: Scope) -> Plan:
        """Read the store. This runs again on resume, so it must have no side effects."""
        return cast(Plan, None)

    async def perform(self, scope: Scope, plan: Plan) -> Outcome:
        """Do the work through `scope.effects`. Return the outcome, or raise a `StepError`."""
        raise NotImplementedError

    def path_in(self, outer: Scope) -> str:
        return paths.join(outer.prefix, self.step.id)

    async def run_in(self, outer: Scope, *, is_blocked: bool = False) -> StepFinished:
        """Run this node alone, outside a body."""
        shared = _Shared(outer, [], is_blocked)
        await self.run_async(shared)
        return shared.records[0]

    async def prep_async(self, shared: _Shared) -> _Visit | StepFinished:
        outer, step = shared.scope, self.step
        path, recorder = self.path_in(outer), outer.effects.recorder
        state = recorder.history.steps.get(path)
        if state is not None and self._is_another(state):
            await retire(recorder, Retired(steps=(path,)))  # changed under --force
        elif state is not None and state.finished is not None:
            return state.finished
        scope = await self._enter(outer, path)
        try:
            if shared.is_blocked or (step.when is not None and not scope.holds(step.when)):
                earlier = scope.store.latest_run(step.id)
                skipped = Outcome(is_skipped=True, result_of=earlier.path if earlier else None)
                return _Visit(outer, scope, outcome=skipped)
            if step.timeout is not None:
                limit = scope.time_limit(scope.duration("timeout", step.timeout))
                scope.effects = scope.effects.limited(limit)
            return _Visit(outer, scope, self.render(scope))
        except StepError as error:
            return _Visit(outer, scope, outcome=failed(path, error))
        except Exception as error:
            raise scope.effects.halt(unexpected_halt(scope.run, error)) from error

    async def exec_async(self, visit: _Visit | StepFinished) -> StepFinished:
        if isinstance(visit, StepFinished):
            return visit
        outer, scope, plan, outcome = visit
        try:
            if outcome is None:
                outcome = await self.perform(scope, plan)
        except StepError as error:
            outcome = failed(scope.path, error)
        except Exception as error:
            outer.store.absorb(scope.store)
            raise scope.effects.halt(unexpected_halt(scope.run, error)) from error
        except BaseException as stop:
            if not isinstance(stop, TimeUp) or stop.limit.path != scope.path:
                outer.store.absorb(scope.store)  # `finally` must see what had been captured
                raise
            await stop_commands(scope.effects.recorder, [scope.path])
            outcome = timed_out(stop)
        if outcome.failure is not None:
            withdraw_gates(scope.effects.recorder, scope.path)
        return self._record(scope, outcome)

    async def post_async(self, shared: _Shared, _: object, record: StepFinished) -> str:
        shared.scope.store.apply(record, shared.scope.effects.recorder.history)
        shared.records.append(record)
        return _STOP if record.stops else _NEXT

    def _is_another(self, state: StepState) -> bool:
        """Whether the recorded step had another type, or moved into or out of a worktree."""
        if state.started.type != self.step.type:
            return True
        if state.finished is not None:
            return False
        if _FIRST_WORKTREE in state.effects:
            return not self.step.worktree
        # Work that was done outside a worktree would be missing from the one made now.
        return self.makes_worktree and any(not p.startswith("attempt[") for p in state.effects)

    async def _enter(self, outer: Scope, path: str) -> Scope:
        effects = replace(outer.effects, step=path)
        if path not in effects.recorder.history.steps:
            await asyncio.sleep(0)  # a long stretch of instant steps must not starve Ctrl-C
            effects.check(budget=False)
            needs = self.step.needs if self.concurrent else None
            started = StepStarted(path=path, id=self.step.id, type=self.step.type, needs=needs)
            effects.recorder.append(started)
        return replace(
            outer,
            store=Store(outer.store),
            effects=effects,
            prefix=path,
            role=outer.role if self.gives_verdict else None,
            rejection=outer.rejection.within(self.step),
        )

    def _record(self, scope: Scope, outcome: Outcome) -> StepFinished:
        path, recorder = scope.path, scope.effects.recorder
        history = recorder.history
        state = history.steps[path]
        record = StepFinished(
            path=path,
            id=self.step.id,
            status="skipped" if outcome.is_skipped else "ok",
            seconds=round(history.time_used(path, state.started.clock, recorder.clock()), 3),
            result=outcome.result,
            result_of=outcome.result_of,
            writes=scope.store.names,
            inner={step_id: run.path for step_id, run in scope.store.latest.items()},
            metrics=outcome.metrics,
            verdict=outcome.verdict,
            passes=outcome.passes,
            feedback=outcome.feedback,
            tolerated_failures=outcome.tolerated_failures,
            causes=outcome.causes,
        )
        if scope.tracker is not None and self.step.id:
            record.metrics["files"] = list(scope.tracker.files_changed_by(path, recorded=True))
        if usage := state.usage:
            record.metrics.update(
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                cost_usd=usage.cost_usd,
            )
        if (failure := outcome.failure) is not None:
            if self.never_tolerated:
                failure = replace(failure, never_tolerated=True)
            record.status, record.failure = "failed", failure
            if self._tolerates(scope, failure):
                record.tolerated = True
                record.tolerated_failures += _failures_behind(record, history)
        return recorder.append(history.versions.shortened(record, recorder.masker, recorder.codec))

    def _tolerates(self, scope: Scope, failure: Failure) -> bool:
        if self.step.on_failure is not None:
            return self.step.on_failure == "continue"
        by_default = scope.flow.spec.defaults.get("on_failure") == "continue"
        return by_default and not scope.strict and not failure.never_tolerated


class Body:
    """Steps in order: a PocketFlow flow in which a failure takes the edge to the end."""

    def __init__(self, steps: Sequence[BaseStep], hydrate: Hydrate) -> None:
        self.steps = steps
        nodes = [hydrate(step) for step in steps]
        end = AsyncNode()
        for node, following in pairwise(nodes):
            node.gives_verdict = False
            node - _NEXT >> following
            node - _STOP >> end
        self._flow = AsyncFlow(start=nodes[0] if nodes else end)

    async def run(self, scope: Scope) -> list[StepFinished]:
        """The records of the steps that ran; if one stopped the body, it is the last."""
        shared = _Shared(scope, [])
        await self._flow.run_async(shared)
        return shared.records


class Stage(AsyncNode, Generic[T]):
    """A node in a loop's cycle. `work` gets the loop's state and returns the edge to take."""

    def __init__(self, work: Callable[[T], Awaitable[str]]) -> None:
        super().__init__()
        self._work = work

    def __copy__(self) -> Stage[T]:
        return self

    async def post_async(self, state: T, _prepared: None, _done: None) -> str:
        return await self._work(state)


class Cycle:
    """A loop: a PocketFlow flow of stages."""

    def __init__(self, start: Stage[Any]) -> None:
        self._flow = AsyncFlow(start=start)

    async def run(self, state: object) -> None:
        # A new task has its own stack, so loops nested 64 deep stay under the recursion limit.
        await asyncio.create_task(self._flow.run_async(state))


class Part(BaseStep, frozen=True, kw_only=True, tag="part"):
    """Part of a step that is recorded as a step, so that it resumes and rewinds like one."""

    kind: str

    @property
    def type(self) -> str:
        return self.kind


class _PartNode(StepNode[Part, None]):
    work: Callable[[Scope], Awaitable[Outcome]]

    async def perform(self, scope: Scope, plan: None) -> Outcome:
        return await self.work(scope)


async def run_part(
    scope: Scope,
    type_: str,
    work: Callable[[Scope], Awaitable[Outcome]],
    *,
    id: str = "",
    concurrent: bool = False,
) -> StepFinished:
    """Its path is the scope's prefix, followed by `id` if it has one."""
    node = _PartNode(Part(id=id, kind=type_, on_failure="stop"))
    node.work, node.concurrent = work, concurrent
    return await node.run_in(scope)


async def result_of_part(
    scope: Scope, type_: str, work: Callable[[Scope], Awaitable[T]], *, concurrent: bool = False
) -> T:
    """The recorded result of `work`. If the part fails, so does the step around it."""

    async def perform(part: Scope) -> Outcome:
        return Outcome(result=await work(part))

    record = await run_part(scope, type_, perform, concurrent=concurrent)
    if record.failure:
        raise StepError(cast(FailureKind, record.failure.kind), record.failure.message)
    return cast(T, record.result)


def unexpected_halt(run: RunContext, error: Exception) -> Halt:
    """An unexpected error stops the whole run, because a flow cannot know what was left undone."""
    if run.hooks.provider is not None:
        raise error  # it may come from the caller's own provider, so the caller must see it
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
