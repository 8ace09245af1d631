"""`for_each`: runs a body for each item, each with its own store."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from saage.engine.branches import Branch, run_branches
from saage.engine.node import Body, Hydrate, StepNode
from saage.engine.outcome import Outcome
from saage.engine.scope import Scope
from saage.engine.store import Store
from saage.engine.verdicts import outcome_of
from saage.errors import StepError
from saage.runs.effect_kinds import MAX_FAILURES, Kind
from saage.runs.records import StepFinished
from saage.spec import steps, templates
from saage.spec.field_types import MAX_ITEMS
from saage.values import head_and_tail, listed, plain

_ITEMS: Kind[list[Any]] = Kind("items", list)


class FanOut(NamedTuple):
    items: list[Any]
    max_concurrency: int
    max_failures: int
    keep_going: int


class Node(StepNode[steps.ForEach, FanOut]):
    def __init__(self, step: steps.ForEach, hydrate: Hydrate) -> None:
        super().__init__(step, hydrate)
        self._item = ItemNode(Item(id="", body=step.body, worktree=step.worktree), hydrate)
        self._hydrate = hydrate

    def render(self, scope: Scope) -> FanOut:
        step, over = self.step, self.step.over
        items = (
            templates.evaluate(over, scope.store) if isinstance(over, str) else scope.value(over)
        )
        if not isinstance(items, (list, tuple, Mapping)):
            shown = head_and_tail(repr(items), 200)
            hint = "; split text with `| lines` or `| fromjson`" if isinstance(items, str) else ""
            raise StepError("expression", f"`over` must give a list, but gave {shown}{hint}")
        if len(items) > MAX_ITEMS:
            message = f"{len(items):,} items are over the limit of {MAX_ITEMS:,} for a for_each"
            raise StepError("expression", message)
        at_once = step.max_concurrency or (8 if step.worktree else 1)
        return FanOut(
            list(items),
            scope.count("max_concurrency", at_once, least=1),
            scope.count("max_failures", step.max_failures),
            scope.count("keep_going", step.keep_going),
        )

    async def perform(self, scope: Scope, plan: FanOut) -> Outcome:
        items = await _pinned(scope, plan.items)
        if isinstance(self.step.max_failures, str):
            scope.effects.at(MAX_FAILURES.tag).record(MAX_FAILURES, plan.max_failures)
        records: dict[int, StepFinished] = {}
        failures = 0
        queue = None
        if self.step.worktree is not None:
            from saage.engine.worktrees.isolation import MergeQueue

            queue = await MergeQueue.of(scope, self._item, self._hydrate, plan.max_concurrency)

        async def run_item(index: int) -> None:
            nonlocal failures
            own = Store(scope.store, {"index": index})
            own.names[self.step.name] = items[index]
            prefix = f"{scope.prefix}[{index}]"
            inside = replace(scope, store=own, prefix=prefix, strict=True)
            inside.rejection = scope.rejection.in_fan_out(
                self.step.id, len(items), plan.max_failures
            )
            record = await (queue or self._item).run_in(inside)
            records[index] = record
            failures += record.stops

        def branches() -> Iterator[Branch]:
            nonlocal failures
            paths = [f"{scope.prefix}[{index}]" for index in range(len(items))]
            records.update((i, done) for i, p in enumerate(paths) if (done := scope.finished(p)))
            failures = sum(record.stops for record in records.values())
            started = [index for index, path in enumerate(paths) if scope.started(path)]
            unstarted = [index for index, path in enumerate(paths) if not scope.started(path)]
            # An item that had started always finishes, however many have failed since.
            yield from (run_item(index) for index in started if index not in records)
            for index in unstarted:
                if failures <= max(plan.max_failures, plan.keep_going):
                    yield run_item(index)

        pending = branches()
        await run_branches(
            scope.effects.recorder, lambda: next(pending, None), plan.max_concurrency
        )
        return _outcome(scope, items, records, plan)


class Item(steps.BaseStep, frozen=True, kw_only=True, tag="item"):
    """One item's run of the body. It is recorded as a step, so it resumes like one."""

    body: tuple[steps.Step, ...]


class ItemNode(StepNode[Item, None]):
    def __init__(self, step: Item, hydrate: Hydrate) -> None:
        super().__init__(step, hydrate)
        self.concurrent = True
        self._body = Body(step.body, hydrate)

    async def perform(self, scope: Scope, plan: None) -> Outcome:
        return outcome_of(scope, await self._body.run(scope.layered()))


async def _pinned(scope: Scope, items: list[Any]) -> list[Any]:
    """The recorded items. If a resume changed the list, only the changed items run again."""

    def outdated(pinned: list[Any]) -> list[str] | None:
        if not scope.run.may_have_changed:
            return None
        changed = (i for i, old in enumerate(pinned) if plain(items[i : i + 1]) != plain([old]))
        return [f"{scope.prefix}[{index}]" for index in changed]

    pinned = await scope.while_unchanged(scope.effects.at("items"), _ITEMS, items, outdated)
    scope.announce_items(len(pinned))
    return pinned


def _outcome(
    scope: Scope, items: list[Any], records: dict[int, StepFinished], plan: FanOut
) -> Outcome:
    ordered = [records[index] for index in sorted(records)]
    failures = [record.failure for record in ordered if record.failure]
    outcome = outcome_of(scope, ordered, ordered)
    outcome.passes = outcome.passes or not items
    outcome.result_of = None
    outcome.result = [_entry(item, records.get(index)) for index, item in enumerate(items)]
    outcome.metrics = {"items": len(items), "failures": len(failures)}
    if len(failures) <= plan.max_failures:
        outcome.failure, outcome.causes = None, ()
        outcome.tolerated_failures = tuple(failures)
    elif outcome.failure and len(items) > 1:
        counts = f"{len(failures)} of {len(items)} items failed"
        failed = [items[index] for index in sorted(records) if records[index].failure]
        if not plan.keep_going:
            counts += f"; max_failures is {plan.max_failures}"
        elif all(isinstance(item, str) for item in failed):
            counts += f": {listed(head_and_tail(item, 200) for item in failed)}"
        if unstarted := len(items) - len(records):
            counts += f"; {unstarted} did not start"
        outcome.failure = replace(outcome.failure, message=f"{outcome.failure.message}\n({counts})")
    return outcome


def _entry(item: Any, record: StepFinished | None) -> dict[str, Any]:
    return {
        "item": item,
        "status": record.status if record else "skipped",
        "result": None if record is None or record.result is UNSET else record.result,
        "error": record.failure.as_json() if record and record.failure else None,
    }
