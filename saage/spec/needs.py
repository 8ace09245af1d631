"""Checks the order that `needs` puts the branches of a parallel step in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from saage.documents.problems import Reading
from saage.spec.steps import Step, shared_writes
from saage.values import head_and_tail


def check_branches(branches: tuple[Step, ...], reading: Reading) -> None:
    steps = {step.id: step for step in branches}

    def report(step_id: str, key: str, message: str) -> None:
        reading.report(reading.origins[id(steps[step_id])].node.at(key).line, message)

    needs = {name: [n for n in step.needs if n in steps] for name, step in steps.items()}
    for name, step in steps.items():
        for unknown in (need for need in step.needs if need not in steps):
            hint = reading.suggest(unknown, steps)
            report(name, "needs", f"{name!r} needs {unknown!r}, which is not its sibling{hint}")
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
        report(cycle[0], "needs", f"needs form a cycle: {head_and_tail(' -> '.join(cycle), 300)}")
        return
    writers = defaultdict(list)
    for name in order:
        for written in dict.fromkeys(shared_writes([steps[name]])):
            writers[written].append(name)
    for written, first, second in _unordered(writers, order, needs):
        message = f"{first!r} and {second!r} both write {written!r} in parallel"
        report(second, "id", f"{message}; order them with needs, or use two names")


def _unordered(
    writers: dict[str, list[str]], order: list[str], needs: dict[str, list[str]]
) -> Iterator[tuple[str, str, str]]:
    """Writers are in a line exactly if each waits for the one before it in `order`."""
    pairs = [(name, a, b) for name, ids in writers.items() for a, b in pairwise(ids)]
    doubtful = [(name, a, b) for name, a, b in pairs if a not in needs[b]]
    bit = {step: i for i, step in enumerate(dict.fromkeys(a for _, a, _ in doubtful))}
    waits_for: dict[str, int] = {}  # a bit set, so that a long chain stays small
    for step in order:
        waits_for[step] = 0
        for need in needs[step]:
            waits_for[step] |= waits_for[need] | (1 << bit[need] if need in bit else 0)
    return ((name, a, b) for name, a, b in doubtful if not waits_for[b] >> bit[a] & 1)
