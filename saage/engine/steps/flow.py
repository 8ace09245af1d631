"""`flow`: a whole flow, with its outputs and its `finally`. A run is one of these at the root."""

from __future__ import annotations

import asyncio
import re
from itertools import count
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from saage.engine.abandon import withdraw_gates
from saage.engine.command_text import refuse_unset_in_path
from saage.engine.node import Body, Hydrate, StepNode
from saage.engine.outcome import Outcome, StepFailed, failed
from saage.engine.scope import Scope
from saage.engine.steps.assign import evaluate_all
from saage.engine.store import Store
from saage.engine.verdicts import outcome_of
from saage.errors import Halt, StepError, UsageError
from saage.runs import paths
from saage.runs.budget import overridden
from saage.runs.effect_kinds import Kind
from saage.runs.effects import TimeUp
from saage.runs.records import Failure
from saage.spec import knobs, steps, templates
from saage.spec.flow import Budget, Flow


class Closing(Struct, frozen=True):
    """Why `finally` started. A resume continues it only if the flow ends the same way."""

    status: str
    try_number: int = field(name="reopenings")
    cut_short: bool


_CLOSING = Kind("closing", Closing)


class FlowRunner:
    """Runs a flow's workflow, then its outputs and its `finally`."""

    def __init__(self, flow: Flow, hydrate: Hydrate) -> None:
        self._flow = flow
        self._workflow = Body(flow.spec.workflow, hydrate)
        self._cleanup = [hydrate(step) for step in flow.spec.cleanup]

    async def run(self, scope: Scope) -> Outcome:
        scope = replace(scope, secrets=scope.secrets.union(self._flow.spec.secrets))
        budget = self._flow.spec.budget
        if budget != Budget() or scope.path == paths.ROOT:
            budget = overridden(budget, scope.run.settings.budget)
            if budget.seconds is not None:
                budget = replace(budget, seconds=scope.duration("budget.seconds", budget.seconds))
            budgets = (*scope.effects.budgets, (scope.path, budget))
            scope = replace(scope, effects=replace(scope.effects, budgets=budgets))
        try:
            return await self._to_the_end(scope)
        except (Halt, TimeUp, asyncio.CancelledError):
            if _cancellation(scope):
                # In a new task: libraries would abort their calls in one that is being cancelled.
                await asyncio.create_task(self._clean_up(scope, "cancelled", cut_short=True))
            raise

    async def _to_the_end(self, scope: Scope) -> Outcome:
        try:
            outcome = outcome_of(scope, await self._workflow.run(scope))
        except (Halt, TimeUp):
            if not _cancellation(scope):
                await self._clean_up(scope, "failed", cut_short=True)
            raise
        if self._cleanup and not scope.effects.cleanup and (halt := _cancellation(scope)):
            raise halt  # it came while `finally` ran, or waited at a gate
        outcome.result, outcome.result_of = {}, None
        try:
            if outcome.failure is None:
                outcome.result = evaluate_all(self._flow.spec.outputs, scope)
        except StepError as error:
            outcome = failed(scope.path, StepFailed(error.kind, f"outputs: {error}", outcome))
        stopper = await self._clean_up(scope, "failed" if outcome.failure else "completed")
        if stopper is not None and outcome.failure is not None:
            outcome.tolerated_failures += (stopper,)  # the first failure stays the flow's error
        elif stopper is not None:
            outcome.passes, outcome.failure = False, stopper
        return outcome

    async def _clean_up(self, scope: Scope, status: str, cut_short: bool = False) -> Failure | None:
        """Run `finally`; returns the failure that stopped it, if one did."""
        if not self._cleanup:
            return None
        number = _closing_number(scope, Closing(status, scope.try_number, cut_short))
        for earlier in range(1, number):
            withdraw_gates(scope.effects.recorder, _closing_path(scope, earlier))
        store = scope.store
        store.provided = {**store.provided, "run": {**store.provided["run"], "status": status}}
        skipped, outer = "the rest of the clean-up is skipped", scope.rejection
        scope = replace(
            scope,
            rejection=outer.after(skipped) if status == "completed" else outer.instead(skipped),
            effects=replace(scope.effects, limits=(), cleanup=True),
            prefix=_closing_path(scope, number),
            role=None,
            may_pause=scope.may_pause and not cut_short,
        )
        halt = None
        for node in self._cleanup:
            try:
                if (record := await node.run_in(scope)).stops:
                    if cut_short:  # this flow will have no record to report it in
                        scope.warn(f"`finally` stopped, because {record.path} failed")
                    return record.failure
            except Halt as stop:
                halt = stop  # an agent that cannot run must not block later clean-up steps
        if halt is not None and not cut_short:
            raise halt
        return None


def _cancellation(scope: Scope) -> Halt | None:
    halt = scope.effects.recorder.halt
    return halt if halt is not None and halt.kind == "cancelled" else None


def _closing_path(scope: Scope, number: int) -> str:
    return paths.join(scope.prefix, f"{paths.FINALLY}{number}")


def _closing_number(scope: Scope, closing: Closing) -> int:
    last = None
    for number in count(1):
        effects = scope.effects.at(f"closing[{number}]")
        if (earlier := effects.recorded(_CLOSING)) is None:
            break
        last = earlier
    if last == closing and not closing.cut_short:
        return number - 1
    effects.record(_CLOSING, closing)
    return number


class Node(StepNode[steps.SubFlow, dict[str, Any]]):
    def __init__(self, step: steps.SubFlow, hydrate: Hydrate) -> None:
        super().__init__(step, hydrate)
        self._hydrate = hydrate
        self._runner: FlowRunner | None = None  # hydrated on first use

    def render(self, scope: Scope) -> dict[str, Any]:
        try:
            flow = scope.flow.subflows[self.step.flow]
            values = scope.value(self.step.knobs)
            given = {k: values[k] for k, text in self.step.knobs.items() if _is_set(scope, text)}
            return knobs.first_values(flow, given)
        except UsageError as error:
            raise StepError("expression", f"with: {error}") from None

    async def perform(self, scope: Scope, values: dict[str, Any]) -> Outcome:
        flow = scope.flow.subflows[self.step.flow]
        self._runner = self._runner or FlowRunner(flow, self._hydrate)
        provided = {
            k: v for k, v in scope.store.provided.items() if k not in ("iteration", "index")
        }
        store = Store(provided={**provided, "flow_dir": str(flow.folder)})
        store.names.update(values)
        pin = flow.spec.provider or scope.pin
        return await self._runner.run(replace(scope, flow=flow, store=store, pin=pin))


def _is_set(scope: Scope, written: object) -> bool:
    """An unset name stays unset in the sub-flow, whose commands would treat "" as a real value."""
    if not isinstance(written, str):
        return True
    _, unset = templates.render_noting(written, scope.store, scope.warn)
    if not unset:
        return True
    marked = templates.with_unset_marked(written, scope.store)
    refuse_unset_in_path(marked)
    return not re.fullmatch(templates.UNSET, marked.strip())


class RootNode(StepNode[steps.SubFlow, None]):
    def __init__(self, flow: Flow, hydrate: Hydrate) -> None:
        super().__init__(steps.SubFlow(id=paths.ROOT, flow=flow.name, on_failure="stop"), hydrate)
        self._runner = FlowRunner(flow, hydrate)

    async def perform(self, scope: Scope, plan: None) -> Outcome:
        return await self._runner.run(scope)
