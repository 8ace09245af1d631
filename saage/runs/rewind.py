"""Which steps must run again: those that failed, or one that the user names and all after it."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from itertools import chain

from saage.errors import UsageError, did_you_mean
from saage.runs import paths
from saage.runs.effect_kinds import MAX_FAILURES
from saage.runs.history import History
from saage.runs.records import Retired, StepStarted
from saage.spec.flow import Flow
from saage.spec.steps import BaseStep, ForEach, SubFlow

# These deal with a failure inside them, so it would not have failed the run.
_HANDLE_FAILURES = ("retry_loop", "polling_loop", "hill_climb", "chat")


def after_failure(history: History, flow: Flow) -> Retired | None:
    """Reopen the steps that enclose a failure, and forget only the innermost ones that failed.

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
        state = history.steps[path]
        if path != paths.ROOT and not (state.has_children or state.can_continue):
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
    """In an interrupted step: the failures that would have failed it, and the steps they blocked.

    When unsure it returns none, because a second resume costs less than repeating work.
    """
    state = history.steps[path]
    if state.started.type in _HANDLE_FAILURES:
        return []
    is_flow = path == paths.ROOT or state.started.type == "flow"  # cut short in its `finally`
    failed: list[list[str]] = []  # for each child that fails it
    blocked = []
    unmet: set[str] = set()  # the ids of those that failed or were blocked
    for child in children[path]:  # a step starts after those that it needs
        record = history.steps[child.path].finished
        if paths.FINALLY in child.path[len(path) :]:
            continue
        if record is None:
            is_handled = _is_failure_handled(history, flow, child.path)
            if not is_handled and (inside := _failed_branches(history, flow, children, child.path)):
                failed.append(inside)
        elif record.stops and (is_flow or child.needs is not None):
            failed.append([child.path])
            unmet.add(child.id)
        elif unmet.intersection(child.needs or ()):
            blocked.append(child.path)
            unmet.add(child.id)
    if len(failed) <= _failures_allowed(history, flow, path):
        return []
    return [*chain.from_iterable(failed), *blocked]


def _failures_allowed(history: History, flow: Flow, path: str) -> float:
    step = _written_step(history, flow, path)[1]
    if not isinstance(step, ForEach):
        return 0
    if isinstance(step.max_failures, int):
        return step.max_failures
    rendered = history.steps[path].effects.get(MAX_FAILURES)  # 0.1.0 did not record it
    return MAX_FAILURES.read(rendered[1]) if rendered else math.inf


def _is_failure_handled(history: History, flow: Flow, path: str) -> bool:
    """Whether the flow would continue, or rework, if the step at `path` failed."""
    flow, step = _written_step(history, flow, path)
    if step is None:
        return False
    if any(each.worktree and step in each.worktree.verify for each in flow.steps()):
        return True
    if step.on_failure is not None:
        return step.on_failure == "continue"
    outer = (history.steps[one].started for one in paths.enclosing(path) if one in history.steps)
    is_in_an_item = any(started.type == "item" for started in outer)
    return flow.spec.defaults.get("on_failure") == "continue" and not is_in_an_item


def _written_step(history: History, flow: Flow, path: str) -> tuple[Flow, BaseStep | None]:
    """The definition of the step at `path`, and its flow. A `for_each` item has no definition."""
    step: BaseStep | None = None
    for outer in (*paths.enclosing(path), path):
        if (state := history.steps.get(outer)) is not None:
            if isinstance(step, SubFlow):
                flow = flow.subflows.get(step.flow, flow)
            step = next((each for each in flow.steps() if each.id == state.started.id), None)
    return flow, step


def _children(history: History) -> dict[str, list[StepStarted]]:
    children: defaultdict[str, list[StepStarted]] = defaultdict(list)
    for path, state in history.steps.items():
        if path != paths.ROOT:
            children[history.parent(path)].append(state.started)
    return children


def from_step(history: History, name: str) -> Retired:
    """Forget the step and everything after it, but not the branches that ran in parallel."""
    target, children = find_step(history, name), _children(history)
    forgotten, reopened, since = [target], [], history.steps[target].line
    child = target
    while child != paths.ROOT:
        parent = history.parent(child)
        if history.steps[parent].started.type in ("hill_climb", "round"):  # sequential
            later = (step.path for step in children[parent])
            forgotten += [path for path in later if history.steps[path].line > since]
        else:
            forgotten += _followers(history.steps[child].started, children[parent])
        reopened.append(parent)
        child = parent
    return Retired(steps=tuple(forgotten), reopened=tuple(reopened), since=since)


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
        if name and paths.within(path, name):  # one iteration of a loop: its first step
            return path
    ids = {state.started.id for state in history.steps.values()}
    raise UsageError(f"no step '{name}' has run in this run{did_you_mean(name, ids)}")


def find_place(history: History, name: str | None) -> str:
    """Like `find_step`, but also takes a loop's iteration, an agent's turn, or None for the run."""
    if name is None:
        return paths.ROOT
    if turn := re.fullmatch(r"(.+?)((?:/hand_off\[\d+\])?/turn\[\d+\].*)", name):
        return find_step(history, turn[1]) + turn[2]
    found = find_step(history, name)
    return name if paths.within(found, name) and history.steps[found].started.id != name else found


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
