"""Which steps must run again: those that failed, or one that the user names and all after it."""

from __future__ import annotations

from collections import defaultdict

from saage.errors import UsageError, did_you_mean
from saage.runs import paths
from saage.runs.history import History
from saage.runs.records import Retired, StepStarted


def after_failure(history: History) -> Retired:
    """Reopen the steps round a failure, and forget only the innermost ones that failed."""
    forgotten, reopened = [], []
    pending = [paths.ROOT]
    while pending:
        path = pending.pop()
        state = history.steps[path]
        if path == paths.ROOT or state.has_children:
            reopened.append(path)
            pending += history.finished(path).causes
        else:
            forgotten.append(path)
    return Retired(steps=tuple(forgotten), reopened=tuple(reopened))


def from_step(history: History, name: str) -> Retired:
    """Forget the step and all that came after it, but not branches that ran beside it."""
    target = find_step(history, name)
    children: defaultdict[str, list[StepStarted]] = defaultdict(list)
    for path, state in history.steps.items():
        if path != paths.ROOT:
            children[history.parent(path)].append(state.started)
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
