"""What a climb records of each candidate."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import mean
from typing import Any, TypedDict

from saage.engine.scope import Scope
from saage.engine.store import Store
from saage.engine.worktrees.site import worktree_name


class Trial(TypedDict):
    """What became of one candidate, or of the baseline."""

    worktree: str
    commit: str
    summary: str
    scores: list[float]
    reason: str  # why it was discarded; empty if it was not
    tainted: bool  # it changed protected files that its rivals share
    kept: list[str]
    dropped: list[str]
    writes: dict[str, Any]
    inner: dict[str, str]  # step id: path


def new_trial(scope: Scope, base: str) -> Trial:
    return Trial(
        worktree=worktree_name(scope.effects.step, scope.state.line),
        commit=base,
        summary="",
        scores=[],
        reason="",
        tainted=False,
        kept=[],
        dropped=[],
        writes={},
        inner={},
    )


def average(scores: Sequence[float]) -> float:
    """Scores that agree keep their spelling."""
    return scores[0] if len(set(scores)) == 1 else mean(map(float, scores))


def apply(trial: Trial, scope: Scope) -> None:
    """Give a store what the trial's steps wrote."""
    scope.store.names.update(trial["writes"])
    scope.store.latest.update({i: scope.history.finished(p) for i, p in trial["inner"].items()})


def take_writes(trial: Trial, store: Store) -> None:
    trial["writes"] = {**trial["writes"], **store.names}
    trial["inner"] = {**trial["inner"], **{i: run.path for i, run in store.latest.items()}}
