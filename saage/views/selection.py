"""Which step a run's page shows for the path that was picked."""

from __future__ import annotations

import re

from saage.runs import paths
from saage.runs.history import History
from saage.views.tree import StepRun, StepTree, pass_number

_REPEATING = ("retry_loop", "counting_loop", "polling_loop")
_REWORK = re.compile(r"/rework[\[:]\d")


def step_to_show(tree: StepTree, path: str) -> str:
    """For a pass, an item or a round, the step that failed it. Otherwise `path` itself."""
    run, runs = _current(tree, path), []
    if run and run.state.started.id:
        return path
    if path.endswith("]") and (loop := _current(tree, path.rpartition("[")[0])):
        runs = loop.by_pass.get(pass_number(path, loop.path), [])
    failed = _failed_among(tree, runs or ([run] if run else []))
    return failed.path if failed else path


def _failed_among(tree: StepTree, runs: list[StepRun]) -> StepRun | None:
    """The innermost failed step. A failure that ended the pass is preferred to a tolerated one."""
    for run in sorted(runs, key=lambda run: (_is_tolerated(run), -run.state.line)):
        finished = run.state.finished
        if finished and (tree.status(run) == "failed" or finished.verdict == "fail"):
            cause = _current(tree, finished.failure.step) if finished.failure else None
            return cause or _failed_among(tree, run.by_pass.get(None, [])) or run
    return None


def _is_tolerated(run: StepRun) -> bool:
    return bool(run.state.finished and run.state.finished.tolerated)


def in_latest_attempt(tree: StepTree, path: str) -> str:
    """The same step in the latest pass or rework of each step around it. It may not have begun."""
    depth = 0
    while depth < len(outers := [*paths.enclosing(path), path]):
        if outer := _current(tree, outers[depth]):
            path = _in_latest_pass(outer, _in_latest_rework(tree, outer, path))
        depth += 1
    return path


def is_under_review(history: History, path: str, latest: str) -> bool:
    """Whether a gate waits, or one has judged an attempt of the step that both paths are in."""
    outer = paths.common([path, latest])
    gates = (each for each, state in history.steps.items() if state.started.type == "gate")
    return bool(history.gate_prompts()) or any(paths.within(gate, outer) for gate in gates)


def _in_latest_pass(loop: StepRun, path: str) -> str:
    latest = max((number for number in loop.by_pass if number is not None), default=None)
    is_in_a_pass = pass_number(path, loop.path) is not None
    if loop.state.started.type not in _REPEATING or latest is None or not is_in_a_pass:
        return path
    return f"{loop.path}[{latest}]{path[len(loop.path) :].partition(']')[2]}"


def _in_latest_rework(tree: StepTree, outer: StepRun, path: str) -> str:
    """A step in a worktree is done again, and verified again, at paths inside its own."""
    inside, id_ = outer.by_pass.get(None, []), outer.state.started.id
    reworks = [
        run
        for run in inside
        if _REWORK.match(run.path, len(outer.path)) and run.state.started.id == id_
    ]
    if not reworks:
        return path
    holder = next((run for run in inside if paths.within(path, run.path)), outer)
    since = inside[inside.index(reworks[-1]) :]
    for run in reversed(since):
        if run.state.started.id == holder.state.started.id:
            return run.path + path[len(holder.path) :]
    again = reworks[-1].path + path[len(outer.path) :]
    return again if _current(tree, again) else reworks[-1].path


def _current(tree: StepTree, path: str) -> StepRun | None:
    run = tree.latest.get(path) if path else None
    return None if run is None or tree.is_retired(run) else run
