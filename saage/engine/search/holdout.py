"""Runs a climb's `holdout` on the winner, and says if it disagrees with the gains."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from saage.engine.node import Body
from saage.engine.scope import Scope
from saage.engine.search.experiment import is_number
from saage.engine.search.journal import Journal
from saage.engine.worktrees.merge_target import COMMIT, tell
from saage.runs.effect_kinds import HOLDOUT
from saage.runs.records import StepFinished


async def hold_out(
    scope: Scope, body: Body, journal: Journal
) -> tuple[list[StepFinished], dict[str, Any]]:
    """Its steps' records, and the numbers that they set."""
    if not body.steps:
        return [], {}
    best, paths = journal.policy.best, [f"{scope.prefix}/{step.id}" for step in body.steps]
    await scope.while_unchanged(
        scope.effects.at("held_out"),
        COMMIT,
        best.trial.commit,
        lambda tested: None if tested == best.trial.commit else paths,
    )
    own = scope.layered(iteration=journal.policy.last_round, repeat=1, experiment=best.plan.number)
    records = await body.run(replace(own, role=None, strict=True, evaluates=True))
    scope.store.absorb(own.store)
    scores = {name: value for name, value in own.store.names.items() if is_number(value)}
    if not records[-1].stops:
        effects, doubt = scope.effects.at("holdout"), _doubt(journal, scores)
        if effects.recorded(HOLDOUT) != (found := {"scores": scores, "doubt": doubt}):
            effects.record(HOLDOUT, found)
        if doubt:
            tell(scope.this_try().at("doubt"), f"{scope.path}: {doubt}", warning=True)
    return records, scores


def _doubt(journal: Journal, scores: dict[str, Any]) -> str:
    """The holdout never runs on the baseline, so it is set beside the climb's own scores."""
    baseline, best = journal.records[0], journal.records[journal.policy.best.plan.number]
    metric = best["metric"]
    names = [n for n in scores if n == metric] or [n for n in scores if metric in n] or [*scores]
    if len(names) != 1 or best["score"] == baseline["score"]:
        return ""
    held = scores[names[0]]
    if (held - baseline["score"]) / (best["score"] - baseline["score"]) >= 0.5:
        return ""
    return (
        f"the holdout disagrees with the gains: {metric} went from {baseline['score']:.10g} to "
        f"{best['score']:.10g}, but the holdout's {names[0]} is {held:.10g}. The winner may fit "
        "only what it was scored on."
    )
