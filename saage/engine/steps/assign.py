"""`assign`: evaluates expressions and writes their values to the store."""

from __future__ import annotations

from typing import Any

from saage.engine.node import StepNode
from saage.engine.outcome import Outcome
from saage.engine.scope import Scope
from saage.engine.store import Store
from saage.spec import steps, templates


class Node(StepNode[steps.Assign, dict[str, Any]]):
    def render(self, scope: Scope) -> dict[str, Any]:
        return evaluate_all(self.step.values, scope)

    async def perform(self, scope: Scope, values: dict[str, Any]) -> Outcome:
        scope.store.names.update(values)
        return Outcome(passes=True)


def evaluate_all(expressions: dict[str, Any], scope: Scope) -> dict[str, Any]:
    """Evaluate in order, so that each sees the earlier ones. Only text is an expression."""
    layer = Store(scope.store)
    for name, written in expressions.items():
        is_expression = isinstance(written, str)
        layer.names[name] = (
            templates.evaluate(written, layer) if is_expression else scope.value(written)
        )
    return layer.names
