"""Which steps must run again: those that failed, or one that the user names and all after it."""

from __future__ import annotations

from collections import defaultdict

from saage.errors import UsageError, did_you_mean
from saage.runs import paths
from saage.runs.history import History
from saage.runs.records import Retired, StepStarted
from saage.spec.flow import Flow
from saage.spec.steps import BaseStep, ForEach, SubFlow

# These deal with a failure inside them, so it would not have failed the run.
_HANDLE_FAILURES = ("retry_loop", "polling_loop", "hill_climb")


def after_failure(history: History, flow: Flow) -> Retired | None:
    """Reopen the steps round a failure, and forget only the innermost ones that failed.

    A halt or a timeout leaves steps unfinished, and a branch of one may have failed by then.
    """
    children = _children(history)
    forgotten: list[str] = []
    reopened: dict[str, None] = {}
    if history.steps[paths.ROOT].finished:
        pending = [paths.ROOT]
    else:
        pending = _failed_branches(history, flow, children, paths.ROOT)
    while pending:
        path = pending.pop()
        if path != paths.ROOT and not history.steps[path].has_children:
            forgotten.append(path)
        else:
            reopened[path] = None
            record = history.finished(path)
            pending += record.causes
            if record.failure and (record.failure.kind, record.failure.step) == ("timeout", path):
                pending += _failed_branches(history, flow, children, path)
        reopened.update((outer, None) for outer in paths.enclosing(path) if outer in history.steps)
    return Retired(steps=tuple(forgotten), reopened=tuple(reopened)) if reopened else None


def _failed_branches(
    history: History, flow: Flow, children: dict[str, list[StepStarted]], path: str
) -> list[str]:
    """Inside a step that was cut short, the branches that would fail it, and those they blocked."""
    step = _written_step(history, flow, path)
    if history.steps[path].started.type in _HANDLE_FAILURES:
        return []
    failed, blocked, deeper = [], [], []
    unmet: set[str] = set()  # the ids of those that failed or were blocked
    for child in children[path]:  # a step starts after those that it needs
        record = history.steps[child.path].finished
        if record is None:
            is_cleanup = paths.FINALLY in child.path[len(path) :]
            written = _written_step(history, flow, child.path)
            if not is_cleanup and not (written and written.on_failure == "continue"):
                deeper += _failed_branches(history, flow, children, child.path)
        elif child.needs is not None and record.stops:
            failed.append(child.path)
            unmet.add(child.id)
        elif unmet.intersection(child.needs or ()):
            blocked.append(child.path)
            unmet.add(child.id)
    allowed = step.max_failures if isinstance(step, ForEach) else 0
    if isinstance(allowed, int) and len(failed) <= allowed:
        return deeper
    return failed + blocked + deeper


def _written_step(history: History, flow: Flow, path: str) -> BaseStep | None:
    """The step at `path` as the flow has it. An item of a `for_each` has none."""
    step: BaseStep | None = None
    for outer in (*paths.enclosing(path), path):
        if (state := history.steps.get(outer)) is not None:
            if isinstance(step, SubFlow):
                flow = flow.subflows.get(step.flow, flow)
            step = next((each for each in flow.steps() if each.id == state.started.id), None)
    return step


def _children(history: History) -> dict[str, list[StepStarted]]:
    children: defaultdict[str, list[StepStarted]] = defaultdict(list)
    for path, state in history.steps.items():
        if path != paths.ROOT:
            children[history.parent(path)].append(state.started)
    return children


def from_step(history: History, name: str) -> Retired:
    """Forget the step and all that came after it, but not branches that ran beside it."""
    target, children = find_step(history, name), _children(history)
    forgotten, reopened = [target], []
    child = target
    while child != paths.ROOT:
        parent = history.parent(child)
        forgotten += _followers(history.steps[child].started, children[parent])
        reopened.append(parent)
        child = parent
    return Retired(
        steps=tuple(forgotten), reopened=tuple(reopened), since=history.steps[target].line
    )


def find_step(history: History, name: str) -> str:
    """The path of a step, given as a path or as an id, which means its latest run."""
    if name.startswith("/") and name[1:] and name[1:] in history.steps:
        return name[1:]  # an outermost step, even if a sub-flow has one with the same id
    if name and name in history.steps and history.steps[name].started.id != name:
        return name
    for path in reversed(history.steps):
        if name and history.steps[path].started.id == name:
            return path
    for path in history.steps:
        if name and paths.within(path, name):  # one pass of a loop: its first step
            return path
    ids = {state.started.id for state in history.steps.values()}
    raise UsageError(f"no step '{name}' has run in this run{did_you_mean(name, ids)}")


def _followers(step: StepStarted, siblings: list[StepStarted]) -> list[str]:
    later = siblings[siblings.index(step) + 1 :]
    if step.needs is None:
        return [sibling.path for sibling in later]
    redone, followers = {step.id}, []
    for sibling in later:  # a step starts after those that it needs
        if sibling.needs is None or redone.intersection(sibling.needs):
            redone.add(sibling.id)
            followers.append(sibling.path)
    return followers
