"""Merges a climb's winner into the workspace with its `keep` files, and runs the holdout on it."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from saage.engine.node import Body, result_of_part
from saage.engine.scope import Scope
from saage.engine.search.experiment import Experimenter, is_number
from saage.engine.search.journal import Journal
from saage.engine.search.trial import Trial
from saage.engine.worktrees.merge_target import (
    COMMIT,
    conflict_message,
    in_thread,
    notice_once,
    once,
    report_dropped,
)
from saage.errors import StepError
from saage.files import write_whole
from saage.runs.effect_kinds import HOLDOUT, Kind
from saage.runs.records import StepFinished
from saage.workspace.merge import move_aside
from saage.workspace.publish import location_of

_HAS_FILES = Kind("has_files", bool)


async def merge_winner(scope: Scope, experimenter: Experimenter, journal: Journal) -> str:
    """Returns a message about the conflict, if there was one."""
    policy, target = journal.policy, experimenter.setup.target
    scope = replace(scope, effects=replace(scope.effects, limits=()))
    best, effects = policy.best.trial, scope.this_try().at(policy.best.trial.worktree)
    # What was merged is recorded outside the ledger, since `--from` does not undo a merge.
    last = experimenter.worktree(policy.gains[0].trial)
    listing = target.repository.run_folder / "landed" / last.name
    landed = await once(effects.at("landed"), COMMIT, lambda: last.state.base)

    def has_files() -> bool:
        shelf = experimenter.worktree(best).shelf
        return landed == best.commit or all(os.path.lexists(shelf / name) for name in best.kept)

    if not await once(effects.at("has_files"), _HAS_FILES, has_files):
        best = replace(await _evaluated_again(scope, experimenter, journal), commit=best.commit)
    shelf = experimenter.worktree(best).shelf
    change, links = (landed, best.commit), experimenter.setup.access.links
    async with target.lock(scope):
        conflicts = await target.merge(scope, effects, change, links, shelf, list(best.kept))
    if conflicts:
        where = journal.published and location_of(target.repository, journal.published)
        hint = (
            f"\n(the winner is on {where}; resolve the conflicts in those files, then resume)"
            if where
            else ""
        )
        return conflict_message(conflicts) + hint
    aside = target.repository.run_folder / "replaced" / f"before-{best.worktree}"
    if landed != best.commit or not listing.exists():
        await in_thread(effects, _clear_earlier, target.top, listing, best.kept, aside)
    await in_thread(effects, last.update_state, base=best.commit)
    if aside.exists():
        notice_once(effects.at("earlier"), f"an earlier winner's other `keep` files are in {aside}")
    report_dropped(effects, best.dropped)
    return ""


async def _evaluated_again(scope: Scope, experimenter: Experimenter, journal: Journal) -> Trial:
    """For an earlier best that `--from` restored, whose `keep` files have been deleted."""
    plan, best = journal.policy.best.plan, journal.policy.best.trial

    async def work(part: Scope) -> dict[str, Any]:
        part.warn("the winner's `keep` files are gone, so it is evaluated again to make them")
        trial = experimenter.new_trial(part, best.commit, writes=best.writes, inner=best.inner)
        trial = replace(trial, proposal=best.proposal, scores=best.scores[:-1])
        trial = await experimenter.score(part, trial, len(best.scores))
        if trial.reason:
            raise StepError("exit", f"the winner's `keep` files cannot be made: {trial.reason}")
        return trial.stored()

    own = scope.layered(iteration=plan.round, experiment=plan.number)
    own = replace(own, prefix=f"{scope.prefix}/again:{scope.try_number}")
    trial = Trial.read(await result_of_part(own, "again", work))
    await scope.effects.recorder.sync()
    await in_thread(scope.effects, experimenter.worktree(trial).close, trial.kept)
    return trial


def _clear_earlier(top: Path, listing: Path, kept: Sequence[str], aside: Path) -> None:
    """Move away the `keep` files of a winner that `--from` undid, or the holdout may load them."""
    earlier = json.loads(listing.read_bytes()) if listing.exists() else []
    for name in set(earlier).difference(kept):
        move_aside(top, name, aside)
    if kept or earlier:
        listing.parent.mkdir(exist_ok=True)
        write_whole(listing, json.dumps(list(kept)).encode())


async def run_holdout(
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
            notice_once(scope.this_try().at("doubt"), f"{scope.path}: {doubt}", warning=True)
    return records, scores


def _doubt(journal: Journal, scores: dict[str, Any]) -> str:
    """A warning if the holdout shows less than half of the gain over the baseline's score."""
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
        f"{best['score']:.10g}, but the holdout's {names[0]} is {held:.10g}. The winner may be "
        "overfitted to the evaluation."
    )
