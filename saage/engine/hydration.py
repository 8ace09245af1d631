"""From a step as it is written to the node that runs it."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from saage.engine.node import StepNode
from saage.spec.steps import BaseStep


def hydrate(step: BaseStep) -> StepNode[Any, Any]:
    """Each step type's module has its name, and loads only if a flow uses it."""
    node: StepNode[Any, Any] = import_module(f"saage.engine.steps.{step.type}").Node(step, hydrate)
    if step.worktree is not None and step.type != "for_each":  # there, each item has its own
        from saage.engine.worktrees.isolation import Isolated

        return Isolated(node, hydrate)
    return node
