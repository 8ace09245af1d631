"""A stretch of a step that is a step to the ledger, so that it resumes and rewinds like one."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeVar, cast

from saage.engine.hydration import hydrate
from saage.engine.node import StepNode
from saage.engine.scope import Scope
from saage.errors import FailureKind, StepError
from saage.runs.records import StepFinished
from saage.spec.steps import BaseStep

T = TypeVar("T")
Work = Callable[[Scope], Awaitable[None]]


class _Part(BaseStep, frozen=True, kw_only=True, tag="part"):
    kind: str

    @property
    def type(self) -> str:
        return self.kind


class _Node(StepNode[_Part, None]):
    work: Work

    def render(self, scope: Scope) -> None:
        return None

    async def perform(self, scope: Scope, plan: None) -> None:
        await self.work(scope)


async def run_part(
    scope: Scope, type_: str, work: Work, *, id: str = "", concurrent: bool = False
) -> StepFinished:
    """Its path is the scope's prefix, followed by `id` if it has one."""
    node = _Node(_Part(id=id, kind=type_, on_failure="stop"), hydrate)
    node.work, node.concurrent = work, concurrent
    return await node.run_in(scope)


async def result_of_part(
    scope: Scope, type_: str, work: Callable[[Scope], Awaitable[T]], *, concurrent: bool = False
) -> T:
    """What `work` gives, as the ledger has it. If the part fails, so does the step round it."""

    async def perform(part: Scope) -> None:
        part.outcome.result = await work(part)

    record = await run_part(scope, type_, perform, concurrent=concurrent)
    if record.failure:
        raise StepError(cast(FailureKind, record.failure.kind), record.failure.message)
    return cast(T, record.result)
